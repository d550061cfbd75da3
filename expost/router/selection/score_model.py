"""A mixture model of the next candidate's quality q.

A prompt belongs to one of a few components, and each component is a histogram of q. Every observed
score updates the posterior over components. A candidate that may not be shown counts as q = 0.

Axes: p prompt, k component, b bin, s source.
"""

import itertools
from functools import cache, lru_cache

import numpy as np

from expost.router.policy.compiled import CompiledPolicy
from expost.router.policy.fitted import BIN_COUNT, Prior
from expost.stats.arrays import Bools, Floats, Ints, logit, sigmoid

# Evenly spaced in the logit, so that bins are narrow near 0 and 1.
_LOGIT_CENTERS = np.linspace(-6, 6, BIN_COUNT)
BIN_EDGES = sigmoid((_LOGIT_CENTERS[1:] + _LOGIT_CENTERS[:-1]) / 2)
BIN_CENTERS = sigmoid(_LOGIT_CENTERS)

# The sources of a q, each with histograms of its own. PROMPT is the prompt's own score.
SAMPLED, GREEDY, FALLBACK, PROMPT = SOURCES = range(4)
# Until it is fitted: the error of a prompt's score about its candidates' mean q, in logits.
PROMPT_SCORE_SPREAD = 0.75

COMPONENT_COUNT = 6
EM_ITERATIONS = 60
# The weight, in candidates, with which a fitted histogram is shrunk towards the whole pool's.
SMOOTHING_COUNT = 4.0
# A prompt with fewer held-out candidates says little about how its scores vary.
MIN_HELD_OUT_CANDIDATES = 3
# The weight, in prompts, of the default prior beside one that is fitted to held-out scores.
DEFAULT_PRIOR_PROMPT_COUNT = 20


class ScoreMixtureModel:
    """The arrays of a `Prior`, in the form that posterior updates need."""

    def __init__(self, prior: Prior):
        histograms_kb = _normalize(np.array(prior.histograms))
        self.log_prior_k = np.log(prior.shares)
        greedy_histograms_kb = _normalize(np.array(prior.greedy_histograms or prior.histograms))
        fallback_histograms = prior.fallback_histograms or [
            _make_default_fallback_histogram().tolist()
        ] * len(prior.shares)
        prompt_histograms = prior.prompt_histograms or [
            (_make_gaussian_histogram(center, PROMPT_SCORE_SPREAD) + 1e-6).tolist()
            for center in logit(histograms_kb @ BIN_CENTERS)
        ]
        self._histograms_skb = _normalize(
            np.array([histograms_kb, greedy_histograms_kb, fallback_histograms, prompt_histograms])
        )
        # Bin b of source s is entry s * BIN_COUNT + b.
        self.log_likelihood_bk = np.log(np.hstack(list(self._histograms_skb))).T.copy()
        self._cumulative_kb = histograms_kb.cumsum(1)
        self._maximum_histograms: dict[int, Floats] = {}

    def predict_next(self, log_posterior_pk: Floats, source: int) -> Floats:
        """Return the distribution of the next q from `source`: [prompt, bin]."""
        return _softmax(log_posterior_pk) @ self._histograms_skb[source]

    def predict_maximum(self, log_posterior_pk: Floats, wave_size: int) -> Floats:
        """Return the distribution of the highest q in `wave_size` more draws: [prompt, bin]."""
        if wave_size not in self._maximum_histograms:
            cumulative_kb = self._cumulative_kb**wave_size
            self._maximum_histograms[wave_size] = np.diff(cumulative_kb, prepend=0, axis=1)
        return _softmax(log_posterior_pk) @ self._maximum_histograms[wave_size]


@lru_cache(maxsize=64)
def get_score_model(compiled: CompiledPolicy) -> ScoreMixtureModel:
    """Return the model of the policy's tuning, or else of the scorer's held-out scores."""
    return ScoreMixtureModel(compiled.tuning.prior if compiled.tuning else _fit_untuned(compiled))


