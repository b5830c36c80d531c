"""The command line of `tune` and `reproduce`."""

from typing import Any

import click

import shiftdet
from shiftdet.cli.options import (
    POSITIVE,
    Command,
    data_option,
    out_option,
    preset_option,
    set_option,
    show_report,
    steps_option,
    target_option,
    workers_option,
)

data_root_option = click.option(
    "--data-root",
    metavar="DIR",
    envvar="SHIFTDET_DATA_ROOT",
    help="Where the benchmarks are unpacked.",
)


@click.command(cls=Command)
@click.argument("space")
@click.option("--model", metavar="NAME|FILE", help="The model to tune.  [default: the space's]")
@data_option("--source", help="Labelled training images. Repeatable.")
@target_option
@data_option("--val", help="Images to rank the trials on. Repeatable.")
@click.option("--scenario", metavar="NAME", help="A benchmark, in place of those three.")
@data_root_option
@out_option(required=True)
@preset_option()
@steps_option
@click.option("--seeds", type=POSITIVE, metavar="N", help="Repeat each trial with N seeds.")
@workers_option(default=1, help="Ray workers for each run.")
@set_option
@click.option("--dry-run", is_flag=True, help="Estimate the runs, steps and hours.")
def tune(**options: Any) -> None:
    """Sweep recipe settings on Ray Tune. The same command again resumes.

    SPACE is a YAML file or one of: beta, scale_weights, omega, csda_joint, cagrad_hosts.
    """
    from shiftdet.commands.tune.command import show_sweep
    from shiftdet.experiments.launch.timing import Estimate, show_estimate

    result = shiftdet.tune(**options)
    if isinstance(result, Estimate):
        show_estimate(result)
    else:
        show_sweep(result)
        show_report(options["out"])


@click.command(cls=Command)
@data_root_option
@data_option("--source", help="With --target and --val: use your own pair.")
@data_option("--target", help="Its labels, if any, train the oracles alone.")
@data_option("--val", help="Labelled target images to score on.")
@click.option(
    "--generated", is_flag=True, help="Use generated scenes.  [default without data, below full]"
)
@click.option(
    "--out", metavar="DIR", envvar="SHIFTDET_OUT", default="runs/reproduce", show_default=True
)
@preset_option(envvar="SHIFTDET_PRESET")
@click.option("--study", metavar="FILE", multiple=True, help="Studies of your own. Repeatable.")
@click.option(
    "--only",
    metavar="NAME",
    multiple=True,
    help="A study, a paper (cagrad, csda) or a model. Repeatable.",
)
@click.argument("more", metavar="", nargs=-1)
@click.option(
    "--seeds", type=POSITIVE, metavar="N", envvar="SHIFTDET_SEEDS", default=3, show_default=True
)
@workers_option(default=1, help="Ray workers for each run.")
@set_option
@click.option("--hours", type=float, metavar="N", help="Stop in time, most informative runs first.")
@click.option("--dry-run", is_flag=True, help="List the runs, their cost and the missing data.")
def reproduce(only: tuple[str, ...], more: tuple[str, ...], **options: Any) -> None:
    """Rebuild both papers' tables and figures. The same command again does what is missing."""
    from shiftdet.commands.reproduce.command import show_plan

    # `--only a b` and `--only a,b` are the same as `--only a --only b`.
    names = " ".join((*only, *more)).replace(",", " ").split()
    plan = shiftdet.reproduce(only=names, **options)
    if options["dry_run"]:
        show_plan(plan, options["hours"])
    else:
        show_report(options["out"])
