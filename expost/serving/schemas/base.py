"""Types that several routes share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypedDict

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, WithJsonSchema, model_validator

from expost.data.messages import Message, get_turns
from expost.router.policy.config import Policy

MAX_MESSAGES = 4096

Json = dict[str, Any]


def _validate_scorable(messages: list[Message]) -> list[Message]:
    if not all(isinstance(message.get("role"), str) for message in messages):
        raise ValueError("each message needs a `role`")
    get_turns(messages)
    return messages


TEXT_PART_SCHEMA = {
    "type": "object",
    "required": ["text"],
    "properties": {"text": {"type": "string"}},
}
MESSAGE_SCHEMA = {
    "type": "object",
    "required": ["role"],
    "properties": {
        "role": {"type": "string"},
        "content": {"type": ["string", "array", "null"], "items": TEXT_PART_SCHEMA},
    },
}
ChatMessage = Annotated[Json, WithJsonSchema(MESSAGE_SCHEMA)]
Messages = Annotated[
    list[ChatMessage],
    Field(min_length=1, max_length=MAX_MESSAGES),
    AfterValidator(_validate_scorable),
]
POLICY_KEYS = frozenset(Policy.model_fields)


class CompatibleRequest(BaseModel):
    """A body in another vendor's format, to which clients add fields of their own.

    An undeclared field is never forwarded. It is rejected if it is a policy key or is listed in
    `refused_fields`, and is otherwise ignored and reported.
    """

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)

    # The reason for each field that may only be null, false, 0 or an empty list.
    refused_fields: ClassVar[Mapping[str, str]] = {}

    @model_validator(mode="before")
    @classmethod
    def _validate_supported_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        declared = cls.__pydantic_fields__
        for name, value in data.items():
            if name in declared:
                if isinstance(value, bool) and "bool" not in str(declared[name].annotation):
                    raise ValueError(f"{name} can't be true or false")
            elif name in cls.refused_fields and value not in (None, 0, []):
                raise ValueError(f"{name} is not supported: {cls.refused_fields[name]}")
            elif name in POLICY_KEYS and value is not None:
                raise ValueError(f"{name} is a policy key, which a request can't set")
        return data

    def list_ignored_fields(self) -> list[str]:
        """Return the dotted names of the non-null fields that have no effect."""
        names = []
        for name, value in (self.model_extra or {}).items():
            if value is not None and name not in self.refused_fields:
                names.append(name)
        for name in self.model_fields_set:
            if isinstance(nested := getattr(self, name), CompatibleRequest):
                names += [f"{name}.{child}" for child in nested.list_ignored_fields()]
        return sorted(names)


class RequestMetadata(TypedDict):
    """What identifies a decision, and the versions that made it."""

    id: str
    policy: str
    policy_version: str
    scorer_version: str


class DecisionFields(TypedDict):
    """The attributes of a `Decision` that a caller may see. None holds a candidate's text."""

    action: str
    probability: float | None
    scores: dict[str, float]
    samples: int
    tokens: int | None
    reason: str
    certified: bool | None
    truncated: bool
    out_of_distribution: bool
    model: str | None
    used_fallback: bool
    votes: int | None
    scored: bool
    retracted: bool


class DecisionDetails(RequestMetadata, DecisionFields):
    """The `expost` field of an answer."""

    observed: NotRequired[Literal[True]]


class ModelUsage(TypedDict):
    """What one generator drew. Its prompt counts once."""

    model: str | None
    is_fallback: bool
    samples: int
    prompt_tokens: int
    completion_tokens: int


class ErrorDetails(TypedDict):
    """An error, in OpenAI's shape."""

    message: str
    type: str
    param: None
    code: str | None


class ErrorResponse(TypedDict):
    """An error, in OpenAI's format."""

    error: ErrorDetails
