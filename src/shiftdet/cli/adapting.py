"""The command line of `adapt`."""

import time
from typing import Any

import click

import shiftdet
from shiftdet.cli.options import (
    Command,
    init_option,
    labelled_option,
    out_option,
    preset_option,
    seed_option,
    set_option,
    show_report,
    source_option,
    steps_option,
    target_option,
    val_option,
    workers_option,
)


@click.command(cls=Command)
@source_option
@target_option
@val_option
@out_option()
@preset_option(help="A fixed network and size.  [default: planned from the data]")
@steps_option
@workers_option(help="Ray workers for each run.  [default: every GPU]")
@set_option
@labelled_option
@init_option
@click.option(
    "--minutes",
    type=click.FloatRange(0, min_open=True),
    metavar="N",
    help="Time for the whole command.  [default: 20, or with --preset its schedule]",
)
@click.option("--dry-run", is_flag=True, help="Print the plan and its reasons, and train nothing.")
@seed_option
@click.option(
    "--candidate",
    "candidates",
    metavar="NAME|FILE",
    multiple=True,
    help="A further model to try. Repeatable.",
)
def adapt(**options: Any) -> None:
    """Train the best detector for the target in the time given. The same command resumes."""
    started = time.monotonic()  # the imports take seconds
    result = shiftdet.adapt(started=started, **options)

    from shiftdet.commands.adapt.planner import Plan
    from shiftdet.experiments.terminal import show_scores

    if isinstance(result, Plan):
        click.echo("\n".join(result.reasons))
        return
    choice = result.choice
    click.echo(f"{choice.reason()} {choice.at_equal_steps()}".strip())
    show_scores({choice.entries[0].name: result.baseline, choice.chosen: result.scores})
    show_report(options["out"])
