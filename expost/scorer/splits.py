"""Check training data and split it, before any model loads."""

import logging
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace

from expost.data.provenance import is_human_labelled
from expost.data.reading import LabelledData
from expost.data.records import Pair, Row, get_rows
from expost.data.splits import assign_splits, compute_prompt_digest, get_prompt_key
from expost.errors import InputError
from expost.scorer.manifest import Meaning
from expost.scorer.provenance import measure_judge_agreement, select_trusted_labels
from expost.stats.agreement import Agreement

log = logging.getLogger(__name__)

MIN_PROMPTS = 10
# With pairs to train on, the calibration share is raised to reach this many labelled rows.
TARGET_CALIBRATION_LABELS = 200
MAX_CALIBRATION_SHARE = 0.4
# Where some prompts may only train, the others are held out more often, up to this share.
MAX_HELD_OUT_SHARE = 0.5
# The same, where a judge's or a rule's labels train beside people's.
MAX_HUMAN_HELD_OUT_SHARE = 0.7

Items = list[Row | Pair]


@dataclass
class Splits:
    """The training, calibration and test parts of a data set, which share no prompt."""

    train: Items
    calibration: Items
    test: Items
    criteria: list[str]
    meaning: Meaning
    # Digests of the prompts that the starting scorer has seen.
    inherited_prompts: Set[str] = field(default=frozenset(), repr=False)
    has_distribution_check: bool = field(default=True, repr=False)
    # What the check is fitted on, if not the training and calibration parts.
    reference_items: Sequence[Row | Pair] = field(default=(), repr=False)
    judge_agreements: dict[str, Agreement] | None = field(default=None, repr=False)

    def seen_prompts(self) -> set[str]:
        """Return the digests of all prompts that trained or calibrated the resulting scorer."""
        digests = {compute_prompt_digest(item.prompt) for item in self.train + self.calibration}
        return digests.union(self.inherited_prompts)


def is_labelled(item: Row | Pair) -> bool:
    """Return whether `item` is a row with at least one label."""
    return isinstance(item, Row) and bool(item.labels)


def select_random_items(items: Sequence[Row | Pair]) -> Items:
    """Return the pairs and labelled rows of `items` that are a random sample of traffic."""
    usable = [item for item in items if isinstance(item, Pair) or item.labels]
    return [item for item in usable if not item.is_selection_biased]


def find_training_only_prompts(items: Items, inherited_prompts: Set[str]) -> set[str]:
    """Return `inherited_prompts` and the digest of each prompt with a selection-biased label."""
    digests = set(inherited_prompts)
    for item in items:
        if item.is_selection_biased and (isinstance(item, Pair) or item.labels):
            digests.add(compute_prompt_digest(item.prompt))
    return digests


def select_held_out_items(items: Items, excluded_prompts: Set[str], outcome: str) -> Items:
    """Return the items that may calibrate or test, and log the number of the others.

    Args:
        items: Rows and pairs.
        excluded_prompts: Digests of the prompts that may not be held out.
        outcome: What happens to the other items, as the end of the logged sentence.
    """
    random_items = [item for item in items if not item.is_selection_biased]
    unseen = [
        item for item in random_items if compute_prompt_digest(item.prompt) not in excluded_prompts
    ]
    if biased_count := len(items) - len(random_items):
        log.warning(
            "%d rows have selected_by other than random or spot_check, and %s.",
            biased_count,
            outcome,
        )
    if excluded_count := len(random_items) - len(unseen):
        log.warning(
            "%d rows or pairs have a prompt that the starting scorer has seen or that a "
            "selected_by row trains on, and %s.",
            excluded_count,
            outcome,
        )
    selected = select_trusted_labels(unseen)
    if untrusted_count := len(unseen) - len(selected):
        log.info(
            "%d rows or pairs have a judge's or a rule's labels beside people's, and %s.",
            untrusted_count,
            outcome,
        )
    return selected


def check_held_out_items(items: Items, data: LabelledData, source: str) -> None:
    """Check that `items`, the part of `data` that may be held out, can calibrate each criterion.

    Raises:
        InputError: If a criterion has too few prompts or only one class among `items`.
    """
    rows = [item for item in items if isinstance(item, Row)]
    description = (
        f"{source} (counting only rows that may calibrate: selected_by is empty, random or "
        "spot_check, the starting scorer has not seen the prompt, and label_source is human if any "
        "such row's is)"
    )
    if data.rows:
        check_labels(rows, data.criteria, description)
    else:
        _check_prompt_count(
            {get_prompt_key(item.prompt) for item in items}, "the pairs", description
        )


