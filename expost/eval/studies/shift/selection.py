"""The rules by which an arm selects among a pool's candidates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import xlogy

from expost.eval.studies.shift.candidates import LabelledPool
from expost.eval.studies.shift.config import Config
from expost.rlhf.config import KlPenalty
from expost.router.offline.simulate import decide_pool
from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.config import Costs, Policy
from expost.stats import tilt
from expost.stats.arrays import Floats
from expost.stats.best_of_n import compute_kl_bound, compute_selection_probabilities

MAX_ORDERINGS, MAX_ROUTED_PROMPTS = 32, 8192
# The range of λ for a tilt with a target KL, which a small pool may not reach.
MIN_TILT_PRICE, MAX_TILT_PRICE, BISECTION_STEPS = 1e-4, 1e2, 30


@dataclass
class Selection:
    """An arm's behaviour under one weight vector.

    Attributes:
        probabilities_pn: Probability of selecting each candidate, of shape [prompt, candidate].
        samples_p: Expected number of candidates sampled, per prompt.
        tokens_p: Expected number of tokens generated, per prompt.
        kl_p: KL divergence from the base generator (or an upper bound on it), per prompt.
    """

    probabilities_pn: Floats
    samples_p: Floats
    tokens_p: Floats
    kl_p: Floats

    def average(self, values_pn: Floats) -> Floats:
        """Return the expected value of the selected candidate, per prompt."""
        return (self.probabilities_pn * values_pn).sum(1)


# Takes a pool, and the criterion weights that apply at deployment.
Selector = Callable[[LabelledPool, Floats], Selection]


def compute_rewards(
    config: Config, pool: LabelledPool, weights_c: Floats, misspecified: bool
) -> Floats:
    """Return weighted scores, mixed with the spurious feature if `misspecified`."""
    quality_pn = pool.scores_pnc @ weights_c
    spurious = config.misspecified if misspecified else None
    return spurious.mix(quality_pn, pool.spurious_pn) if spurious else quality_pn


def _make_uniform_probabilities(pool: LabelledPool) -> Floats:
    return pool.present_pn / pool.sizes[:, None]


def select_single_answer(pool: LabelledPool, _: Floats) -> Selection:
    """Select one candidate at random."""
    probabilities_pn = _make_uniform_probabilities(pool)
    tokens_p, kl_p = (probabilities_pn * [pool.tokens_pn, pool.kl_pn]).sum(2)
    return Selection(probabilities_pn, np.ones(len(kl_p)), tokens_p, kl_p)


def make_best_of_n_selector(config: Config, n: int, misspecified: bool) -> Selector:
    """Return a selector of the highest reward among `n` candidates."""

    def select(pool: LabelledPool, weights_c: Floats) -> Selection:
        reward_pn = compute_rewards(config, pool, weights_c, misspecified)
        sample_counts_p = np.minimum(n, pool.sizes)
        return Selection(
            compute_selection_probabilities(reward_pn, pool.sizes, n),
            sample_counts_p * 1.0,
            sample_counts_p * pool.tokens_pn.sum(1) / pool.sizes,
            compute_kl_bound(sample_counts_p),
        )

    return select


def estimate_tilt(
    config: Config, pool: LabelledPool, penalty: KlPenalty, misspecified: bool
) -> tuple[float, Selection]:
    """Estimate optimal RLHF on the training weights by tilting `pool`, and return its λ too."""
    weights_c = config.make_weight_vector(config.weights)
    reward_pn = compute_rewards(config, pool, weights_c, misspecified)
    if config.rlhf and config.rlhf.reward_clip:
        reward_pn = reward_pn.clip(*config.rlhf.reward_clip)
    uniform_pn = _make_uniform_probabilities(pool)

    def select(kl_price: float) -> Selection:
        probabilities_pn = tilt.compute_tilt(uniform_pn, reward_pn, kl_price)
        tokens_p = (probabilities_pn * pool.tokens_pn).sum(1)
        kl_p = tilt.compute_kl(probabilities_pn, uniform_pn)
        return Selection(probabilities_pn, np.ones(len(kl_p)), tokens_p, kl_p)

    if penalty.price:
        return penalty.price, select(penalty.price)
    assert penalty.target_kl
    low, high = MIN_TILT_PRICE, MAX_TILT_PRICE
    for _ in range(BISECTION_STEPS):
        middle = (low * high) ** 0.5
        is_above = select(middle).kl_p.mean() > penalty.target_kl
        low, high = (middle, high) if is_above else (low, middle)
    return high, select(high)


class RouterSelector:
    """The untuned router, which uses no gold labels, averaged over random orders of the samples."""

    def __init__(self, config: Config, held_out_scores: list[Floats]):
        self.config, self.held_out_scores = config, held_out_scores
        # Each policy fits a stopping prior, which all pools share.
        self._get_policy = cache(self._compile_policy)

    def _compile_policy(self, *weights: float) -> CompiledPolicy:
        config = self.config
        policy = Policy(
            weights=dict(zip(config.criteria, weights, strict=True)),
            costs=Costs(bad=1, sample=config.sample_price),
            max_samples=config.samples,
        )
        return CompiledPolicy(policy, config.criteria, held_out_scores=self.held_out_scores)

    def __call__(self, pool: LabelledPool, weights_c: Floats) -> Selection:
        """Route every prompt of `pool`. A greedy candidate stays first in every order."""
        prompt_count, max_pool_size = pool.present_pn.shape
        ordering_count = max(1, min(MAX_ORDERINGS, MAX_ROUTED_PROMPTS // prompt_count))
        shuffled = pool.router_pool.shuffled(
            np.random.default_rng(self.config.seed), ordering_count
        )
        outcomes = decide_pool(self._get_policy(*weights_c.tolist()), shuffled)
        assert shuffled.labels is not None
        selected_op = shuffled.labels[shuffled.starts + outcomes.choice].reshape(ordering_count, -1)
        probabilities_pn = (selected_op[..., None] == np.arange(max_pool_size)).mean(0)
        samples_p = outcomes.samples.reshape(ordering_count, -1).mean(0)
        tokens_p = outcomes.tokens.reshape(ordering_count, -1).mean(0)
        # KL is convex, so it is at most the mean of that of the greedy answer and that of a
        # selected sample. Selection multiplies a sample's probability by at most the draws.
        sampled_share_p = 1 - pool.is_greedy_first * probabilities_pn[:, 0]
        kl_p = xlogy(sampled_share_p, samples_p - pool.is_greedy_first)
        kl_p -= xlogy(sampled_share_p, sampled_share_p)
        kl_p += (probabilities_pn * pool.log_ratio_pn).sum(1)
        return Selection(probabilities_pn, samples_p, tokens_p, kl_p)
