"""Bodies of `/v1/chat/completions`."""

from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import AfterValidator, Field

from expost.generator import Sampling
from expost.serving.schemas.base import (
    ChatMessage,
    CompatibleRequest,
    DecisionDetails,
    Json,
    Messages,
    ModelUsage,
)

# Values that are every server's default, so they are not forwarded. An explicit neutral penalty,
# `min_p` or `top_k` is forwarded, because a server's default for those can differ.
SERVER_DEFAULTS = {
    "logprobs": False,
    "store": False,
    "stop": [],
    "stop_token_ids": [],
    "tools": [],
    "functions": [],
    "logit_bias": {},
    "response_format": {"type": "text"},
}
REFUSAL_REASONS = {
    "it would return tokens that were never scored": (
        "top_logprobs prompt_logprobs logprob_token_ids echo return_token_ids return_prompt_text "
        "return_tokens_as_token_ids return_token_offsets return_mm_kwargs"
    ),
    "the generator would read a different prompt than the scorer": (
        "chat_template documents continue_final_message truncate_prompt_tokens web_search_options "
        "kv_transfer_params ec_transfer_params"
    ),
    "only text can be scored": "audio media_io_kwargs mm_processor_kwargs mm_payload",
    "the policy decides how candidates are drawn and withheld": (
        "best_of use_beam_search moderation vllm_xargs"
    ),
    "use structured_outputs": "guided_json guided_regex guided_choice guided_grammar",
}
# The decision log keeps `user` and `metadata` for every request.
MAX_USER_LENGTH, MAX_METADATA_LENGTH = 1024, 16_384


def _validate_metadata_length(metadata: dict[str, str]) -> dict[str, str]:
    if sum(map(len, [*metadata, *metadata.values()])) > MAX_METADATA_LENGTH:
        raise ValueError(f"its keys and values exceed {MAX_METADATA_LENGTH:,} characters")
    return metadata


TokenId = Annotated[int, Field(ge=0, lt=2**31)]
UserId = Annotated[str, Field(max_length=MAX_USER_LENGTH)]
CallerMetadata = Annotated[dict[str, str], AfterValidator(_validate_metadata_length)]


class StreamOptions(CompatibleRequest):
    """The options of a streamed chat completion."""

    include_usage: bool | None = None
    include_obfuscation: bool | None = Field(default=None, description="No padding is ever sent.")


class ForwardedFields(CompatibleRequest):
    """Fields that go to the generator unchanged: OpenAI's, then vLLM's."""

    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[str, float] | None = None
    logprobs: bool | None = None
    stop: str | list[str] | None = None
    response_format: Json | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    functions: list[Json] | None = None
    function_call: str | Json | None = None
    prediction: Json | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    service_tier: str | None = None
    store: bool | None = None
    metadata: CallerMetadata | None = None
    user: UserId | None = None
    safety_identifier: UserId | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: str | None = None

    min_p: float | None = None
    min_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    repetition_penalty: float | None = None
    repetition_detection: Json | None = None
    stop_token_ids: list[TokenId] | None = None
    allowed_token_ids: list[TokenId] | None = None
    bad_words: list[str] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    include_reasoning: bool | None = None
    thinking_token_budget: int | None = Field(default=None, ge=-1, lt=2**31)
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    watermarking: bool | None = None
    structured_outputs: Json | None = None
    chat_template_kwargs: Json | None = None
    cache_salt: str | None = None
    session_id: str | None = None
    priority: int | None = Field(default=None, ge=-(2**63), lt=2**63)


FORWARDED_FIELDS = frozenset(ForwardedFields.model_fields)


class ChatRequest(ForwardedFields):
    """OpenAI's chat request, with vLLM's additions."""

    refused_fields = {  # noqa: RUF012  The base class declares the ClassVar.
        name: reason for reason, names in REFUSAL_REASONS.items() for name in names.split()
    }

    messages: Messages
    model: str | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)
    max_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    max_completion_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(default=None, ge=1, description="The most answers to return.")
    modalities: list[Literal["text"]] | None = None
    add_generation_prompt: Literal[True] | None = None

    @property
    def answer_count(self) -> int:
        """The most answers to return."""
        return self.n or 1

    @property
    def token_limit(self) -> int | None:
        """The caller's limit for one candidate, if any."""
        return self.max_completion_tokens or self.max_tokens

    def build_sampling(self, defaults: Sampling) -> Sampling:
        """Return `defaults` with this request's values. An absent or null field stays unset."""
        extra = self._collect_forwarded_fields()
        if self.top_k is not None and self.top_k <= 0:
            extra["top_k"] = 0
        values = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": self.seed,
            "max_tokens": self.token_limit,
            "extra": extra,
        }
        update = {name: value for name, value in values.items() if value is not None}
        return defaults.model_copy(update=update)

    def _collect_forwarded_fields(self) -> Json:
        forwarded = {}
        for name in sorted(self.model_fields_set & FORWARDED_FIELDS):
            value = getattr(self, name)
            if value not in (None, SERVER_DEFAULTS.get(name)):
                forwarded[name] = value
        if not self.tools:
            # Without tools these have no effect, and servers reject them.
            forwarded.pop("parallel_tool_calls", None)
            if self.tool_choice in ("none", "auto"):
                del forwarded["tool_choice"]
        return forwarded


class ChatChoice(TypedDict):
    """One answer of a chat completion."""

    index: int
    message: ChatMessage
    logprobs: Json | None
    finish_reason: str


class ChatUsage(TypedDict):
    """The prompt counts once per generator, and the tokens of every candidate count."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    models: NotRequired[list[ModelUsage]]


class ChatCompletion(TypedDict):
    """OpenAI's chat completion, with the decision in `expost`."""

    id: str
    object: Literal["chat.completion"]
    created: int
    model: str
    choices: list[ChatChoice]
    usage: ChatUsage
    expost: DecisionDetails
