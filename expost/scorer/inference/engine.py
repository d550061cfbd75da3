"""The interface between a scorer and whatever runs its model."""

from collections.abc import Sequence
from itertools import count
from typing import TYPE_CHECKING, NoReturn, Protocol
from weakref import finalize

from expost.errors import ScorerError

if TYPE_CHECKING:
    import torch

    from expost.scorer.tokenization import Window

# The environment variable with the API key of a server that runs a scorer.
KEY_VARIABLE = "EXPOST_SCORER_KEY"


class Engine(Protocol):
    """Maps token ids to the model's outputs. Any KV cache is private to the engine.

    Every method may be called from any thread.
    """

    @property
    def is_float32(self) -> bool:
        """Whether the model is known to compute in float32 throughout."""

    def infer(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Return the model's outputs on the CPU, with shape [window, output].

        Args:
            windows: One or more token sequences.
            session_ids: Per window, the session for which the engine may keep its tokens cached.
        """

    async def infer_async(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Like `infer`, but scheduled fairly among concurrent calls. Cancelling drops the work."""

    def free_session(self, session_id: int) -> None:
        """Release what is cached for `session_id`. This never blocks, so finalizers may call it."""

    async def is_up(self) -> bool:
        """Return whether the engine is reachable and not stalled."""


class ClosedEngine:
    """Implements `Engine` for a scorer that was closed."""

    is_float32 = False

    def infer(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None = None
    ) -> NoReturn:
        """Raise `ScorerError`."""
        raise ScorerError("the scorer is closed. Load it again with Scorer.load.")

    async def infer_async(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None = None
    ) -> NoReturn:
        """Raise `ScorerError`."""
        self.infer(windows)

    def free_session(self, session_id: int) -> None:
        """Do nothing, since nothing is cached."""

    async def is_up(self) -> bool:
        """Return false."""
        return False


_session_ids = count()


class PromptCache:
    """One request's session in `engine`, which is freed when this handle is garbage-collected."""

    def __init__(self, engine: Engine):
        self.session_id = next(_session_ids)
        finalize(self, engine.free_session, self.session_id).atexit = False
