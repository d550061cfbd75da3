"""Quality against generated tokens, for the router and its alternatives on one labelled pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from expost.router.offline.evaluate import run_on_pool
from expost.router.offline.pool import Pool
from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.config import Policy
from expost.stats.arrays import Floats

ORDERING_COUNT = 20


class Measurement(NamedTuple):
    """Each prompt's gold value and generated tokens, averaged over orders of drawing."""

    gold: Floats
    tokens: Floats


@dataclass
class Frontier:
    """Runs policies on `pool`, in which each prompt has a greedy candidate and sampled ones."""

    pool: Pool
    criteria: list[str]
    held_out_scores: Sequence[Floats] = ()

    def __post_init__(self) -> None:
        rng = np.random.default_rng(0)
        self._with_greedy = self.pool.shuffled(rng, ORDERING_COUNT)
        self._sampled = self._with_greedy.select_candidates(self._with_greedy.is_sampled)

    def measure(self, policy: Policy) -> Measurement:
        """Simulate `policy`. A request that shows nothing has a gold value of 0."""
        compiled = CompiledPolicy(policy, self.criteria, held_out_scores=self.held_out_scores)
        pool = self._with_greedy if policy.draws_greedy_first else self._sampled
        results = run_on_pool(compiled, pool)
        values = np.array([results.gold * results.shown, results.outcomes.tokens])
        return Measurement(*values.reshape(2, ORDERING_COUNT, -1).mean(1))

    def trace(self, policies: Sequence[Policy]) -> tuple[list[float], list[float]]:
        """Return the mean tokens and the mean gold value of each policy, by rising tokens."""
        measurements = map(self.measure, policies)
        points = sorted((float(m.tokens.mean()), float(m.gold.mean())) for m in measurements)
        return [tokens for tokens, _ in points], [gold for _, gold in points]
