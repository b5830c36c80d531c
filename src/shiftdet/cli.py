"""The command line. Each command is a thin call of the function of the same name in `shiftdet`.

Imports are inside the commands so that `--help` loads nothing heavy.
"""

import json
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

import shiftdet
from shiftdet.errors import ShiftdetError
from shiftdet.experiments.process import keep_freed_memory

INTERRUPTED = 130
POSITIVE = click.IntRange(min=1)


class Command(click.Command):
    """Ends with one message, not a traceback, on a user's mistake or an interruption."""

    def invoke(self, ctx: click.Context) -> Any:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except (ShiftdetError, OSError) as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            resumes = self.name in ("adapt", "demo", "reproduce", "train", "tune")
            click.echo("Stopped." + (" The same command resumes." if resumes else ""), err=True)
            ctx.exit(INTERRUPTED)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="shiftdet")
def main() -> None:
    """Train an object detector on a labelled source domain to work on an unlabelled target."""


main.command_class = Command
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")


def _parse_settings(_: click.Context, __: click.Parameter, assignments: tuple[str, ...]) -> Any:
    from shiftdet.settings import parse_assignments

    try:
        return parse_assignments(list(assignments))
    except ShiftdetError as error:
        raise click.ClickException(str(error)) from None


set_option = click.option(
    "--set",
    "settings",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_parse_settings,
    help="Change a setting of the recipe. Repeatable.",
)


preset_option = partial(
    click.option,
    "--preset",
    type=click.Choice(["smoke", "small", "full"]),
    help="Size of model and schedule.  [default: full with a GPU, else small]",
)
seed_option = click.option(
    "--seed", type=click.IntRange(min=0), metavar="N", help="Seed of all randomness."
)
workers_option = click.option(
    "--workers", type=POSITIVE, default=1, metavar="N", help="Ray workers for each run."
)


def run_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options that `adapt`, `train` and `tune` share."""
    options = [
        click.option("--source", metavar="DATA", required=True, help="Labelled training images."),
        click.option("--target", metavar="DATA", help="Images to adapt to; labels are not read."),
        click.option("--val", metavar="DATA", help="Images to score on."),
        click.option("--out", metavar="DIR", required=True, help="Folder for the results."),
        preset_option(),
        click.option("--steps", type=POSITIVE, metavar="N", help="Length of the schedule."),
        workers_option,
        set_option,
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _show_report(folder: str) -> None:
    click.echo(f"Report: {Path(folder, 'report.html')}")


@main.command()
@click.option("--out", metavar="DIR", default="runs/demo", show_default=True)
def demo(out: str) -> None:
    """Compare source-only with an adapted model, on generated scenes."""
    from shiftdet.experiments.terminal import show_scores

    show_scores({name: result.scores for name, result in shiftdet.demo(out=out).items()})
    _show_report(out)


@main.command()
@run_options
@seed_option
@click.option(
    "--candidate",
    "candidates",
    metavar="NAME|FILE",
    multiple=True,
    help="A further model to try. Repeatable.",
)
def adapt(**options: Any) -> None:
    """Train the best detector for the target, without its labels. The same command resumes."""
    from shiftdet.experiments.terminal import show_scores

    result = shiftdet.adapt(**options)
    click.echo(result.choice.reason())
    show_scores(
        {result.choice.entries[0].name: result.baseline, result.choice.chosen: result.scores}
    )
    _show_report(options["out"])


@main.command()
@click.option("--model", metavar="NAME|FILE", required=True, help="A zoo model or a recipe file.")
@run_options
@click.option("--cagrad/--no-cagrad", default=None, help="Resolve gradient conflicts with CAGrad.")
@seed_option
def train(**options: Any) -> None:
    """Train one model. The same command again resumes."""
    from shiftdet.experiments.terminal import show_scores

    result = shiftdet.train(**options)
    show_scores({result.folder.name: result.scores})
    _show_report(options["out"])


@main.command()
@click.argument("space")
@click.option("--model", metavar="NAME|FILE", help="The model to tune.  [default: the space's]")
@run_options
@click.option("--seeds", type=POSITIVE, metavar="N", help="Repeat each trial with N seeds.")
def tune(**options: Any) -> None:
    """Sweep recipe settings on Ray Tune. The same command again resumes.

    SPACE is a YAML file or one of: beta, scale_weights, omega, csda_joint.
    """
    from shiftdet.experiments.terminal import show_sweep

    show_sweep(shiftdet.tune(**options))
    _show_report(options["out"])


@main.command()
@click.option(
    "--data-root",
    metavar="DIR",
    envvar="SHIFTDET_DATA_ROOT",
    help="Where the benchmarks are unpacked.  [default: use generated scenes]",
)
@click.option("--source", metavar="DATA", help="With --target and --val: use your own pair.")
@click.option("--target", metavar="DATA", help="Its labels, if any, train the oracles alone.")
@click.option("--val", metavar="DATA", help="Labelled target images to score on.")
@click.option(
    "--out", metavar="DIR", envvar="SHIFTDET_OUT", default="runs/reproduce", show_default=True
)
@preset_option(envvar="SHIFTDET_PRESET")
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
@workers_option
@set_option
@click.option("--dry-run", is_flag=True, help="List the runs and the missing data sets.")
def reproduce(only: tuple[str, ...], more: tuple[str, ...], **options: Any) -> None:
    """Rebuild both papers' tables and figures. The same command again does what is missing."""
    from shiftdet.experiments.terminal import show_plan

    # `--only a b` and `--only a,b` are the same as `--only a --only b`.
    names = " ".join((*only, *more)).replace(",", " ").split()
    plan = shiftdet.reproduce(only=names, **options)
    if options["dry_run"]:
        show_plan(plan)
    else:
        _show_report(options["out"])


