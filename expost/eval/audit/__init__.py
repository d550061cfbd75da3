"""`expost audit`: check preference data for biases, contradictions, leaks and coverage gaps."""

from collections.abc import Sequence
from pathlib import Path

from expost.data.reading import ColumnMap, Source, read_prompts
from expost.errors import InputError
from expost.eval.audit import biases, consistency
from expost.eval.audit.checks import Audit
from expost.eval.audit.judgements import read_judgements
from expost.generator import Sampling


def audit(
    data: Source | Sequence[str | Path],
    criteria: Sequence[str] | None = None,
    columns: ColumnMap = None,
    *,
    test: Source | None = None,
    traffic: Source | None = None,
    generator: str | None = None,
    model: str | None = None,
    source_model: str | None = None,
    sampling: Sampling | None = None,
    scorer: str | Path | None = None,
) -> Audit:
    """Run the bias and consistency checks on `data`, and the optional checks requested.

    Args:
        data: One or more sources of labelled rows or pairs.
        criteria: The label columns to read. By default, they are detected.
        columns: Maps field names to column names.
        test: A test split, which is checked for prompts that also occur in `data`.
        traffic: Production prompts. Enables the coverage check.
        generator: The deployed generator. Enables the distribution mismatch check.
        model: The model to request if `generator` is a server.
        source_model: The model that wrote the completions in `data`.
        sampling: The sampling settings of `generator`.
        scorer: A scorer directory. Enables the reward scale check.

    Raises:
        InputError: If the data is unreadable, or too small for a requested check.
    """
    if (source_model or model) and not generator:
        raise InputError("--source-model and --model need --generator.")
    judgements = read_judgements(data, test, criteria, columns)
    traffic_prompts = read_prompts(traffic) if traffic is not None else None
    checks = [*biases.check_biases(judgements), *consistency.check_consistency(judgements)]
    if traffic_prompts:
        from expost.eval.audit.coverage import check_coverage

        checks.append(check_coverage(judgements, traffic_prompts))
    if scorer:
        from expost.eval.audit.reward_scale import check_reward_scale

        checks += check_reward_scale(judgements, Path(scorer))
    if generator:
        from expost.eval.audit.mismatch import check_mismatch

        checks.append(
            check_mismatch(judgements, generator, model, source_model, sampling or Sampling())
        )
    row_count = len({judgement.source_location for judgement in judgements})
    return Audit(row_count, checks)
