"""`expost evaluate`: compare scorers on the same rows, with paired intervals."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from expost.data.reading import ColumnMap, Source, as_sources
from expost.errors import InputError
from expost.eval.comparison.data import EvaluationData, read_evaluation_data
from expost.eval.comparison.policies import PolicyEvaluation, PolicySpec, assign_policies
from expost.eval.comparison.result import Comparison
from expost.eval.comparison.scores import ScoreTable
from expost.scorer.manifest import Manifest, read_seen_prompts


def evaluate(
    scorers: str | Path | Sequence[str | Path],
    data: Source | Sequence[str | Path],
    criteria: Sequence[str] | None = None,
    columns: ColumnMap = None,
    *,
    policy: PolicySpec | Sequence[PolicySpec] = (),
    by: str | None = None,
    n: int = 4,
    tolerance: float = 0.0,
    include_seen: bool = False,
    dtype: str = "auto",
) -> Comparison:
    """Compare saved scorers with the first of them. One scorer is in memory at a time.

    Args:
        scorers: Scorer directories.
        data: Labelled rows, pairs or both.
        criteria: The label columns, as `--criteria` gives them. By default, the scorers' own.
        columns: The path of each field, as `--column` gives it.
        policy: A policy or its file, or one for each scorer, to measure the realised cost.
        by: A column, for each value of which the metrics are repeated.
        n: The number of candidates in best of n.
        tolerance: The largest loss in a metric that is not a regression.
        include_seen: Whether to keep the prompts that a scorer was trained or calibrated on.
        dtype: `auto`, `float32` or `bfloat16`.

    Raises:
        InputError: If an argument is invalid, or too little data can test the scorers.
    """
    directories = [scorers] if isinstance(scorers, str | Path) else list(scorers)
    if not directories or n < 1:
        raise InputError(f"evaluate needs a scorer and n >= 1, not scorers={scorers} and n={n}.")
    manifests = [Manifest.read(directory) for directory in directories]
    seen_prompts = {digest for directory in directories for digest in read_seen_prompts(directory)}
    evaluation_data = read_evaluation_data(
        as_sources(data),
        list(manifests[0].criteria),
        criteria or (),
        columns,
        by,
        () if include_seen else seen_prompts,
    )
    names, notes = _name_scorers(directories), evaluation_data.notes
    if include_seen:
        notes.append("Prompts that a scorer learned from are included, which flatters it.")
    own_names = _match_criteria(evaluation_data, names, manifests)
    policy_specs = [policy] if isinstance(policy, PolicySpec) else policy
    policies = assign_policies(policy_specs, manifests, notes) if policy_specs else []
    policy_evaluation = None
    if policies:
        in_use = policies[0].get_criteria_in_use(list(manifests[0].criteria))
        policy_evaluation = PolicyEvaluation(evaluation_data, in_use)

    from expost.scorer.scorer import Scorer

    table = ScoreTable(evaluation_data, list(own_names[0]))
    for index, (name, directory) in enumerate(zip(names, directories, strict=True)):
        with Scorer.load(directory, dtype) as scorer:
            result = table.add_scorer(scorer, own_names[index])
            if policy_evaluation:
                policy_evaluation.add_scorer(scorer, policies[index], result)
        for flags, cause in (
            (result.truncated, "truncated"),
            (result.out_of_distribution, "out of distribution"),
        ):
            if flags.any():
                notes.append(f"{name}: {flags.sum():,} of {len(flags):,} answers are {cause}.")
        if manifests[index].meaning != "acceptability" and evaluation_data.rows:
            notes.append(f"{name} is not calibrated for labels, so compare only its ranking.")

    n = min(n, max(table.max_pool_size, 1))
    comparison = Comparison(names, n, by, tolerance, [], notes, table.compute_curves(names))
    groups = sorted({*evaluation_data.row_groups, *evaluation_data.pair_groups}) if by else []
    for group in [None, *groups]:
        metrics = list(table.compare(group, n))
        if policy_evaluation:
            metrics += policy_evaluation.compare(group)
        comparison.metrics += [replace(metric, group=group) for metric in metrics]
    return comparison


def _name_scorers(directories: Sequence[str | Path]) -> list[str]:
    names: list[str] = []
    for number, directory in enumerate(map(str, directories), 1):
        names.append(f"{directory} ({number})" if directory in names else directory)
    return names


def _match_criteria(
    data: EvaluationData, scorer_names: list[str], manifests: list[Manifest]
) -> list[dict[str, str]]:
    """Return, for each scorer, its own name for each criterion that all have and `data` labels.

    A sole criterion of a scorer matches a sole criterion of the data, whatever their names.
    """
    own_names = []
    for scorer_name, manifest in zip(scorer_names, manifests, strict=True):
        matches = {name: name for name in data.criteria if name in manifest.criteria}
        if not matches and len(data.criteria) == len(manifest.criteria) == 1:
            matches = dict(zip(data.criteria, manifest.criteria, strict=True))
            data.notes.append(
                f"{scorer_name}: its criterion {next(iter(manifest.criteria))!r} is compared with "
                f"the labels of {data.criteria[0]!r}."
            )
        own_names.append(matches)
    shared = [name for name in data.criteria if all(name in matches for matches in own_names)]
    if data.rows and not any(name in row.labels for row in data.rows for name in shared):
        listing = "; ".join(
            f"{name} has {', '.join(manifest.criteria)}"
            for name, manifest in zip(scorer_names, manifests, strict=True)
        )
        raise InputError(
            f"no criterion is in the data and in every scorer. The data has "
            f"{', '.join(data.criteria)}; {listing}. Name a column with --criteria NAME:COLUMN."
        )
    for scorer_name, manifest, matches in zip(scorer_names, manifests, own_names, strict=True):
        unused = [name for name in manifest.criteria if name not in map(matches.get, shared)]
        if unused and data.rows:
            data.notes.append(
                f"{scorer_name}: {', '.join(unused)} is not compared, since the data or another "
                "scorer lacks it."
            )
    return [{name: matches[name] for name in shared} for matches in own_names]
