"""The `evaluate` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from expost.cli import options
from expost.cli.output import print_table
from expost.errors import InputError

OUTPUT_SUFFIXES = (".html", ".png", ".svg")
# Distinct from the codes of errors, which are 1 and 2.
REGRESSION_EXIT_CODE = 3


def evaluate(
    scorers: Annotated[
        list[Path], Argument(metavar="SCORER...", help="The first is the baseline.")
    ],
    data: Annotated[list[str], Option(help="Labelled rows or pairs: " + options.DATA_HELP)],
    policy: Annotated[
        list[Path] | None, Option(help="Adds realised costs. Give one, or one for each scorer.")
    ] = None,
    by: Annotated[
        str | None, Option(metavar="COLUMN", help="Repeat the metrics for each of its values.")
    ] = None,
    n: Annotated[int, Option("-n", min=1, help="The candidates in best of n.")] = 4,
    fail_on_regression: Annotated[
        bool,
        Option(
            "--fail-on-regression",
            help="Exit with 3 if a scorer is significantly worse than the first.",
        ),
    ] = False,
    tolerance: Annotated[float, Option(min=0, help="The largest loss that is no regression.")] = 0,
    out: Annotated[
        Path | None, Option("--out", "--plot", help="A plot (.png, .svg) or a report (.html).")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not tables.")] = False,
    include_seen: Annotated[
        bool, Option("--include-seen", help="Keep prompts that a scorer learned from.")
    ] = False,
    criteria: options.Criteria = None,
    column: options.Column = None,
    dtype: options.Dtype = "auto",
) -> None:
    """Compare scorers on the same rows, with paired intervals."""
    from expost.eval import comparison

    if out and out.suffix.lower() not in OUTPUT_SUFFIXES:
        raise InputError(f"--out {out}: the name must end in {', '.join(OUTPUT_SUFFIXES)}.")
    if fail_on_regression and len(scorers) < 2:
        raise InputError("--fail-on-regression needs a baseline and at least one other scorer.")
    result = comparison.evaluate(
        scorers,
        data,
        options.parse_criteria(criteria),
        options.parse_column_map(column),
        policy=policy or (),
        by=by,
        n=n,
        tolerance=tolerance,
        include_seen=include_seen,
        dtype=dtype,
    )
    if as_json:
        print(result.json())
    else:
        for heading, table in result.to_tables().items():
            print(f"{heading}, with 95% intervals clustered by prompt:")
            print_table(table.header, table.rows)
            print()
        print(*result.notes, result.verdict, *result.regressions, sep="\n")
    if out:
        result.save(out)
    if fail_on_regression and result.regressions:
        raise Exit(REGRESSION_EXIT_CODE)
