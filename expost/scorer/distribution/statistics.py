"""The statistics that a text is flagged by: how unusual its n-grams are, and how repetitive."""

from typing import NamedTuple

import numpy as np
from pydantic import Field, PositiveFloat

from expost.scorer.distribution.ngrams import Feature, Ngrams
from expost.stats.arrays import Bools, Floats, Ints
from expost.utils.settings import StrictModel

# Per feature, a text's mean rarity is shrunk towards the usual one by this many pseudo-counts.
PSEUDO_COUNTS = np.array([3, 3, 15, 0, 0, 0])
# The first three features are correlated, so two of them count half.
FEATURE_WEIGHTS = np.array([0.5, 1, 0.5, 1, 1, 1])
# One matter of form (a symbol, the first or last character, the length) contributes at most this
# many standard deviations, which is too few to flag a text.
MAX_FORM_DEVIATION = 4.0
MAX_DEVIATIONS = np.array([np.inf] * 3 + [MAX_FORM_DEVIATION] * 3)
# A text is never unusual if less than this share of its words and of its word pairs is unknown.
MIN_NOVELTY = 0.55
# A prefix with fewer words is too short for its rarities to be evidence.
MIN_PREFIX_WORDS = 8
REPETITION_PSEUDO_WORDS = 8


class TextMeasures(NamedTuple):
    """What is measured on each text of a batch.

    Attributes:
        rarities: Shape [text, feature], from 0 (in every prompt group) to 1 (in none).
        weights: Shape [text, feature]: the shrinkage factor of each rarity, from 0 to 1.
        novelties: The larger of the shares of words and of word pairs that are in no group.
        word_counts: The number of words.
        repetitions: From 0 (all words differ) towards 1 (one word, repeated).
    """

    rarities: Floats
    weights: Floats
    novelties: Floats
    word_counts: Ints
    repetitions: Floats


def measure_texts(ngrams: Ngrams, counts: Floats, group_count: int) -> TextMeasures:
    """Summarise `ngrams`, given in how many of `group_count` prompt groups each one occurs."""
    shape = (len(ngrams.word_counts), len(Feature))
    rarities = 1 - np.log1p(2 * counts) / np.log1p(2 * group_count)
    sizes = np.bincount(ngrams.cells, minlength=shape[0] * shape[1]).reshape(shape)
    sums = np.bincount(ngrams.cells, rarities, sizes.size).reshape(shape)
    means = sums / np.maximum(sizes, 1)
    unknown_counts = np.bincount(ngrams.cells, counts == 0, sizes.size).reshape(shape)
    novelties = (unknown_counts / np.maximum(sizes, 1))[:, : Feature.BYTE_TRIGRAM].max(axis=1)
    # A text is as unusual as its rarest symbol.
    text_indices, features = np.divmod(ngrams.cells, len(Feature))
    is_symbol = features == Feature.SYMBOL
    np.maximum.at(means[:, Feature.SYMBOL], text_indices[is_symbol], rarities[is_symbol])

    word_counts = np.maximum(ngrams.word_counts, 1)
    repeats = word_counts / np.maximum(ngrams.distinct_word_counts, 1)
    repetitions = np.log(repeats) / np.log(word_counts + REPETITION_PSEUDO_WORDS)
    weights = sizes / np.maximum(sizes + PSEUDO_COUNTS, 1)
    return TextMeasures(means, weights, novelties, ngrams.word_counts, repetitions)


class Reference(StrictModel):
    """The location and scale of each measure on the scorer's data."""

    group_count: int = Field(ge=1)
    means: list[float] = Field(min_length=len(Feature), max_length=len(Feature))
    scales: list[PositiveFloat] = Field(min_length=len(Feature), max_length=len(Feature))
    log_length_mean: float
    log_length_scale: PositiveFloat

    def compute_distances(self, measures: TextMeasures, is_finished: Bools) -> Floats:
        """Return each text's sum of squared deviations. Being more common than usual adds none."""
        deviations = (measures.rarities - self.means) * measures.weights / self.scales
        deviations = deviations.clip(0, MAX_DEVIATIONS)
        deviations[:, Feature.END] *= is_finished
        length = (np.log1p(measures.word_counts) - self.log_length_mean) / self.log_length_scale
        # A prefix can be too long, but not too short.
        length = length.clip(-MAX_FORM_DEVIATION * is_finished, MAX_FORM_DEVIATION)
        distances: Floats = deviations**2 @ FEATURE_WEIGHTS + length**2
        is_long_enough = is_finished | (measures.word_counts >= MIN_PREFIX_WORDS)
        return distances * (is_long_enough & (measures.novelties >= MIN_NOVELTY))


class Detector(StrictModel):
    """Flags one part of the input, such as the candidate."""

    reference: Reference
    max_distance: float
    max_prefix_distance: float
    max_repetition: float

    def flag_texts(self, measures: TextMeasures, is_finished: Bools) -> Bools:
        """Return whether each text exceeds a cut-off."""
        distances = self.reference.compute_distances(measures, is_finished)
        max_distances = np.where(is_finished, self.max_distance, self.max_prefix_distance)
        return (distances > max_distances) | (measures.repetitions > self.max_repetition)
