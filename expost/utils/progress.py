"""Progress on stderr: a bar on a terminal, and periodic log lines otherwise."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

log = logging.getLogger(__name__)
console = Console(stderr=True)

LOG_INTERVAL_SECONDS = 20


@contextmanager
def open_progress_bar(
    label: str,
    total: int | None,
    completed: int = 0,
    visible: bool = True,
    get_suffix: Callable[[], str] = str,
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the progress by a given amount.

    Progress is shown only if `visible` is true and the logger is enabled for INFO.
    `get_suffix` returns the text to show after `label`.
    """
    visible = visible and log.isEnabledFor(logging.INFO)
    display = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        disable=not (visible and console.is_terminal),
    )
    task = display.add_task(label, total=total, completed=completed)
    last_log_time = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal completed, last_log_time
        completed += amount
        if not display.disable:
            display.update(task, advance=amount, description=label + get_suffix())
        elif visible and time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            log.info("%s: %d%s", label + get_suffix(), completed, f" of {total}" if total else "")
            last_log_time = time.monotonic()

    with display:
        yield advance


def track_progress[T](items: Iterable[T], label: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, advancing a progress bar after each one."""
    with open_progress_bar(label, total) as advance:
        for item in items:
            yield item
            advance(1)
