"""train, calibrate and score."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from expost.cli import options
from expost.cli.output import print_metrics, print_rows

if TYPE_CHECKING:
    from expost.scorer.calibration.report import Summary

log = logging.getLogger(__name__)

OutputDirectory = Annotated[Path, Option(help="The scorer directory to write.")]
DistributionCheck = Annotated[
    bool, Option(help="Flag input that is unlike DATA, and cap its scores at the base rate.")
]
LABEL_SOURCE_NOTES = {
    "judge": "It is calibrated on a judge's labels, and so predicts that judge.",
    "rule": "It is calibrated on rule-made labels, and so predicts that rule.",
    "human": "It is calibrated on people's labels.",
}


def train(
    data: Annotated[list[str], Argument(help="Labelled rows, pairs or both: " + options.DATA_HELP)],
    out: OutputDirectory,
    backbone: Annotated[str | None, Option(help="A causal or encoder model.")] = None,
    criteria: options.Criteria = None,
    epochs: Annotated[int | None, Option(help="The most passes over the data.")] = None,
    config: Annotated[Path | None, Option(help="A YAML file of training settings.")] = None,
    test: Annotated[str | None, Option(help="Report on this, not on held-out prompts.")] = None,
    test_share: Annotated[
        float | None, Option(help="Prompts kept for the report, and for tune.  [default: 0.1]")
    ] = None,
    column: options.Column = None,
    seed: options.Seed = None,
    distribution_check: DistributionCheck = True,
) -> None:
    """Train and calibrate a scorer. Run it again to resume after a kill."""
    from expost.scorer.training import train
    from expost.scorer.training.config import TrainConfig

    file_config = TrainConfig.load(config) if config else TrainConfig()
    overrides = options.drop_unset(
        backbone=backbone,
        criteria=options.parse_criteria(criteria),
        epochs=epochs,
        columns=options.parse_column_map(column),
        test_share=test_share,
        seed=seed,
    )
    settings = TrainConfig.parse(file_config.model_dump() | overrides, "the options")
    summary = train.train(data, out, settings, test, distribution_check=distribution_check)
    if summary is not None:
        print_summary(summary, out)


def calibrate(
    scorer: Annotated[
        str,
        Argument(
            help="A scorer directory, reward model, classifier, guard or chat model, "
            "or the URL of a server."
        ),
    ],
    data: options.Data,
    out: OutputDirectory,
    criteria: options.Criteria = None,
    column: options.Column = None,
    question: Annotated[
        list[str] | None,
        Option(help="For a chat model: a yes-or-no question about the answer. Repeatable."),
    ] = None,
    model: Annotated[str | None, Option(help="Which of the server's models.")] = None,
    reads_prompt: Annotated[
        bool | None,
        Option(
            "--reads-prompt/--completion-only",
            help="What an outside model is given.  [default: whichever fits the labels better]",
        ),
    ] = None,
    test_share: Annotated[float, Option(min=0, max=0.5, help="Prompts kept for the report.")] = 0.2,
    dtype: options.Dtype = "auto",
    max_length: Annotated[
        int | None,
        Option(min=32, help="Tokens per sequence.  [default: the model's, as memory allows]"),
    ] = None,
    distribution_check: DistributionCheck = True,
) -> None:
    """Calibrate a scorer, reward model, classifier, guard or chat model on absolute labels."""
    from expost.scorer.calibration import calibrate

    summary = calibrate.calibrate(
        scorer,
        data,
        out,
        options.parse_criteria(criteria),
        options.parse_column_map(column),
        question=question or (),
        server_model=model,
        reads_prompt=reads_prompt,
        test_share=test_share,
        dtype=dtype,
        max_length=max_length,
        distribution_check=distribution_check,
    )
    print_summary(summary, out)


def print_summary(summary: Summary, directory: Path) -> None:
    """Print the meaning of the saved scorer's scores, and its test metrics."""
    from expost.scorer.manifest import Manifest

    manifest = Manifest.read(directory)
    if manifest.meaning == "win_rate":
        print(f"Saved {directory}. A score is a win rate against a typical answer in these pairs.")
    else:
        print(f"Saved {directory}. A score is the chance that an answer is acceptable.")
    if manifest.label_source:
        print(LABEL_SOURCE_NOTES[manifest.label_source])
    if not summary:
        return
    print("On the test rows, with 95% intervals clustered by prompt:")
    print_metrics(
        {
            name: {
                "rows": report.rows,
                "pass rate": f"{report.pass_rate:.3f}",
                "AUC": report.metrics["auc"],
                "log loss": report.metrics["log_loss"],
                "Brier score": report.metrics["brier"],
                "calibration error": report.metrics["calibration_error"],
                "  if perfect": f"{report.calibration_floor:.3f}",
                "out of distribution": f"{report.out_of_distribution_share:.1%}",
            }
            for name, report in summary.items()
        }
    )
    for report in summary.values():
        if report.judge_agreement:
            print(f"The judge's {report.judge_agreement}")
    print(f"Reliability plot: {directory / 'reliability.png'}")


def score(
    scorer: Annotated[Path, Argument(help="A directory from train or calibrate.")],
    data: options.Data,
    column: options.Column = None,
    dtype: options.Dtype = "auto",
    scorer_url: options.ScorerUrl = None,
) -> None:
    """Print each row again as JSONL, with scores, truncated and out_of_distribution."""
    from expost.data.reading import read_entries, require_candidates
    from expost.scorer.manifest import Manifest
    from expost.utils.progress import open_progress_bar

    Manifest.read(scorer)
    columns, total = options.parse_column_map(column), None
    # Validate the whole file before scoring. A pipe can be read only once.
    if Path(data).is_file():
        total = sum(1 for _ in map(require_candidates, read_entries(data, columns)))
    from expost.scorer.records import score_entries
    from expost.scorer.scorer import Scorer

    loaded_scorer = Scorer.load(scorer, dtype, scorer_url)
    if not loaded_scorer.has_distribution_check:
        log.warning(
            "%s has no distribution check, so out_of_distribution is always false. "
            "`expost calibrate` adds one.",
            scorer,
        )
    flagged_count = 0
    with open_progress_bar("Scoring", total) as advance:
        entries = read_entries(data, columns, report=total is None)
        for records in score_entries(loaded_scorer, entries):
            print_rows(records)
            advance(len(records))
            flagged_count += sum(record["out_of_distribution"] for record in records)
    if flagged_count:
        log.warning(
            "%d rows are unlike the scorer's data, so their scores are capped at the base rate.",
            flagged_count,
        )
    if loaded_scorer.truncation_stats:
        log.warning("%s", loaded_scorer.truncation_stats)
