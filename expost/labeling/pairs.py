"""`expost pairs`: sample completions from a generator, and pair them for labelling."""

import itertools
import logging
import random
from collections.abc import Iterator, Sequence
from typing import Any

from expost.data.messages import Text, get_completion_text, get_turns
from expost.data.reading import group_by_prompt
from expost.data.records import Pair, get_rows
from expost.generator import Generator, Sampling
from expost.generator.pool import sample_pool
from expost.stats.graphs import compute_comparability
from expost.utils.progress import track_progress

log = logging.getLogger(__name__)


def choose_unresolved_pairs(
    completions: Sequence[str], labelled_pairs: Sequence[Pair], rng: random.Random
) -> list[list[int]]:
    """Return index pairs of `completions` whose order `labelled_pairs` does not imply.

    Each pair is in random order. The pairs are disjoint, because the label of one pair could
    otherwise make another redundant by transitivity.
    """
    edges = []
    for labelled_pair in labelled_pairs:
        texts = [get_completion_text(row.completion) for row in get_rows(labelled_pair)]
        chosen, rejected = map(completions.index, texts)
        edges.append((chosen, rejected))
        if labelled_pair.tie:
            edges.append((rejected, chosen))
    is_comparable = compute_comparability(edges, len(completions))
    unresolved_pairs = [
        pair
        for pair in itertools.combinations(range(len(completions)), 2)
        if not is_comparable[pair]
    ]
    pairs: list[list[int]] = []
    used_indices: set[int] = set()
    for pair in rng.sample(unresolved_pairs, len(unresolved_pairs)):
        if used_indices.isdisjoint(pair):
            used_indices.update(pair)
            pairs.append(rng.sample(pair, 2))
    return pairs


def generate_pairs_to_label(
    generator: Generator,
    prompts: Sequence[Text],
    n: int,
    sampling: Sampling,
    labelled_pairs: Sequence[Pair] = (),
) -> Iterator[dict[str, Any]]:
    """Yield records with a prompt, two completions and empty label columns.

    The completions of a prompt are those in `labelled_pairs`, plus new samples up to a total of
    `n`.
    """
    rng = random.Random(sampling.seed)
    pairs_by_prompt = {
        get_turns(group[0].prompt): group for group in group_by_prompt(labelled_pairs)
    }
    prompts = list({get_turns(prompt): prompt for prompt in prompts}.values())
    completions_by_prompt = []
    for prompt in prompts:
        completion_by_text = {}
        for pair in pairs_by_prompt.get(get_turns(prompt), ()):
            for row in get_rows(pair):
                completion_by_text[get_completion_text(row.completion)] = row.completion
        completions_by_prompt.append(completion_by_text)

    pending_indices = [
        index
        for index, completion_by_text in enumerate(completions_by_prompt)
        if len(completion_by_text) < n
    ]
    pool = sample_pool(generator, [prompts[index] for index in pending_indices], n, sampling)
    for index, samples in zip(
        pending_indices, track_progress(pool, "Sampling", len(pending_indices)), strict=True
    ):
        completion_by_text = completions_by_prompt[index]
        for sample in samples:
            if len(completion_by_text) < n:
                completion_by_text.setdefault(
                    get_completion_text(sample["completion"]), sample["completion"]
                )

    unpaired_count = 0
    for prompt, completion_by_text in zip(prompts, completions_by_prompt, strict=True):
        pairs = choose_unresolved_pairs(
            list(completion_by_text), pairs_by_prompt.get(get_turns(prompt), ()), rng
        )
        unpaired_count += not pairs
        completions = list(completion_by_text.values())
        for a, b in pairs:
            record = {"prompt": prompt, "response_a": completions[a], "response_b": completions[b]}
            yield record | dict.fromkeys(["winner", "acceptable_a", "acceptable_b"])
    if unpaired_count:
        log.info(
            "%d prompts have no pair: their answers are all alike, or in a settled order.",
            unpaired_count,
        )
