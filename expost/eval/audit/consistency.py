"""Checks for duplicates, conflicts, preference cycles, split leaks and rater disagreement."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import chain

import numpy as np

from expost.data.records import Row
from expost.eval.audit.checks import Check, estimate_mean, estimate_proportion, format_examples
from expost.eval.audit.judgements import Judgement
from expost.stats.graphs import find_cycle_edges
from expost.stats.metrics import compute_disagreement_rate

# Above this probability that two raters disagree, a majority label loses too much information.
MAX_DISAGREEMENT = 0.1

# The `(judgement index, label)` of every vote on one question.
Votes = list[tuple[int, float]]


def check_consistency(judgements: list[Judgement]) -> Iterator[Check]:
    """Yield the consistency checks that apply to `judgements`."""
    votes_by_question = _group_votes(judgements)
    vote_groups = list(votes_by_question.values())

    duplicates = _find_duplicates(judgements)
    yield _build_check("duplicate", "share of rows that repeat another", duplicates, judgements)

    conflicts = _find_conflicts([votes for votes in vote_groups if len(votes) > 1], judgements)
    yield _build_check("conflict", "share of rows that another contradicts", conflicts, judgements)

    if any(len(judgement.texts) == 2 for judgement in judgements):
        cycles = _find_cycles(votes_by_question)
        yield _build_check("cycle", "share of rows in a cycle of preferences", cycles, judgements)
    if len({judgement.split for judgement in judgements} - {None}) > 1:
        yield _check_split_leaks(judgements)
    yield from _check_rater_disagreement(vote_groups, judgements)


def _group_votes(judgements: list[Judgement]) -> dict[tuple, Votes]:
    """Group the labels by the question that they answer.

    A row votes on `(prompt_id, criterion, text)`: whether the text passes. A pair votes on
    `(prompt_id, criterion, first_text, second_text)`, with the texts sorted: whether the first
    wins.
    """
    votes_by_question: dict[tuple, Votes] = defaultdict(list)
    for index, judgement in enumerate(judgements):
        if isinstance(judgement.item, Row):
            for criterion, label in judgement.item.labels.items():
                votes_by_question[judgement.prompt_id, criterion, judgement.texts[0]].append(
                    (index, label)
                )
        else:
            first_won = (
                0.5 if judgement.item.tie else float(judgement.texts[0] < judgement.texts[1])
            )
            question = (judgement.prompt_id, judgement.item.criterion, *sorted(judgement.texts))
            votes_by_question[question].append((index, first_won))
    return votes_by_question


def _build_check(
    check_name: str, description: str, indices: list[int], judgements: list[Judgement]
) -> Check:
    """Build a check that reports the judgements at `indices`, if any, as a fault."""
    flags = np.zeros(len(judgements), dtype=bool)
    flags[indices] = True
    examples = format_examples(judgements[index] for index in dict.fromkeys(indices))
    return Check(
        check_name,
        description,
        estimate_proportion(flags, judgements),
        bool(indices),
        examples,
        {"rows": int(flags.sum())},
    )


def _find_duplicates(judgements: list[Judgement]) -> list[int]:
    seen: set[Hashable] = set()
    duplicate_indices = []
    for index, judgement in enumerate(judgements):
        item = judgement.item
        label_key = (
            tuple(item.labels.items()) if isinstance(item, Row) else (item.tie, item.criterion)
        )
        key = (judgement.prompt_id, judgement.texts, label_key, judgement.rater)
        if key in seen:
            duplicate_indices.append(index)
        seen.add(key)
    return duplicate_indices


def _find_conflicts(vote_groups: list[Votes], judgements: list[Judgement]) -> list[int]:
    """Return the indices of opposite labels, unless they come from different named raters."""
    indices = []
    for votes in vote_groups:
        votes_by_rater: dict[str | None, Votes] = defaultdict(list)
        for index, label in votes:
            votes_by_rater[judgements[index].rater].append((index, label))
        for rater_votes in votes_by_rater.values():
            labels = [label for _, label in rater_votes]
            if min(labels) < 0.5 < max(labels):
                indices += [index for index, _ in rater_votes]
    return indices


def _find_cycles(votes_by_question: dict[tuple, Votes]) -> list[int]:
    """Return the indices of pairs on a cycle. Repeated pairs form one edge, by majority vote."""
    edges, indices_by_edge = [], []
    for (prompt_id, criterion, *texts), votes in votes_by_question.items():
        if len(texts) != 2:
            continue
        vote_margin = sum(label - 0.5 for _, label in votes)
        if vote_margin:
            winner, loser = texts if vote_margin > 0 else texts[::-1]
            edges.append(((prompt_id, criterion, winner), (prompt_id, criterion, loser)))
            indices_by_edge.append([index for index, _ in votes])
    return list(chain.from_iterable(indices_by_edge[edge] for edge in find_cycle_edges(edges)))


def _check_split_leaks(judgements: list[Judgement]) -> Check:
    split_sizes = Counter(judgement.split for judgement in judgements if judgement.split)
    main_split = "train" if "train" in split_sizes else split_sizes.most_common(1)[0][0]
    splits_by_cluster = defaultdict(set)
    for judgement in judgements:
        if judgement.split:
            splits_by_cluster[judgement.cluster_id].add(judgement.split)
    held_out = [judgement for judgement in judgements if judgement.split not in (main_split, None)]
    leaked = [
        index
        for index, judgement in enumerate(held_out)
        if len(splits_by_cluster[judgement.cluster_id]) > 1
    ]
    description = f"share of rows outside {main_split} whose prompt is also in another split"
    return _build_check("split_leak", description, leaked, held_out)


def _check_rater_disagreement(
    vote_groups: list[Votes], judgements: list[Judgement]
) -> Iterator[Check]:
    """Estimate disagreement from questions with several named raters, or from soft labels."""
    has_soft_labels = any(
        0 < label < 1 and len(judgements[index].texts) == 1
        for votes in vote_groups
        for index, label in votes
    )
    probabilities, representatives = [], []
    for votes in vote_groups:
        first = judgements[votes[0][0]]
        votes_by_rater = {judgements[index].rater: label for index, label in votes}
        if len(votes_by_rater) > 1:
            probabilities.append(compute_disagreement_rate(list(votes_by_rater.values())))
        elif has_soft_labels and len(first.texts) == 1:
            pass_rate = votes[0][1]
            probabilities.append(2 * pass_rate * (1 - pass_rate))
        else:
            continue
        representatives.append(first)
    if probabilities:
        estimate = estimate_mean(probabilities, representatives)
        examples = format_examples(
            representatives[index] for index in np.argsort(probabilities)[::-1]
        )
        description = "chance that two raters disagree"
        yield Check(
            "rater_disagreement", description, estimate, estimate.low > MAX_DISAGREEMENT, examples
        )
