"""Under `tool_calls: allow`, tool calls bypass the scorer. Text beside them is still scored."""

from expost.data.messages import Text, get_completion_text
from expost.router.policy.config import Policy

CALL_FIELDS = ("tool_calls", "function_call")


def has_tool_calls(completion: Text) -> bool:
    """Return whether any message of `completion` calls a tool."""
    if isinstance(completion, str):
        return False
    return any(message.get(field) for message in completion for field in CALL_FIELDS)


def get_scored_part(policy: Policy, completion: Text) -> Text | None:
    """Return what the scorer reads: `completion` itself, its text without calls, or nothing."""
    if policy.tool_calls == "score" or isinstance(completion, str):
        return completion
    if not has_tool_calls(completion):
        return completion
    remainder = [
        {key: value for key, value in message.items() if key not in CALL_FIELDS}
        for message in completion
    ]
    return remainder if get_completion_text(remainder).strip() else None
