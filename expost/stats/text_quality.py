"""Diversity, QText and win rates. NaN marks a text that can't be measured."""

import math

import numpy as np

from expost.stats.arrays import Floats

NGRAM_SIZES = (2, 3, 4)


def compute_diversity(text: str) -> float:
    """Return the product of the proportions of distinct word 2-grams, 3-grams and 4-grams."""
    words = text.split()
    if len(words) < max(NGRAM_SIZES):
        return math.nan
    distinct_rates = []
    for n in NGRAM_SIZES:
        ngrams = [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]
        distinct_rates.append(len(set(ngrams)) / len(ngrams))
    return math.prod(distinct_rates)


def compute_qtext(coherence: Floats, diversities: Floats) -> Floats:
    """Return QText, the harmonic mean of coherence and diversity, from 0 to 100.

    Coherence is rescaled over the given texts, so results of different calls are not comparable.
    """
    valid_coherence = coherence[~np.isnan(coherence)]
    low, high = (valid_coherence.min(), valid_coherence.max()) if len(valid_coherence) else (0, 0)
    rescaled = (coherence - low + 1) / (high - low + 1)
    return 200 * rescaled * diversities / (rescaled + diversities)


def compute_win_scores(values: Floats, baseline_values: Floats) -> Floats:
    """Return 1 where `values` exceeds `baseline_values`, 0.5 for a tie, and 0 otherwise."""
    return (np.sign(values - baseline_values) + 1) / 2
