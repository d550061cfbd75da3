"""Run a scorer's model on vLLM's pooling runner. Rendering and calibration stay in this process."""

import asyncio
import os
from collections.abc import Iterator, Sequence

import aiohttp
import torch

from expost.errors import InputError, ScorerError, get_first_line
from expost.scorer.inference.engine import KEY_VARIABLE
from expost.scorer.manifest import Manifest
from expost.scorer.tokenization import Window
from expost.utils.concurrency import gather_or_cancel, run_sync

TIMEOUT = aiohttp.ClientTimeout(total=600, sock_connect=10)
PROBE_TIMEOUT_SECONDS = 3.0
# vLLM serves in order of arrival, so these limit how much of its queue one job can fill.
MAX_CALL_TOKENS = 8192
MAX_PARALLEL_CALLS = 4


class PoolingServer:
    """Implements `Engine` with calls to `/classify`. vLLM's prefix cache replaces sessions.

    Args:
        url: The server's address.
        manifest: The manifest of the scorer that it serves.

    Raises:
        InputError: If the scorer needs token types.
    """

    is_float32 = False

    def __init__(self, url: str, manifest: Manifest):
        if manifest.template.answer_type:
            raise InputError("vLLM's /classify takes no token types, which this encoder needs.")
        self._url = url.rstrip("/").removesuffix("/v1") + "/classify"
        key = os.environ.get(KEY_VARIABLE)
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._probe = Window([*manifest.template.answer, 0, *manifest.template.end], 0)

    def infer(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Like `infer_async`, but blocking."""
        return run_sync(self.infer_async(windows))

    async def infer_async(
        self, windows: Sequence[Window], session_ids: Sequence[int] | None = None
    ) -> torch.Tensor:
        """Return the model's outputs, with shape [window, output]. Cancelling aborts the calls.

        Raises:
            ScorerError: If the server is unreachable, times out, or sends an invalid response.
        """
        slots = asyncio.Semaphore(MAX_PARALLEL_CALLS)

        async def classify(client: aiohttp.ClientSession, inputs: list[list[int]]) -> torch.Tensor:
            # With its activation on, vLLM would apply a softmax across the criteria.
            body = {"input": inputs, "use_activation": False, "add_special_tokens": False}
            async with slots, client.post(self._url, json=body, raise_for_status=True) as response:
                items = (await response.json())["data"]
            outputs = {item["index"]: item["probs"] for item in items}
            return torch.tensor([outputs[index] for index in range(len(inputs))])

        try:
            async with aiohttp.ClientSession(headers=self._headers, timeout=TIMEOUT) as client:
                calls = [classify(client, inputs) for inputs in _split_calls(windows)]
                return torch.cat(await gather_or_cancel(calls))
        except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
            raise ScorerError(f"the scorer's server failed: {get_first_line(error)}") from error

    def free_session(self, session_id: int) -> None:
        """Do nothing, since vLLM manages its own cache."""

    async def is_up(self) -> bool:
        """Return whether the server classifies a short sequence within the probe timeout."""
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
                await self.infer_async([self._probe])
        except ScorerError, TimeoutError:
            return False
        return True


def _split_calls(windows: Sequence[Window]) -> Iterator[list[list[int]]]:
    """Yield the inputs of each call. Only a call with one window can exceed `MAX_CALL_TOKENS`."""
    inputs: list[list[int]] = []
    token_count = 0
    for window in windows:
        if inputs and token_count + len(window.ids) > MAX_CALL_TOKENS:
            yield inputs
            inputs, token_count = [], 0
        inputs.append(window.ids)
        token_count += len(window.ids)
    yield inputs
