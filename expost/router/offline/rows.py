"""Choose the rows that a policy draws from, and put them in its order of drawing."""

import logging
import random
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from expost.data.messages import get_completion_text, get_turns
from expost.data.provenance import is_human_labelled
from expost.data.records import Row
from expost.data.splits import compute_prompt_digest
from expost.errors import InputError
from expost.generator.identity import remove_first_temperature
from expost.router.policy.config import Policy
from expost.stats.arrays import Floats

log = logging.getLogger(__name__)

Groups = Sequence[Sequence[Row]]


def flatten_groups(groups: Groups) -> list[Row]:
    """Return the rows of all groups, in order."""
    return [row for group in groups for row in group]


def order_greedy_first(policy: Policy, group: Sequence[Row]) -> list[Row]:
    """Return a prompt's greedy row, if `policy` draws one, and then its sampled rows in order."""
    sampled = [row for row in group if not row.greedy]
    if len(sampled) == len(group) or not sampled:
        return list(group)
    if policy.draws_greedy_first:
        return [next(row for row in group if row.greedy), *sampled]
    return [replace(row, generator=remove_first_temperature(row.generator)) for row in sampled]


def select_evaluation_rows(groups: Groups) -> list[list[Row]]:
    """Return the rows that can measure a policy, in an order that is independent of the file's.

    A policy draws a prompt's candidates in order, so the order must be random. It is seeded by the
    prompt and applied to the sorted rows, which makes it reproducible. Rows that a review or
    feedback selected are no random sample, and are left out. So are a judge's or a rule's labels,
    where people labelled other rows.

    Raises:
        InputError: No row is left.
    """
    groups, biased_count = _filter_rows(groups, lambda row: not row.is_selection_biased)
    if biased_count:
        cause = f"{biased_count:,} rows have a `selected_by` such as escalation or feedback"
        if not groups:
            raise InputError(f"all {cause}, and may only train. Label a random sample of prompts.")
        log.warning("%s, and are left out: they are no random sample.", cause)
    # A spot check is one shown answer, so it can't replace a pool of draws.
    if any(is_human_labelled(row) and not is_spot_check(row) for row in flatten_groups(groups)):
        groups, untrusted_count = _filter_rows(groups, is_human_labelled)
        if untrusted_count:
            log.warning(
                "%d rows with a judge's or a rule's labels are left out: people labelled the rest.",
                untrusted_count,
            )
    selected_groups = []
    for group in groups:
        rows = sorted(group, key=_get_sort_key)
        random.Random(compute_prompt_digest(rows[0].prompt)).shuffle(rows)
        selected_groups.append(rows)
    return sorted(selected_groups, key=lambda rows: get_turns(rows[0].prompt))


def is_spot_check(row: Row) -> bool:
    """Return whether `row` is a random one of the answers that a policy showed."""
    return row.selected_by == "spot_check"


def _filter_rows(groups: Groups, keep: Callable[[Row], bool]) -> tuple[Groups, int]:
    """Return the non-empty groups of the rows to `keep`, and the number of other rows."""
    kept = [rows for group in groups if (rows := list(filter(keep, group)))]
    return kept, sum(map(len, groups)) - sum(map(len, kept))


def _get_sort_key(row: Row) -> tuple[str, str]:
    details = sorted(row.labels.items()), row.tokens, row.finish_reason, row.generator, row.greedy
    return get_completion_text(row.completion), repr(details)


def build_gold_labels(policy: Policy, criteria: Sequence[str], rows: Sequence[Row]) -> Floats:
    """Return the labels as [row, criterion]. An unused criterion passes; a missing label fails."""
    in_use = policy.get_criteria_in_use(criteria)
    return np.array(
        [
            [row.labels.get(name, 0.0) if name in in_use else 1.0 for name in criteria]
            for row in rows
        ]
    )


def get_common_generator(rows: Sequence[Row]) -> str | None:
    """Return the generator identity of `rows`; several are joined with `and`."""
    return " and ".join(sorted({row.generator or "" for row in rows})) or None
