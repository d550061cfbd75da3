"""`expost label`: label a pool with a judge, and report on the labels."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import Field

from expost.data import names
from expost.data.columns import normalize_name
from expost.data.messages import get_turns
from expost.data.provenance import combine_label_sources
from expost.data.reading import Source
from expost.errors import InputError
from expost.generator import Generator
from expost.generator.factory import GeneratorSpec, generator_context, is_function_spec, is_url
from expost.labeling.cache import VerdictCache, get_default_cache_directory
from expost.labeling.judge import DEFAULT_CONCURRENCY, DEFAULT_MAX_TOKENS, Judge, JudgeUsage
from expost.labeling.prompts import build_judge_prompt
from expost.labeling.rows import Record, declare_criteria, read_pool_rows, read_references
from expost.reporting.results import get_model_stamp
from expost.stats.agreement import Agreement, compute_agreement
from expost.utils.settings import StrictModel

log = logging.getLogger(__name__)

KEY_VARIABLE = "EXPOST_JUDGE_KEY"


class LabelOptions(StrictModel):
    """The options of `expost label`.

    Attributes:
        model: Selects one of the server's models.
        rubric: Guidance for the judge, for every criterion.
        reference: The column of a reference answer, which the judge sees.
        columns: The path of each field, as `--column` gives it.
        concurrency: The maximum number of requests in flight.
        max_tokens: The limit on a reply, with its reasoning.
        cache: The directory of paid verdicts, True for the default one, or False for none.
    """

    model: str | None = None
    rubric: str = ""
    reference: str | None = None
    columns: dict[str, str] | None = None
    concurrency: int = Field(default=DEFAULT_CONCURRENCY, ge=1, le=1024)
    max_tokens: int = Field(default=DEFAULT_MAX_TOKENS, ge=1)
    cache: bool | Path = True


@dataclass
class CriterionSummary:
    """What the judge said on one criterion.

    Attributes:
        labels: The judge's label of each row, also where the row keeps its own.
        kept_count: The rows that keep a label by people or a rule.
        agreement: The comparison with existing labels, if there are any.
    """

    labels: list[float | None]
    kept_count: int
    agreement: Agreement | None

    def __str__(self) -> str:
        readable = [label for label in self.labels if label is not None]
        text = f"{len(readable):,} verdicts, {len(self.labels) - len(readable):,} unreadable (null)"
        if readable:
            soft_count = sum(0 < label < 1 for label in readable)
            text += f", {soft_count:,} soft, pass rate {np.mean(readable):.3f}"
        if self.kept_count:
            text += (
                f". {self.kept_count:,} rows keep their own label, and have the verdict in "
                "judge_labels"
            )
        return f"{text}."


@dataclass
class LabelResult:
    """The labelled records, which `train` accepts, and the report on them."""

    rows: list[Record] = field(default_factory=list)
    criteria: dict[str, CriterionSummary] = field(default_factory=dict)
    usage: JudgeUsage = field(default_factory=JudgeUsage)


def label(
    pool: Source,
    judge: GeneratorSpec,
    criteria: Mapping[str, str],
    *,
    reference_data: Source | None = None,
    **options: object,
) -> LabelResult:
    """Label each row of `pool` with the probability that `judge` answers yes.

    Args:
        pool: Rows with a prompt and a completion. Their labels by people or a rule are kept.
        judge: Anything that `open_generator` accepts.
        criteria: A yes-or-no question for each criterion's name.
        reference_data: Prompts with the column `reference`, if the pool lacks it.
        **options: The fields of `LabelOptions`.

    Raises:
        InputError: If the pool or an option is invalid. The judge has not been asked then.
        GeneratorError: If the judge keeps failing. The verdicts so far are cached.
    """
    job = LabelJob(pool, criteria, LabelOptions.parse(options, "the options"), reference_data)
    job.result.rows = list(job.run(judge))
    return job.result


class LabelJob:
    """Validates the input of `label`, and streams its output. See `label` for the arguments."""

    def __init__(
        self,
        pool: Source,
        criteria: Mapping[str, str],
        options: LabelOptions,
        reference_data: Source | None = None,
    ):
        self.result = LabelResult()
        self._questions = criteria
        self._options = options
        self._names = _normalize_criterion_names(criteria, options.reference)
        self._rows = read_pool_rows(pool, self._names, options.columns, options.reference)
        self._references = [""] * len(self._rows)
        if options.reference:
            self._references = read_references(
                self._rows, options.reference, reference_data, options.columns
            )
            if missing_count := self._references.count(""):
                log.warning("%d rows have no reference, and are judged without.", missing_count)
        elif reference_data is not None:
            raise InputError("--reference-data needs --reference COLUMN.")

    def run(self, judge_spec: GeneratorSpec) -> Iterator[Record]:
        """Yield each labelled record in order. Then complete `result` and log the report."""
        options = self._options
        declaration = declare_criteria(self._rows, self._names)
        labels_by_row = []
        with generator_context(judge_spec, options.model, key_variable=KEY_VARIABLE) as generator:
            cache = self._open_cache(judge_spec, generator)
            judge = Judge(generator, cache, options.concurrency, options.max_tokens)
            labels = judge.label_prompts(self._build_prompts(), len(self._rows) * len(self._names))
            batches = itertools.batched(labels, len(self._names), strict=True)
            for row, row_labels in zip(self._rows, batches, strict=True):
                labels_by_row.append(row_labels)
                judge_labels = dict(zip(self._questions, row_labels, strict=True))
                yield row.build_record(judge_labels) | declaration
        self.result.usage = judge.usage
        for name, column in zip(self._names, zip(*labels_by_row, strict=True), strict=True):
            kept_count = sum(name in row.kept_labels for row in self._rows)
            agreement = self._compare_with_kept_labels(name, column)
            self.result.criteria[name] = CriterionSummary(list(column), kept_count, agreement)
        _log_report(self.result)

    def _build_prompts(self) -> Iterator[str]:
        for row, reference in zip(self._rows, self._references, strict=True):
            for question in self._questions.values():
                yield build_judge_prompt(row.row, question, self._options.rubric, reference)

    def _open_cache(self, spec: GeneratorSpec, generator: Generator) -> VerdictCache | None:
        """A function or an instance has no lasting identity, so it is cached only on request."""
        directory = self._options.cache
        is_named = isinstance(spec, str | Path) and not is_function_spec(str(spec))
        if directory is False or (directory is True and not is_named):
            return None
        if directory is True:
            directory = get_default_cache_directory()
        identity = [generator.model]
        if is_named:
            identity.append(
                str(spec).rstrip("/") if is_url(str(spec)) else get_model_stamp(str(spec))
            )
        return VerdictCache(directory, identity, self._options.max_tokens)

    def _compare_with_kept_labels(
        self, name: str, labels: Sequence[float | None]
    ) -> Agreement | None:
        """Compare with the column `name`. A sole criterion may use the column `label` instead."""
        for column in (name, "label") if len(self._names) == 1 else (name,):
            compared = [
                (row, label)
                for row, label in zip(self._rows, labels, strict=True)
                if column in row.kept_labels and label is not None
            ]
            compared = [pair for pair in compared if pair[0].sources[column] == "human"] or compared
            if not compared:
                continue
            rows, judge_labels = zip(*compared, strict=True)
            return compute_agreement(
                column,
                str(combine_label_sources(row.sources[column] for row in rows)),
                np.array([row.kept_labels[column] for row in rows]),
                np.array(judge_labels),
                np.array([hash(get_turns(row.row.prompt)) for row in rows]),
            )
        return None


def _normalize_criterion_names(criteria: Mapping[str, str], reference: str | None) -> list[str]:
    normalized_names = [normalize_name(name) for name in criteria]
    reserved_names = {*names.FIELD_BY_NAME, *names.OUTPUT_NAMES, normalize_name(reference or "")}
    for name, (key, question) in zip(normalized_names, criteria.items(), strict=True):
        if not name or not question.strip():
            raise InputError(
                f"--criterion {key}={question}: write NAME=QUESTION, as in 'correct=Is it correct?'"
            )
        if name in reserved_names or names.SIDE_NAME.fullmatch(name):
            raise InputError(f"--criterion: {key!r} names another column. Try good_{name}.")
        if normalized_names.count(name) > 1:
            raise InputError(f"--criterion: two criteria have the name {name!r}.")
        if names.has_negative_polarity(name):
            log.warning(
                "A label of 1 means yes. If that is a fault, train with --criteria %s=no.", name
            )
    if not normalized_names:
        raise InputError("give at least one criterion, as in --criterion 'correct=Is it correct?'")
    return normalized_names


def _log_report(result: LabelResult) -> None:
    for name, summary in result.criteria.items():
        log.log(
            logging.WARNING if None in summary.labels else logging.INFO, "%s: %s", name, summary
        )
        if summary.agreement:
            log.info("%s: %s", name, summary.agreement)
    usage = result.usage
    if usage.unreadable_reply is not None:
        log.warning("The first unreadable reply: %.200r", usage.unreadable_reply)
    if usage.rejection:
        log.warning(
            "%d requests were refused. The first: %s", usage.rejected_count, usage.rejection
        )
    log.info(
        "The judge sent %d replies, for %d prompt tokens and %d completion tokens. "
        "%d verdicts were reused from the cache or from equal rows.",
        usage.reply_count,
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.reused_count,
    )
