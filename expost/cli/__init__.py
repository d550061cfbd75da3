"""The command line. Commands import their dependencies lazily, to keep --help fast."""

import io
import logging
import os
import sys

import typer

from expost.cli import (
    convert,
    demo,
    diagnostics,
    evaluation,
    labeling,
    reviews,
    routing,
    scoring,
    service,
    studies,
)
from expost.errors import ExpostError, InputError

LIBRARY_SETTINGS = {
    # Huge pages for torch's large tensors: in a virtual machine, page faults are slow.
    "THP_MEM_ALLOC_ENABLE": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

app = typer.Typer(
    help="Score an LLM's answers with calibrated probabilities, and route them by your costs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    convert.convert,
    labeling.label,
    scoring.train,
    scoring.calibrate,
    scoring.score,
    evaluation.evaluate,
    routing.sample,
    routing.policy,
    routing.route,
    routing.tune,
    service.serve,
    service.replay,
    service.shadow,
    studies.rlhf,
    studies.study,
    diagnostics.audit,
    diagnostics.pairs,
):
    app.command()(command)
app.command(hidden=True)(studies.rlhf_job)
app.add_typer(reviews.review, name="review")


class _StderrHandler(logging.StreamHandler):
    """Resolves `sys.stderr` for each record, because an active progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. The exit code is 2 for invalid input, and 1 for any other `ExpostError`."""
    for name, value in LIBRARY_SETTINGS.items():
        os.environ.setdefault(name, value)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    log = logging.getLogger("expost")
    log.handlers, log.propagate = [_StderrHandler()], False
    log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
    try:
        app(arguments, prog_name="expost")
    except (ExpostError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError | OSError) else 1)
