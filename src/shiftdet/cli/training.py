"""The command line of `demo`, `train` and `ui`."""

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
@click.option("--out", metavar="DIR", default="runs/demo", show_default=True)
def demo(out: str) -> None:
    """Compare source-only with an adapted model, on generated scenes."""
    from shiftdet.experiments.terminal import show_scores

    show_scores({name: result.scores for name, result in shiftdet.demo(out=out).items()})
    show_report(out)


@click.command(cls=Command)
@click.option(
    "--model", metavar="NAME|FILE", help="A bundled model or a recipe file. Optional with --init."
)
@source_option
@target_option
@val_option
@out_option(required=True)
@preset_option()
@steps_option
@workers_option(
    help="Ray workers that divide the batch.  [default: one for each GPU that the batch can use]"
)
@set_option
@labelled_option
@init_option
@click.option("--cagrad/--no-cagrad", default=None, help="Resolve gradient conflicts with CAGrad.")
@seed_option
def train(**options: Any) -> None:
    """Train one model. The same command again resumes."""
    from shiftdet.experiments.terminal import show_scores

    result = shiftdet.train(**options)
    show_scores({result.folder.name: result.scores})
    show_report(options["out"])


@click.command(cls=Command)
@click.option("--port", type=click.IntRange(1, 65535), default=5000, metavar="N", show_default=True)
def ui(port: int) -> None:
    """Browse the runs in MLflow, on this machine only."""
    shiftdet.ui(port=port)
