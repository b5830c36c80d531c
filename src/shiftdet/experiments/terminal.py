"""What the user sees. Progress and notes go to standard error, results to standard output."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table

from shiftdet.experiments.process import repeating
from shiftdet.report.trials import show_value

if TYPE_CHECKING:
    from shiftdet.evaluation.metrics import Scores

# Markup is off because class and file names may hold brackets and colons.
messages = Console(stderr=True, markup=False, emoji=False, highlight=False)
results = Console(markup=False, emoji=False, highlight=False)

SECONDS_BETWEEN_LOG_LINES = 30
SCORE_NAMES = {
    "map50": "AP50",
    "map": "AP",
    "ap_small": "AP small",
    "ap_medium": "AP medium",
    "ap_large": "AP large",
    "ar": "AR",
}


def say(*lines: str) -> None:
    for line in lines:
        messages.print(line, soft_wrap=True)


@contextmanager
def progress(total: int, poll: Callable[[], tuple[float, str]]) -> Iterator[None]:
    """One bar, fed by `poll` with the amount done and a caption. A log gets plain lines."""
    bar = Progress(
        BarColumn(bar_width=20),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
        console=messages,
        auto_refresh=False,
        transient=True,
        speed_estimate_period=600,
        disable=not messages.is_terminal,
    )
    done, caption = poll()
    task = bar.add_task(caption, total=total, completed=int(done))
    logged_at = time.monotonic()

    def update() -> None:
        nonlocal logged_at
        done, caption = poll()
        bar.update(task, completed=done, description=caption, refresh=True)
        if bar.disable and time.monotonic() - logged_at > SECONDS_BETWEEN_LOG_LINES:
            logged_at, left = time.monotonic(), bar.tasks[0].time_remaining
            say(caption + (f"  {timedelta(seconds=left)} left" if left else ""))

    with bar, repeating(update, seconds=0.5):
        yield


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    results.print(table)


def show_scores(columns: Mapping[str, Scores | None]) -> None:
    """The closing table, with a column for each model."""
    scored = {name: scores for name, scores in columns.items() if scores is not None}
    if not scored:
        results.print("AP50: no labels")
        return
    models = list(scored.values())
    rows = [
        [title, *(points(getattr(scores, key)) for scores in models)]
        for key, title in SCORE_NAMES.items()
    ]
    rows += [
        [f"AP50 {name}", *(points(scores.per_class[name]) for scores in models)]
        for name in models[0].per_class
    ]
    show_table(["", *scored], rows)


def show_settings(settings: Mapping[str, object]) -> str:
    return " ".join(f"{key}={show_value(value)}" for key, value in settings.items())


def points(score: float | None) -> str:
    return "-" if score is None else f"{score:.1f}"