@main.command()
@click.argument("run")
@click.argument("data")
@json_option
def evaluate(run: str, data: str, as_json: bool) -> None:
    """Score a run folder or weights file on a data set."""
    keep_freed_memory()
    scores = shiftdet.evaluate(run, data)

    from shiftdet.experiments.inference import scores_as_json
    from shiftdet.experiments.terminal import show_scores

    if as_json:
        click.echo(json.dumps(scores_as_json(scores), indent=2))
    else:
        show_scores({Path(run).name: scores})


@main.command()
@click.argument("run")
@click.argument("images")
@click.option("--out", metavar="FILE.json", help="Where to write.  [default: standard output]")
@click.option("--draw", metavar="DIR", help="Also save pictures with the boxes drawn.")
@click.option("--coco", metavar="DIR", help="Save a COCO data set, to correct in a labelling tool.")
@click.option(
    "--min-score",
    type=click.FloatRange(0, 1),
    metavar="X",
    help="Drop less confident detections.  [default: list all, keep the confident elsewhere]",
)
def predict(out: str | None, **options: Any) -> None:
    """Detect objects in an image, a folder or a data set."""
    keep_freed_memory()
    shiftdet.predict(out=out or (None if options["coco"] else sys.stdout), **options)


@main.command()
@click.argument("run")
@click.option("--out", metavar="FILE.onnx", required=True, help="Where to write.")
def export(run: str, out: str) -> None:
    """Write a model as ONNX, for images of any size."""
    click.echo(f"Model: {shiftdet.export(run, out=out)}")


@main.command()
@click.argument("data")
@click.argument("other", required=False)
@click.option("--out", metavar="DIR", help="Also write a report with the boxes drawn.")
@set_option
@json_option
def check(as_json: bool, **options: Any) -> None:
    """Validate a data set, and compare it with another.

    The exit status is 1 if an image or a label is faulty.
    """
    from shiftdet.experiments.checking import show_check

    result = shiftdet.check(**options)
    if as_json:
        click.echo(json.dumps(result.to_json(), indent=2))
    else:
        show_check(result)
    sys.exit(0 if result.ok else 1)


@main.command()
@click.option("--port", type=click.IntRange(1, 65535), default=5000, metavar="N", show_default=True)
def ui(port: int) -> None:
    """Browse the runs in MLflow, on this machine only."""
    shiftdet.ui(port=port)
