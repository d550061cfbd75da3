"""Fit a distribution check. Each text is measured with its own prompt group left out."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from expost.data.messages import get_completion_text
from expost.data.records import Row
from expost.scorer.distribution.check import (
    DistributionCheck,
    Part,
    get_prompt_parts,
    get_user_lines,
)
from expost.scorer.distribution.ngrams import (
    MIN_GROUP_COUNT,
    NgramCounts,
    extract_ngrams,
    hash_texts,
)
from expost.scorer.distribution.statistics import (
    MAX_FORM_DEVIATION,
    MIN_PREFIX_WORDS,
    Detector,
    Reference,
    TextMeasures,
    measure_texts,
)
from expost.stats.arrays import Floats, Ints

# The expected shares of in-distribution rows that each kind of cut-off flags, over all parts.
DISTANCE_FALSE_ALARM_RATE = 0.02
PREFIX_FALSE_ALARM_RATE = 0.003
REPETITION_FALSE_ALARM_RATE = 0.002

# Data from a few templates hardly varies. These lower bounds, which are typical values of natural
# text, let a new name or a few new words pass there. The arrays have one value per `Feature`.
MIN_MEANS = np.array([0.42, 0.75, 0.35, 0.0, 0.0, 0.0])
MIN_SCALES = np.array([0.06, 0.06, 0.04, 0.12, 0.12, 0.12])
MIN_LOG_LENGTH_SCALE = 0.3
MIN_DISTANCE_CUTOFF = MAX_FORM_DEVIATION**2 + 1
MIN_REPETITION_CUTOFF = 0.4

# A line is a template or a context only if it has this many characters.
MIN_SHARED_LINE_LENGTH = 30
# A line that this share of the prompts has, and at least this number of them, is a template.
TEMPLATE_SHARE, MIN_TEMPLATE_COUNT = 0.1, 3

# These bound the time and memory of a fit.
MAX_CANDIDATES_PER_PROMPT = 4
MAX_PART_CHARACTERS = 3_000_000
MIN_SAMPLED_TEXTS = 200
MAX_PREFIX_TEXTS = 2000

# The cut-offs are extrapolated from this share of the largest values, and at least this number.
TAIL_SHARE, MIN_TAIL_COUNT = 0.04, 5


class Sample(NamedTuple):
    """A text, and the index of its prompt group."""

    text: str
    group_index: int


def fit_distribution_check(rows: Sequence[Row], reads_prompt: bool = True) -> DistributionCheck:
    """Fit a check to one or more `rows`. Unless `reads_prompt`, it examines only candidates."""
    completions_by_lines = defaultdict(list)
    for row in rows:
        lines = tuple(get_user_lines(row.prompt)) if reads_prompt else (repr(row.prompt),)
        completions_by_lines[lines].append(get_completion_text(row.completion))
    prompts = sorted(completions_by_lines)
    template_lines, group_indices = _group_prompts(prompts)

    rng = random.Random(0)
    samples: dict[Part, list[Sample]] = {"prompt": [], "last_line": [], "candidate": []}
    for lines, group_index in zip(prompts, group_indices, strict=True):
        for part, text in get_prompt_parts(list(lines), template_lines).items():
            samples[part].append(Sample(text, group_index))
        completions = sorted(completions_by_lines[lines])
        for text in rng.sample(completions, min(len(completions), MAX_CANDIDATES_PER_PROMPT)):
            samples["candidate"].append(Sample(text, group_index))
    if 2 * sum("\n" in sample.text for sample in samples["prompt"]) < len(prompts):
        del samples["last_line"]
    if not reads_prompt:
        del samples["prompt"]

    detectors, counts = {}, {}
    for part, part_samples in samples.items():
        selected = _limit_samples(part_samples, rng)
        detectors[part], counts[part] = _fit_part(selected, len(samples), part == "candidate")
    return DistributionCheck(detectors, counts, template_lines)


def _group_prompts(prompts: list[tuple[str, ...]]) -> tuple[set[int], list[int]]:
    """Return the hashes of the template lines, and the group index of each prompt.

    Prompts that share a context are one group. Otherwise a context would look familiar when one
    of its prompts is left out, and every new context would be flagged.
    """
    line_counts = Counter(
        line for lines in prompts for line in set(lines) if len(line) >= MIN_SHARED_LINE_LENGTH
    )
    min_count = max(MIN_TEMPLATE_COUNT, TEMPLATE_SHARE * len(prompts))
    templates = [line for line, count in line_counts.items() if count >= min_count]
    indices: dict[str, int] = {}
    group_indices = []
    for lines in prompts:
        contexts = [line for line in lines if 1 < line_counts[line] < min_count]
        key = max(contexts, key=len, default="\n".join(lines))
        group_indices.append(indices.setdefault(" ".join(key.casefold().split()), len(indices)))
    return set(hash_texts(templates).tolist()), group_indices


def _limit_samples(samples: list[Sample], rng: random.Random) -> list[Sample]:
    """Return random samples of about `MAX_PART_CHARACTERS` in all, in random order."""
    share = MAX_PART_CHARACTERS / max(1, sum(len(sample.text) for sample in samples))
    count = max(MIN_SAMPLED_TEXTS, round(share * len(samples)))
    return rng.sample(samples, min(len(samples), count))


def _fit_part(
    samples: list[Sample], part_count: int, has_prefixes: bool
) -> tuple[Detector, NgramCounts]:
    texts = [sample.text for sample in samples]
    group_indices: Ints = np.array([sample.group_index for sample in samples])
    counts = NgramCounts.from_ngrams(extract_ngrams(texts), group_indices)
    group_count = len(np.unique(group_indices))
    measures = _measure_held_out(texts, counts, group_count)
    reference = _fit_reference(measures, group_count)
    distances = reference.compute_distances(measures, np.ones(len(texts), dtype=bool))
    max_distance = max(
        MIN_DISTANCE_CUTOFF, estimate_cutoff(distances, DISTANCE_FALSE_ALARM_RATE / part_count)
    )
    max_repetition = estimate_cutoff(measures.repetitions, REPETITION_FALSE_ALARM_RATE / part_count)
    max_prefix_distance = max_distance
    if has_prefixes:
        peaks = _compute_peak_prefix_distances(texts[:MAX_PREFIX_TEXTS], counts, reference)
        max_prefix_distance = max(max_distance, estimate_cutoff(peaks, PREFIX_FALSE_ALARM_RATE))
    detector = Detector(
        reference=reference,
        max_distance=max_distance,
        max_prefix_distance=max_prefix_distance,
        max_repetition=max(MIN_REPETITION_CUTOFF, max_repetition),
    )
    return detector, counts


def _measure_held_out(texts: list[str], counts: NgramCounts, group_count: int) -> TextMeasures:
    """Measure `texts`, which `counts` include, as if their own groups had not been counted."""
    ngrams = extract_ngrams(texts)
    other_counts = counts.get_counts(ngrams.hashes) - 1
    other_counts[other_counts < MIN_GROUP_COUNT] = 0
    return measure_texts(ngrams, other_counts, max(1, group_count - 1))


def _fit_reference(measures: TextMeasures, group_count: int) -> Reference:
    weights = measures.weights
    means = (measures.rarities * weights).sum(axis=0) / np.maximum(weights.sum(axis=0), 1)
    scales = ((measures.rarities - means) * weights).std(axis=0)
    log_lengths = np.log1p(measures.word_counts)
    return Reference(
        group_count=group_count,
        means=np.maximum(means, MIN_MEANS).tolist(),
        scales=np.maximum(scales, MIN_SCALES).tolist(),
        log_length_mean=log_lengths.mean(),
        log_length_scale=max(log_lengths.std(), MIN_LOG_LENGTH_SCALE),
    )


def _compute_peak_prefix_distances(
    texts: list[str], counts: NgramCounts, reference: Reference
) -> Floats:
    """Return each text's largest distance over prefixes of geometrically growing length."""
    peaks = np.zeros(len(texts))
    length = 2 * MIN_PREFIX_WORDS
    while indices := [index for index, text in enumerate(texts) if len(text) > length]:
        prefixes = [texts[index][:length] for index in indices]
        measures = _measure_held_out(prefixes, counts, reference.group_count)
        distances = reference.compute_distances(measures, np.zeros(len(indices), dtype=bool))
        peaks[indices] = np.maximum(peaks[indices], distances)
        length += length // 4
    return peaks


def estimate_cutoff(values: Floats, rate: float) -> float:
    """Return the value that a new draw from the source of `values` exceeds with chance `rate`.

    The largest values are modelled as an exponential tail. The formula is that model's predictive
    quantile, so it also holds for fewer than `1 / rate` values.
    """
    ordered = np.sort(values)
    tail_count = min(len(values) - 1, max(MIN_TAIL_COUNT, round(TAIL_SHARE * len(values))))
    threshold = ordered[-tail_count - 1]
    if not tail_count:
        return float(threshold)
    total_excess = (ordered[-tail_count:] - threshold).sum()
    tail_probability = (tail_count + 1) / (len(values) + 1)
    return float(threshold + total_excess * ((tail_probability / rate) ** (1 / tail_count) - 1))
