"""Bodies of `/v1/responses`, in its stateless form."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import BaseModel, BeforeValidator, Field

from expost.serving.schemas.base import (
    MAX_MESSAGES,
    CompatibleRequest,
    DecisionDetails,
    Json,
    ModelUsage,
)

NO_STORED_STATE = (
    "it needs stored state, and this service stores no responses. "
    "Send the whole conversation in `input`"
)
STATEFUL_FIELDS = "previous_response_id conversation prompt background context_management".split()
LOGPROBS_INCLUDE = "message.output_text.logprobs"


class TextPart(BaseModel):
    """A content part that holds text."""

    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str


class RefusalPart(BaseModel):
    """A content part that holds a model's refusal."""

    type: Literal["refusal"]
    refusal: str


def _convert_string_to_part(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


ContentParts = list[Annotated[TextPart | RefusalPart, Field(discriminator="type")]]
Content = Annotated[
    ContentParts,
    BeforeValidator(_convert_string_to_part, json_schema_input_type=str | ContentParts),
]


class MessageItem(BaseModel):
    """An input item that is a message."""

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class FunctionCallItem(BaseModel):
    """An input item that is an earlier tool call."""

    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class FunctionOutputItem(BaseModel):
    """An input item that is the result of a tool call."""

    type: Literal["function_call_output"]
    call_id: str
    output: Content


class ReasoningItem(BaseModel):
    """An input item that is earlier reasoning."""

    type: Literal["reasoning"]
    content: list[TextPart] | None = None
    summary: list[TextPart] | None = None


InputItem = MessageItem | FunctionCallItem | FunctionOutputItem | ReasoningItem


def _normalize_input(items: Any) -> Any:
    """Give every item a `type`, so that a validation error names the field at fault."""
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise ValueError("must be a string or a list of objects")
    normalized = []
    for item in items:
        default_type = "item_reference" if item.keys() - {"type"} == {"id"} else "message"
        item_type = item.get("type") or default_type
        if item_type == "item_reference":
            raise ValueError(f"an item_reference is not supported: {NO_STORED_STATE}")
        normalized.append(item | {"type": item_type})
    return normalized


class FunctionTool(CompatibleRequest):
    """The only type of tool: the others run on OpenAI's servers, or have no chat equivalent."""

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class FunctionChoice(BaseModel):
    """A `tool_choice` that names one function."""

    type: Literal["function"]
    name: str


class TextFormat(CompatibleRequest):
    """The required format of the answer: text, JSON, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    json_schema: Json | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(CompatibleRequest):
    """The `text` field of a request."""

    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(CompatibleRequest):
    """The `reasoning` field of a request."""

    effort: str | None = None


class ResponsesRequest(CompatibleRequest):
    """OpenAI's request. It also takes the sampling and forwarded fields of a `ChatRequest`."""

    refused_fields = dict.fromkeys(STATEFUL_FIELDS, NO_STORED_STATE) | {
        "messages": "use `input`",
        "n": "a response holds one answer",
    }

    input: Annotated[
        list[Annotated[InputItem, Field(discriminator="type")]],
        Field(min_length=1, max_length=MAX_MESSAGES),
        BeforeValidator(_normalize_input, json_schema_input_type=str | list[InputItem]),
    ]
    model: str | None = None
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    tools: list[FunctionTool] | None = None
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice | None = None
    text: TextOptions | None = None
    reasoning: ReasoningOptions | None = None
    include: list[str] | None = None
    store: bool | None = Field(default=None, description="Nothing is stored, even with true.")
    truncation: Literal["auto", "disabled"] | None = None
    stream: bool | None = None


class InputTokenDetails(TypedDict):
    """The breakdown of input tokens."""

    cached_tokens: int
    cache_write_tokens: int


class OutputTokenDetails(TypedDict):
    """The breakdown of output tokens."""

    reasoning_tokens: int


class ResponseUsage(TypedDict):
    """As in a chat completion. The details, which clients require, are not counted and are 0."""

    input_tokens: int
    input_tokens_details: InputTokenDetails
    output_tokens: int
    output_tokens_details: OutputTokenDetails
    total_tokens: int
    models: NotRequired[list[ModelUsage]]


class IncompleteDetails(TypedDict):
    """Why a response has the status `incomplete`."""

    reason: str


class ResponseError(TypedDict):
    """Why a response has the status `failed`."""

    code: str
    message: str


class ResponseObject(TypedDict):
    """OpenAI's response object, with the decision in `expost`."""

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    output: list[Json]
    usage: ResponseUsage | None
    expost: DecisionDetails | None
    instructions: str | None
    max_output_tokens: int | None
    metadata: dict[str, str]
    parallel_tool_calls: bool
    store: Literal[False]
    temperature: float | None
    top_p: float | None
    text: Json
    tool_choice: str | Json
    tools: list[Json]