def _fit_untuned(compiled: CompiledPolicy) -> Prior:
    default = make_default_prior()
    groups = [group for group in compiled.held_out_scores if len(group) >= MIN_HELD_OUT_CANDIDATES]
    if len(groups) < DEFAULT_PRIOR_PROMPT_COUNT:
        return default
    scores = np.concatenate(groups)
    quality = compiled.aggregate_scores(scores) * compiled.meets_floors(scores)
    fitted = fit_prior(quality, np.repeat(np.arange(len(groups)), list(map(len, groups))))
    shares = np.concatenate(
        [
            _normalize(np.array(fitted.shares)) * len(groups),
            _normalize(np.array(default.shares)) * DEFAULT_PRIOR_PROMPT_COUNT,
        ]
    )
    return Prior(shares=shares.tolist(), histograms=fitted.histograms + default.histograms)


def get_bin_indices(quality: Floats, sources: Ints | Bools | int = SAMPLED) -> Ints:
    """Return each quality's bin, in the histograms of all sources end to end. True is GREEDY."""
    return BIN_EDGES.searchsorted(quality) + BIN_COUNT * sources


@cache
def make_default_prior() -> Prior:
    """Return components of every level and spread, with few, half or mostly low scores."""
    low_score_histogram = 0.3 * (BIN_CENTERS[0] == BIN_CENTERS)
    low_score_histogram += 0.7 * _make_gaussian_histogram(-4, 1.5)
    components = itertools.product([-5, -3, -1, 1, 3, 5], [1, 2], [0.03, 0.5, 0.85])
    histograms = []
    for center, spread, low_share in components:
        gaussian = _make_gaussian_histogram(center, spread)
        histograms.append(((1 - low_share) * gaussian + low_share * low_score_histogram).tolist())
    return Prior(shares=[1.0] * len(histograms), histograms=histograms)


def fit_prior(quality: Floats, prompt_indices: Ints, sources: Ints | int = SAMPLED) -> Prior:
    """Fit the mixture by expectation maximisation, starting from prompts grouped by mean q.

    Args:
        quality: Each candidate's q.
        prompt_indices: Each candidate's prompt, numbered from 0 without gaps.
        sources: Each candidate's source.
    """
    counts = np.zeros((prompt_indices.max() + 1, len(SOURCES) * BIN_COUNT))
    np.add.at(counts, (prompt_indices, get_bin_indices(quality, sources)), 1)
    counts_psb = counts.reshape(-1, len(SOURCES), BIN_COUNT)
    overall_sb = _normalize(counts_psb.sum(0) + 0.5)
    ranks = np.argsort(np.argsort(_normalize(counts_psb[:, :FALLBACK].sum(1)) @ logit(BIN_CENTERS)))
    membership_pk = np.eye(COMPONENT_COUNT)[ranks * COMPONENT_COUNT // len(ranks)]
    for _ in range(EM_ITERATIONS):
        shares_k = _normalize(membership_pk.sum(0) + 0.5)
        counts_ksb = (membership_pk.T @ counts).reshape(-1, len(SOURCES), BIN_COUNT)
        histograms_ksb = _normalize(counts_ksb + SMOOTHING_COUNT * overall_sb)
        log_likelihood_pk = counts @ np.log(histograms_ksb).reshape(COMPONENT_COUNT, -1).T
        membership_pk = _softmax(np.log(shares_k) + log_likelihood_pk)
    histograms = {
        source: list(map(_round_values, histograms_ksb[:, source]))
        for source in {SAMPLED, *np.unique(sources).tolist()}
    }
    return Prior(
        shares=_round_values(shares_k),
        histograms=histograms[SAMPLED],
        greedy_histograms=histograms.get(GREEDY),
        fallback_histograms=histograms.get(FALLBACK),
        prompt_histograms=histograms.get(PROMPT),
    )


def _make_default_fallback_histogram() -> Floats:
    """Return the q of a generator that passes about three times in four, on any prompt."""
    return 0.8 * _make_gaussian_histogram(3, 1.5) + 0.2 * _make_gaussian_histogram(-2, 2)


def _make_gaussian_histogram(center: float, spread: float) -> Floats:
    return _normalize(np.exp(-0.5 * ((_LOGIT_CENTERS - center) / spread) ** 2))


def _normalize(weights: Floats) -> Floats:
    return weights / weights.sum(-1, keepdims=True)


def _softmax(logits: Floats) -> Floats:
    return _normalize(np.exp(logits - logits.max(-1, keepdims=True)))


def _round_values(values: Floats) -> list[float]:
    return [float(f"{value:.3g}") for value in values]
