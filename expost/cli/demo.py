"""The demo."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from expost.cli import options
from expost.cli.output import print_table
from expost.cli.scoring import print_summary
from expost.utils.files import check_replaceable, write_text

if TYPE_CHECKING:
    from expost.eval.demo import DemoResults

EXAMPLE_COUNT = 3
MARKER = ".expost-demo"


def demo(
    out: Annotated[Path, Option(help="Where the scorer, pool and policies go.")] = Path(
        "expost-demo"
    ),
    prompts: Annotated[int, Option(min=2, help="How many new prompts to answer.")] = 64,
    generator: Annotated[str | None, Option(help=options.GENERATOR_HELP)] = None,
) -> None:
    """Train a scorer on the built-in task, and route a small LLM's answers with it."""
    check_replaceable(out, MARKER)
    write_text(out / MARKER, "")
    print(
        "1. Training a scorer on answers that SmolLM2-135M gave and that rules labelled.",
        flush=True,
    )
    from expost.eval import demo as steps
    from expost.generator import generator_context
    from expost.scorer.scorer import Scorer

    with generator_context(generator or steps.MODEL, None) as opened:
        print_summary(steps.train_scorer(out / "scorer"), out / "scorer")
        print(f"\n2. Answering {prompts} new prompts. The LLM itself is never trained.", flush=True)
        results = steps.compare_methods(Scorer.load(out / "scorer"), opened, prompts, out)
    _print_results(results)
    print(f"\nThe scorer, the labelled pool, the policies and {steps.PLOT_NAME} are in {out}.")


def _print_results(results: DemoResults) -> None:
    from expost.eval.demo import REWEIGHTED, get_gold_values
    from expost.stats.intervals import estimate_bounded_mean

    table = [
        [name, f"{estimate_bounded_mean(gold):.2f}", f"{tokens.mean():.0f}"]
        for name, (gold, tokens) in results.measurements.items()
    ]
    print_table(["", "correct [95% interval]", "tokens per prompt"], table)

    print("\n3. Changing only the policy's weights, with the same scorer and candidates.")
    criteria, table = ["correct", *REWEIGHTED], []
    for name, decisions in results.reweighted.items():
        estimates = (estimate_bounded_mean(get_gold_values(decisions, c)) for c in criteria)
        table.append([str(REWEIGHTED[name].weights), *(f"{value:.2f}" for value in estimates)])
    print_table(["weights", *criteria], table)
    changed = results.find_changed_answers()
    print(f"Prompts with two different answers that the scorer rates as correct: {len(changed)}")
    for pair in changed[:EXAMPLE_COUNT]:
        print()
        for line in filter(None, str(pair[0].prompt).splitlines()[1:]):
            print(f"  {line}")
        for name, decision in zip(REWEIGHTED, pair, strict=True):
            print(f"    {name + ':':<10}{decision.completion!r}")
