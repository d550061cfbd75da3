"""Sample a pool: n candidates for each prompt, as rows."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from expost.data.messages import Text
from expost.generator.base import Generator, Sampling
from expost.generator.temperatures import get_requested_temperature, resolve_temperatures
from expost.utils.concurrency import gather_or_cancel, iterate_sync, map_ordered

Record = dict[str, Any]


def sample_pool(
    generator: Generator,
    prompts: Iterable[Text],
    n: int,
    sampling: Sampling,
    greedy_first: bool = False,
) -> Iterator[list[Record]]:
    """Yield the `n` rows of each prompt, in order.

    With `greedy_first`, each prompt's first candidate is drawn at temperature 0, and every row has
    the column `greedy`. Otherwise all candidates follow `sampling` exactly.
    """
    identity = generator.get_identity(sampling, 0.0 if greedy_first else None)

    async def sample_rows(index: int, prompt: Text) -> list[Record]:
        offset = index * n
        draws = [(n, sampling.offset_seed(offset))]
        if greedy_first:
            draws = [(1, sampling.with_temperature(0.0)), (n - 1, sampling.offset_seed(offset + 1))]
        parts = await gather_or_cancel(generator.sample(prompt, *draw) for draw in draws)
        rows: list[Record] = []
        for candidate in chain.from_iterable(parts):
            row = {
                "prompt": prompt,
                "completion": candidate.completion,
                "tokens": candidate.tokens,
                "finish_reason": candidate.finish_reason,
                "generator": identity,
            }
            rows.append(row | {"greedy": not rows} if greedy_first else row)
        return rows

    requests = (sample_rows(index, prompt) for index, prompt in enumerate(prompts))
    return iterate_sync(map_ordered(requests, limit=max(1, generator.in_flight // n)))


def sample_routing_pool(
    generator: Generator,
    prompts: Iterable[Text],
    n: int,
    sampling: Sampling,
    retry_temperature: float | None = None,
) -> Iterator[list[Record]]:
    """Like `sample_pool`, but for n > 1 choose the temperatures as the router does."""
    if n == 1:
        return sample_pool(generator, prompts, n, sampling)
    temperatures = resolve_temperatures(
        get_requested_temperature(sampling), retry=retry_temperature
    )
    sampling = sampling.with_temperature(temperatures.retry)
    return sample_pool(generator, prompts, n, sampling, temperatures.is_greedy_first)
