"""The `audit` and `pairs` commands."""

import json
import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from expost.cli import options
from expost.cli.output import print_rows, print_table
from expost.errors import InputError
from expost.utils.files import open_atomic, write_text

log = logging.getLogger(__name__)


def audit(
    data: Annotated[list[str], Argument(help="Labelled rows or pairs: " + options.DATA_HELP)],
    as_json: Annotated[bool, Option("--json", help="Print JSON, not a table.")] = False,
    html: Annotated[Path | None, Option("--html", "--out", help="Also write a report.")] = None,
    test: Annotated[str | None, Option(help="A test split, to check for leaks.")] = None,
    traffic: Annotated[str | None, Option(help="Real prompts, to check coverage.")] = None,
    scorer: Annotated[Path | None, Option(help="A scorer, to check its scale.")] = None,
    generator: Annotated[str | None, Option(help="The deployed one, to check mismatch.")] = None,
    source_model: Annotated[str | None, Option(help="The model that wrote the answers.")] = None,
    model: options.Model = None,
    temperature: options.Temperature = None,
    max_tokens: options.MaxTokens = None,
    criteria: options.Criteria = None,
    column: options.Column = None,
) -> None:
    """Check preference data for biases, contradictions, leaks and gaps."""
    from expost.eval import audit as auditing
    from expost.eval.audit.checks import ADVICE

    if html and html.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{html}: the report's name must end in .html.")
    result = auditing.audit(
        data,
        options.parse_criteria(criteria),
        options.parse_column_map(column),
        test=test,
        traffic=traffic,
        generator=generator,
        model=model,
        source_model=source_model,
        sampling=options.build_sampling(temperature=temperature, max_tokens=max_tokens, seed=0),
        scorer=scorer,
    )
    if html:
        write_text(html, result.to_report().html())
    if as_json:
        print(result.json())
        return
    print(result.verdict)
    table = result.to_table()
    print_table(table.header, table.rows)
    findings_by_name = {check.kind: check for check in result.findings}
    for check_name, check in findings_by_name.items():
        print(f"\n{check_name}: {ADVICE[check_name]}")
        for example in check.examples[:3]:
            print(f"  {example['where']}")


def pairs(
    prompts: options.Data,
    generator: options.GeneratorSpec,
    n: Annotated[int, Option("-n", min=2, max=64, help="Answers to rank for each prompt.")] = 2,
    labelled: Annotated[list[str] | None, Option(help="Pairs judged so far. Repeat it.")] = None,
    out: Annotated[Path | None, Option(help="A new .csv or .jsonl.  [default: stdout]")] = None,
    model: options.Model = None,
    temperature: options.Temperature = None,
    top_p: options.TopP = None,
    top_k: options.TopK = None,
    max_tokens: options.MaxTokens = None,
    seed: options.Seed = None,
    column: options.Column = None,
) -> None:
    """Sample pairs to label: fill in winner (a, b or tie), and whether each is acceptable."""
    from expost.data.reading import read_labelled, read_prompts
    from expost.data.records import Pair
    from expost.data.spreadsheet import write_sheet
    from expost.generator import generator_context
    from expost.labeling.pairs import generate_pairs_to_label

    if out and out.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"{out}: the name must end in .csv or .jsonl.")
    if out and out.exists():
        raise InputError(f"{out} exists, and may hold labels. Choose a new name.")
    sampling = options.build_sampling(
        temperature=temperature, top_p=top_p, top_k=top_k, max_tokens=max_tokens, seed=seed
    )
    prompt_texts = read_prompts(prompts, options.parse_column_map(column))
    labelled_pairs = [
        item for item in read_labelled(labelled or []).items if isinstance(item, Pair)
    ]
    with generator_context(generator, model) as generator_backend:
        records = list(
            generate_pairs_to_label(generator_backend, prompt_texts, n, sampling, labelled_pairs)
        )
    if not out or not records:
        print_rows(records)
    else:
        with open_atomic(out) as file:
            if out.suffix.lower() == ".csv":
                write_sheet(records, file)
            else:
                file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    log.info("%d pairs to label.", len(records))
