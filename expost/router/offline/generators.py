"""Tell a pool's fallback generator from its primary one, by the `generator` column."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean

from expost.data.records import Row
from expost.errors import InputError
from expost.generator.identity import parse_identity, remove_first_temperature
from expost.router.offline.rows import (
    Groups,
    flatten_groups,
    get_common_generator,
    order_greedy_first,
)
from expost.router.policy.compiled import GeneratorIdentities
from expost.router.policy.config import Policy

log = logging.getLogger(__name__)


@lru_cache(maxsize=256)
def get_model_name(identity: str | None) -> str | None:
    """Return the model of a generator identity."""
    return identity and parse_identity(identity)["model"]


def get_tuned_fallback_model(policy: Policy) -> str | None:
    """Return the model that `policy` was tuned to fall back to, if it still falls back."""
    tuning = policy.tuning.fallback if policy.tuning and policy.has_fallback else None
    return get_model_name(tuning.generator) if tuning else None


def find_fallback_model(policy: Policy, groups: Groups, name: str | None = None) -> str | None:
    """Return the model whose rows are the fallback generator's, or None if there are none.

    It is `name`, the one that `policy` was tuned with, or of two models the one with better labels.

    Raises:
        InputError: `name` is in no row or has no price, or the model is ambiguous.
    """
    if name is None and not policy.has_fallback:
        return None
    policy.check_fallback_price()
    labels: dict[str, list[float]] = defaultdict(list)
    for row in flatten_groups(groups):
        if row_model := get_model_name(row.generator):
            labels[row_model] += row.labels.values()
    model = get_model_name(name) or get_tuned_fallback_model(policy)
    if model and model in labels:
        return model
    if name is None and len(labels) < 2:
        log.warning("costs.fallback is unused: the rows' `generator` column has no second model.")
        return None
    if name is None and len(labels) == 2 and all(labels.values()):
        model = max(sorted(labels), key=lambda model: fmean(labels[model]))
        log.info("The fallback generator is %s, whose rows pass more often.", model)
        return model
    raise InputError(
        "for given rows, --fallback-generator must name the stronger model in their `generator` "
        f"column, which has: {', '.join(sorted(labels)[:10]) or 'no values'}."
    )


def is_fallback_row(row: Row, fallback_model: str | None) -> bool:
    """Return whether `row` comes from `fallback_model`."""
    return fallback_model is not None and get_model_name(row.generator) == fallback_model


def arrange_rows(
    policy: Policy, group: Sequence[Row], fallback_model: str | None, limit: int | None = None
) -> list[Row]:
    """Return up to `limit` of a prompt's primary rows in order of drawing, then one fallback row.

    That is the fallback generator's greedy row, or else its first.
    """
    primary = [row for row in group if not is_fallback_row(row, fallback_model)]
    fallback = [row for row in group if is_fallback_row(row, fallback_model)]
    fallback.sort(key=lambda row: not row.greedy)
    return order_greedy_first(policy, primary)[:limit] + fallback[: policy.has_fallback]


def select_paired_groups(groups: Groups, fallback_model: str | None) -> Groups:
    """Return the prompts that have rows of both generators.

    Raises:
        InputError: No prompt has.
    """
    if fallback_model is None:
        return groups
    paired = [
        group for group in groups if len({is_fallback_row(r, fallback_model) for r in group}) == 2
    ]
    if not paired:
        raise InputError(f"no prompt has rows of both {fallback_model} and another generator.")
    if unpaired_count := len(groups) - len(paired):
        log.warning("%d prompts are left out: they have one generator's rows.", unpaired_count)
    return paired


def get_identities(rows: Sequence[Row], fallback_model: str | None) -> GeneratorIdentities:
    """Return the generator identities of arranged `rows`."""
    primary, fallback = [], set()
    for row in rows:
        if not is_fallback_row(row, fallback_model):
            primary.append(row)
        elif row.greedy:
            identity = str(remove_first_temperature(row.generator))
            fallback.add(re.sub(r" temperature=[\d.]+", " temperature=0.0", identity))
        else:
            fallback.add(str(row.generator))
    return GeneratorIdentities(
        get_common_generator(primary), " and ".join(sorted(fallback)) or None
    )
