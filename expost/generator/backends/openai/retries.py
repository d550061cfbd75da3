"""When to send a failed request again."""

import asyncio
import random
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from expost.errors import GeneratorError
from expost.generator.base import RetriesExhaustedError, request_deadline

TRANSIENT_STATUSES = (429, 502, 503, 504)
# The longest delay before each retry, in seconds, with and without a request deadline.
LIVE_DELAYS = (0.2, 0.4, 0.8)
BATCH_DELAYS = (0.5, 1, 2, 4, 8, 16, 30, 60, 60, 60, 60)
MAX_RETRY_AFTER_SECONDS = 3600


class TransientError(GeneratorError):
    """A failure that may not recur. `retry_after` is the server's minimum delay in seconds."""

    def __init__(self, message: str, retry_after: float = 0.0):
        super().__init__(message)
        self.retry_after = retry_after


def parse_retry_after(headers: Mapping[str, str]) -> float:
    """Return the delay in seconds that `Retry-After` asks for, or 0 if it is absent or invalid."""
    value = headers.get("Retry-After", "")
    with suppress(ValueError):
        return max(0.0, float(value))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0.0


class Backoff:
    """The retry budget of one request: exponential delays with jitter, inside its deadline."""

    def __init__(self) -> None:
        self._deadline = request_deadline.get()
        self._delays = iter(BATCH_DELAYS if self._deadline is None else LIVE_DELAYS)

    async def wait_or_raise(self, error: TransientError) -> None:
        """Sleep until the next attempt, or raise `GeneratorError` if no attempt or time remains."""
        max_delay = next(self._delays, None)
        if max_delay is None or error.retry_after > MAX_RETRY_AFTER_SECONDS:
            raise RetriesExhaustedError(str(error)) from error
        delay = error.retry_after + random.uniform(max_delay / 2, max_delay)
        now = asyncio.get_running_loop().time()
        if self._deadline is not None and now + delay >= self._deadline:
            raise RetriesExhaustedError(str(error)) from error
        await asyncio.sleep(delay)
