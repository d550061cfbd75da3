"""Choose the wave size from the load: a wide wave saves time, and a narrow one saves tokens."""

from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager

# Enough to keep a batching generator busy. Waves shrink as concurrent requests fill it.
CANDIDATES_IN_FLIGHT = 64
# A wave of up to this share of a request's mean sample count wastes few candidates.
WAVE_SHARE = 1 / 3
HISTORY_LENGTH = 32


def compute_wave_size(max_size: int, request_count: int, mean_sample_count: float = 0) -> int:
    """Return the wave size, from 1 to `max_size`, for `request_count` concurrent requests."""
    capacity_per_request = CANDIDATES_IN_FLIGHT // max(request_count, 1)
    demand_limit = min(capacity_per_request, int(WAVE_SHARE * mean_sample_count))
    return max(1, min(max_size, max(capacity_per_request // 4, demand_limit)))


class LoadTracker:
    """Counts running requests, and the candidates that recent ones drew under each policy."""

    def __init__(self) -> None:
        self._request_count = 0
        self._sample_counts: dict[str, deque[int]] = defaultdict(
            lambda: deque(maxlen=HISTORY_LENGTH)
        )

    @contextmanager
    def track_request(self, policy_version: str, max_size: int) -> Iterator[int]:
        """Count a request while the context is open, and yield its wave size."""
        history = self._sample_counts[policy_version]
        mean_sample_count = sum(history) / max(len(history), 1)
        self._request_count += 1
        try:
            yield compute_wave_size(max_size, self._request_count, mean_sample_count)
        finally:
            self._request_count -= 1

    def record_sample_count(self, policy_version: str, sample_count: int) -> None:
        """Record how many candidates a finished request drew."""
        self._sample_counts[policy_version].append(sample_count)
