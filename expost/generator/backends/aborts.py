"""Finish reasons, and candidates that a back end aborted."""

from collections.abc import Awaitable, Callable

from expost.errors import GeneratorError
from expost.generator.base import Candidate
from expost.utils.concurrency import gather_or_cancel

ABORT = "abort"
MAX_REDRAWS = 2


def normalize_finish_reason(reason: object) -> str:
    """Map a back end's finish reason to one of OpenAI's, or to "abort"."""
    if reason in ("length", "tool_calls", "function_call", "content_filter"):
        return str(reason)
    if reason in ("max_tokens", "model_length"):
        return "length"
    if reason in (ABORT, "error", "cancelled", "repetition", "insufficient_system_resource"):
        return ABORT
    return "stop"


async def redraw_aborted(
    candidates: list[Candidate], draw: Callable[[int], Awaitable[Candidate]]
) -> list[Candidate]:
    """Replace each aborted candidate with `draw(index)`, at most `MAX_REDRAWS` times.

    A candidate whose redraw fails stays aborted, so that the others are not lost.
    """

    async def redraw_candidate(index: int, candidate: Candidate) -> Candidate:
        for _ in range(MAX_REDRAWS):
            if candidate.finish_reason != ABORT:
                break
            try:
                candidate = await draw(index)
            except GeneratorError:
                break
        return candidate

    if all(candidate.finish_reason != ABORT for candidate in candidates):
        return candidates
    return await gather_or_cancel(redraw_candidate(*item) for item in enumerate(candidates))
