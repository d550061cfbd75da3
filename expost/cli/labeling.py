"""The `label` command."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from expost.cli import options
from expost.cli.output import print_rows
from expost.errors import InputError
from expost.utils.files import open_atomic

RUBRIC_SUFFIXES = (".md", ".txt")


def label(
    pool: Annotated[str, Argument(help="Prompts with completions: " + options.DATA_HELP)],
    judge: Annotated[str, Option(help=options.GENERATOR_HELP)],
    criterion: Annotated[
        list[str],
        Option(metavar="NAME=QUESTION", help="A question to which yes is a pass. Repeat it."),
    ],
    rubric: Annotated[str, Option(help="Guidance for the judge: a file, or the text.")] = "",
    reference: Annotated[
        str | None, Option(metavar="COLUMN", help="A reference answer, which the judge sees.")
    ] = None,
    reference_data: Annotated[
        str | None, Option(help="Prompts with the reference column, if the pool lacks it.")
    ] = None,
    out: Annotated[Path | None, Option(help="A .jsonl file.  [default: stdout]")] = None,
    model: options.Model = None,
    concurrency: Annotated[int | None, Option(help="Requests in flight.  [default: 16]")] = None,
    max_tokens: Annotated[
        int | None, Option(help="The most tokens in a reply, with reasoning.  [default: 4096]")
    ] = None,
    cache: Annotated[
        Path | None, Option(help="Where verdicts are kept.  [default: ~/.cache/expost/verdicts]")
    ] = None,
    no_cache: Annotated[
        bool, Option("--no-cache", help="Neither reuse nor keep verdicts.")
    ] = False,
    column: options.Column = None,
) -> None:
    """Print each row again with a judge's labels. Run it again to resume after a kill."""
    from expost.labeling.pool import LabelJob, LabelOptions

    if out and out.suffix.lower() != ".jsonl":
        raise InputError(f"--out {out}: the name must end in .jsonl.")
    if out and out.exists():
        _check_replaceable(out)
    values = options.drop_unset(
        model=model,
        rubric=_read_rubric(rubric),
        reference=reference,
        columns=options.parse_column_map(column),
        concurrency=concurrency,
        max_tokens=max_tokens,
        cache=False if no_cache else cache,
    )
    job = LabelJob(
        pool, _parse_questions(criterion), LabelOptions.parse(values, "the options"), reference_data
    )
    with open_atomic(out) if out else nullcontext() as file:
        for record in job.run(judge):
            print_rows([record], file)


def _check_replaceable(path: Path) -> None:
    from expost.data.reading import read_entries

    if path.stat().st_size and any(
        entry.record.get("label_source") != "judge" or entry.record.get("label_sources")
        for entry in read_entries(path, report=False)
    ):
        raise InputError(
            f"--out {path} exists, and holds more than a judge's labels. Choose a new name."
        )


def _parse_questions(specs: list[str]) -> dict[str, str]:
    questions: dict[str, str] = {}
    for spec in specs:
        name, _, question = (part.strip() for part in spec.partition("="))
        if name in questions:
            raise InputError(f"--criterion: two criteria have the name {name!r}.")
        questions[name] = question
    return questions


def _read_rubric(rubric: str) -> str:
    from expost.data.text_files import read_lines

    is_file_name = rubric.lower().endswith(RUBRIC_SUFFIXES) and len(rubric.split()) == 1
    if is_file_name or os.path.isfile(rubric):
        return "\n".join(line.rstrip() for line in read_lines(Path(rubric))).strip()
    return rubric.strip()