def check_labels(rows: Sequence[Row], criteria: Sequence[str], source: str) -> None:
    """Raise `InputError` if a criterion has one class or too few labelled prompts in `rows`."""
    for criterion in criteria:
        labelled = [row for row in rows if criterion in row.labels]
        values = {row.labels[criterion] for row in labelled}
        if len(values) == 1:
            raise InputError(
                f"{source}: the criterion {criterion!r} has one class: every label is "
                f"{values.pop():g}. Add rows of the other kind, or leave it out of --criteria."
            )
        _check_prompt_count(
            {get_prompt_key(row.prompt) for row in labelled}, repr(criterion), source
        )


def _check_prompt_count(prompts: set[str], subject: str, source: str) -> None:
    if len(prompts) < MIN_PROMPTS:
        raise InputError(
            f"{source}: too few rows for {subject}: {len(prompts)} labelled prompts, where "
            f"at least {MIN_PROMPTS} are needed. A few hundred make a usable scorer."
        )


def split_data(
    data: LabelledData,
    calibration_share: float,
    test_share: float,
    seed: int,
    source: str,
    inherited_prompts: Set[str] = frozenset(),
) -> Splits:
    """Split `data` by prompt into training, calibration and test parts.

    Only what `select_held_out_items` returns is held out. The other items of a held-out prompt are
    left out, since training on them would leak it.

    Raises:
        InputError: If there are too few usable prompts, or a criterion has one class.
    """
    items = [item for item in data.items if isinstance(item, Pair) or item.labels]
    keys = [get_prompt_key(item.prompt) for item in items]
    labelled = [key for key, item in zip(keys, items, strict=True) if is_labelled(item)]
    if data.rows:
        check_labels(data.rows, data.criteria, source)
        if len(labelled) < len(items):
            target_share = min(MAX_CALIBRATION_SHARE, TARGET_CALIBRATION_LABELS / len(labelled))
            calibration_share = max(calibration_share, target_share)
    else:
        _check_prompt_count(set(keys), "the pairs", source)
        if all(isinstance(item, Pair) and item.tie for item in items):
            raise InputError(f"{source}: every pair is a tie, so there is nothing to learn.")
    held_out_keys, shares = set(labelled or keys), [calibration_share, test_share]
    eligible = select_held_out_items(
        items, _find_excluded_prompts(items, inherited_prompts), "only train"
    )
    if len(eligible) < len(items):
        check_held_out_items(eligible, data, source)
        prompt_count = len(held_out_keys)
        held_out_keys = {
            get_prompt_key(item.prompt) for item in eligible if is_labelled(item) or not labelled
        }
        is_mixed = len(set(map(is_human_labelled, items))) > 1
        max_share = MAX_HUMAN_HELD_OUT_SHARE if is_mixed else MAX_HELD_OUT_SHARE
        scale = min(prompt_count / len(held_out_keys), max(1, max_share / sum(shares)))
        shares = [share * scale for share in shares]
    part_indices = assign_splits(list(held_out_keys), shares, seed)
    train = [item for key, item in zip(keys, items, strict=True) if not part_indices.get(key)]
    eligible_parts = [(part_indices.get(get_prompt_key(item.prompt)), item) for item in eligible]
    calibration = [item for part_index, item in eligible_parts if part_index == 1]
    test = [item for part_index, item in eligible_parts if part_index == 2]
    if left_out_count := len(items) - len(train + calibration + test):
        log.info("%d of those share a held-out prompt, and so are left out.", left_out_count)
    return Splits(
        train,
        calibration,
        test,
        data.criteria,
        "acceptability" if labelled else "win_rate",
        inherited_prompts,
        judge_agreements=measure_judge_agreement(data.rows) or None,
    )


def _find_excluded_prompts(items: Items, inherited_prompts: Set[str]) -> set[str]:
    """Return the digests of the prompts that may not be held out.

    A spot check stays eligible even if its prompt has a selection-biased item. Only a rejected one
    gets a correction, so excluding those would raise the held-out pass rate.
    """
    spot_checks = [item for item in items if item.selected_by == "spot_check"]
    spot_check_prompts = {compute_prompt_digest(item.prompt) for item in spot_checks}
    return (find_training_only_prompts(items, set()) - spot_check_prompts).union(inherited_prompts)


def get_labelled_rows(items: Items, criteria: Sequence[str], meaning: Meaning) -> list[Row]:
    """Return the rows whose labels a scorer with this `meaning` predicts."""
    if meaning == "acceptability":
        return [item for item in items if isinstance(item, Row) and item.labels]
    return [
        row for item in items if isinstance(item, Pair) for row in get_pair_outcomes(item, criteria)
    ]


def get_pair_outcomes(pair: Pair, criteria: Sequence[str]) -> list[Row]:
    """Return both candidates of `pair`, labelled 1 for a win, 0 for a loss and 0.5 for a tie."""
    names = [pair.criterion] if pair.criterion else criteria
    outcome = 0.5 if pair.tie else 1.0
    chosen, rejected = get_rows(pair)
    return [
        replace(chosen, labels=dict.fromkeys(names, outcome)),
        replace(rejected, labels=dict.fromkeys(names, 1 - outcome)),
    ]
