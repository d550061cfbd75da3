"""The results of an audit, and the estimators that its checks share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from expost.data.messages import get_turns
from expost.eval.audit.judgements import Judgement
from expost.reporting.page import Report, Section, Table, build_metrics_table
from expost.reporting.results import to_json
from expost.stats import intervals
from expost.stats.intervals import Estimate

FORMAT_VERSION = 1
MAX_EXAMPLES = 5
MAX_EXAMPLE_CHARS = 300
# A bias must exceed this many standard errors: about one false positive in 2,000 checks.
Z_THRESHOLD = 3.5
MIN_PROMPTS = 20
EXAMPLE_KEYS = ("where", "prompt", "completion", "labels", "chosen", "rejected")

ADVICE = {
    "length_bias": "Read the examples. If length isn't what you want, relabel with answers of "
    "like length, or give length a criterion or rule of its own; a scorer will learn it.",
    "position_bias": "Show answers in random order, as `expost pairs` does, and relabel.",
    "cycle": "Relabel these prompts, or split the judgement into criteria. No reward fits a cycle.",
    "conflict": "Settle these rows, or merge them into one whose label is the share who passed it.",
    "duplicate": "Keep one of each, unless they are separate votes: then add a `rater` column.",
    "split_leak": "Split by prompt. Results on these test rows flatter the scorer.",
    "rater_disagreement": "Train on shares of raters, not majorities, and expect scores near one "
    "half there. Separate criteria may remove the disagreement.",
    "coverage": "Label answers to prompts like these: `expost pairs TRAFFIC` samples them.",
    "mismatch": "Label the generator's own answers with `expost pairs`, or set `fine_tune_on` "
    "before RLHF.",
    "reward_scale": "Gaps this wide are beyond what votes can measure. Set `reward_clip` for "
    "RLHF, and check the calibration.",
}


@dataclass
class Check:
    """The result of one check.

    Attributes:
        kind: The name of the check, a key of `ADVICE`.
        measure: Describes `size`, as in "share of pairs that the longer answer wins".
        size: The measured effect, with its 95% confidence interval.
        is_fault: Whether the effect is large enough to report as a finding.
        examples: Records that illustrate the effect.
        details: Further metrics, specific to the check.
    """

    kind: str
    measure: str
    size: Estimate
    is_fault: bool
    examples: list[dict[str, Any]] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON record. Only a fault has `examples` and `advice`."""
        record = {
            "kind": self.kind,
            "measure": self.measure,
            "size": self.size.value,
            "interval": [self.size.low, self.size.high],
            "details": self.details,
        }
        if self.is_fault:
            record |= {"examples": self.examples, "advice": ADVICE[self.kind]}
        return record


@dataclass
class Audit:
    """The number of rows read, and the results of all checks."""

    rows: int
    checks: list[Check]

    @property
    def findings(self) -> list[Check]:
        """The checks that found a fault."""
        return [check for check in self.checks if check.is_fault]

    @property
    def verdict(self) -> str:
        """A one-line summary."""
        check_names = ", ".join(dict.fromkeys(check.kind for check in self.findings))
        return f"{self.rows:,} rows: " + (
            f"found {check_names}." if check_names else "no fault found."
        )

    def json(self) -> str:
        """Serialize the findings and the passed checks as JSON."""
        passed = [check.to_dict() for check in self.checks if not check.is_fault]
        findings = [check.to_dict() for check in self.findings]
        metadata = {"format_version": FORMAT_VERSION, "rows": self.rows}
        return to_json(metadata | {"findings": findings, "passed": passed})

    def to_table(self) -> Table:
        """Return a table with one row per check."""
        rows = []
        for check in self.checks:
            rows.append(vars(check) | {"result": "FAULT" if check.is_fault else "ok"})
        columns = {"kind": "check", "result": "result", "size": "size [95% interval]"}
        return build_metrics_table(rows, columns | {"measure": "of what"})

    def to_report(self) -> Report:
        """Return a report with the table of all checks, then one section per finding."""
        sections = [Section("All checks", tables=[self.to_table()])]
        for check in self.findings:
            detail_columns = {key: key.replace("_", " ") for key in check.details}
            details = build_metrics_table([check.details], detail_columns)
            examples = build_metrics_table(check.examples, {key: key for key in EXAMPLE_KEYS})
            examples.prose = True
            sections.append(Section(check.kind, [ADVICE[check.kind]], tables=[details, examples]))
        reasons = [f"{check.kind}: {check.size} ({check.measure})." for check in self.findings]
        return Report("Can this data be trusted?", self.verdict, reasons, sections)


def truncate_middle(text: str) -> str:
    """Replace the middle of a `text` longer than `MAX_EXAMPLE_CHARS` with an ellipsis."""
    half = MAX_EXAMPLE_CHARS // 2
    return text if len(text) <= MAX_EXAMPLE_CHARS else f"{text[:half]} … {text[-half:]}"


def format_examples(judgements: Iterable[Judgement]) -> list[dict[str, Any]]:
    """Convert the first `MAX_EXAMPLES` judgements to records for the report."""
    examples = []
    for judgement in islice(judgements, MAX_EXAMPLES):
        prompt = "\n".join(text for _, text in get_turns(judgement.item.prompt))
        text_keys = ["completion"] if len(judgement.texts) == 1 else ["chosen", "rejected"]
        example: dict[str, Any] = {
            "where": judgement.source_location,
            "prompt": truncate_middle(prompt),
        }
        example |= dict(zip(text_keys, map(truncate_middle, judgement.texts), strict=True))
        if labels := getattr(judgement.item, "labels", None):
            example["labels"] = labels
        examples.append(example)
    return examples


def estimate_mean(values: Any, judgements: Sequence[Judgement]) -> Estimate:
    """Estimate the mean of `values`, one per judgement, clustered by prompt."""
    clusters = np.array([judgement.cluster_id for judgement in judgements])
    return intervals.estimate_clustered_mean(np.asarray(values, dtype=float), clusters)


def estimate_proportion(flags: Any, judgements: Sequence[Judgement]) -> Estimate:
    """Estimate the proportion of true `flags`, one per judgement, clustered by prompt.

    The interval is never narrower than the Wilson interval for independent rows.
    """
    clustered, independent = (
        estimate_mean(flags, judgements),
        intervals.compute_wilson_interval(np.asarray(flags)),
    )
    low, high = np.fmin(clustered.low, independent.low), np.fmax(clustered.high, independent.high)
    return Estimate(independent.value, low, high).clip(0, 1)


def is_significantly_different(estimate: Estimate, null_value: float, min_effect: float) -> bool:
    """Test whether `estimate` differs from `null_value`.

    The difference must exceed both `min_effect` and `Z_THRESHOLD` standard errors.
    """
    margin = (
        estimate.value - estimate.low
        if estimate.value > null_value
        else estimate.high - estimate.value
    )
    return abs(estimate.value - null_value) > max(min_effect, Z_THRESHOLD * margin / intervals.Z_95)
