"""Run each window once per suffix, such as once per question to a chat model."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from expost.scorer.inference.engine import Engine
from expost.scorer.tokenization import Window


class SuffixEngine:
    """Implements `Engine`. A window's outputs are those of `engine` for each suffix, concatenated.

    The copies of a window share a prefix, which a KV cache computes once.
    """

    def __init__(self, engine: Engine, suffixes: list[list[int]]):
        self.is_float32 = engine.is_float32
        self._engine, self._suffixes = engine, suffixes

    def infer(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Return outputs with shape [window, suffix * output]."""
        outputs = self._engine.infer(*self._append_suffixes(windows, session_ids))
        return outputs.reshape(len(windows), -1)

    async def infer_async(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Like `infer`, but scheduled among concurrent calls."""
        outputs = await self._engine.infer_async(*self._append_suffixes(windows, session_ids))
        return outputs.reshape(len(windows), -1)

    def free_session(self, session_id: int) -> None:
        """Release what the inner engine caches for `session_id`."""
        self._engine.free_session(session_id)

    async def is_up(self) -> bool:
        """Return whether the inner engine is up."""
        return await self._engine.is_up()

    def _append_suffixes(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None
    ) -> tuple[list[Window], list[int] | None]:
        copies: list[Window] = []
        for window in windows:
            copies += [replace(window, ids=window.ids + suffix) for suffix in self._suffixes]
        if session_ids is None:
            return copies, None
        return copies, [session_id for session_id in session_ids for _ in self._suffixes]
