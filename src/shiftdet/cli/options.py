"""What the commands share: their options, and how they end on a mistake."""

import signal
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import click

from shiftdet.errors import ShiftdetError
from shiftdet.plugins import load_plugin

INTERRUPTED = 130
POSITIVE = click.IntRange(min=1)


def _note_plugins(ctx: click.Context, _: click.Parameter, files: tuple[str, ...]) -> None:
    """They load when the command runs, so that --help does not wait for their imports."""
    ctx.meta.setdefault("plugins", []).extend(files)


def plugin_option() -> click.Option:
    return click.Option(
        ["--plugin"],
        metavar="FILE.py",
        multiple=True,
        expose_value=False,
        callback=_note_plugins,
        help="Run a file that adds terms, detectors or backbones. Repeatable.",
    )


class Command(click.Command):
    """Ends with one message, not a traceback, on a user's mistake or an interruption."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.params.append(plugin_option())  # the scripts of pipelines/ have no place before it

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Refuse a repeated option that takes one value. Click would keep only the last."""
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given).items():
            if times > 1 and not option.multiple and option is not self.get_help_option(ctx):
                name = " or ".join(option.opts + option.secondary_opts)
                ctx.fail(f"{name} is given {times} times, and takes one value. Keep one.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            for file in ctx.meta.get("plugins", ()):
                load_plugin(file)
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except (ShiftdetError, OSError) as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            resumes = self.name in ("adapt", "demo", "reproduce", "train", "tune")
            resumes |= self.name == "predict" and bool(ctx.params["out"])
            click.echo("Stopped." + (" The same command resumes." if resumes else ""), err=True)
            ctx.exit(INTERRUPTED)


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
workers_option = partial(click.option, "--workers", type=POSITIVE, metavar="N")
out_option = partial(click.option, "--out", metavar="DIR", help="Folder for the results.")


def _pooled(_: click.Context, __: click.Parameter, locations: tuple[str, ...]) -> Any:
    return locations[0] if len(locations) == 1 else list(locations) or None


data_option = partial(click.option, metavar="DATA", multiple=True, callback=_pooled)
labelled_option = data_option(
    "--labelled", help="Labelled target images to learn from too. Repeatable."
)
init_option = click.option(
    "--init", metavar="MODEL", help="Start from an earlier run or a `transformers` detector."
)


source_option = data_option("--source", required=True, help="Labelled training images. Repeatable.")
target_option = data_option("--target", help="Images to adapt to; labels are not read. Repeatable.")
val_option = data_option("--val", help="Images to score on. Repeatable.")
steps_option = click.option("--steps", type=POSITIVE, metavar="N", help="Length of the schedule.")


def show_report(folder: str) -> None:
    click.echo(f"Report: {Path(folder, 'report.html')}")
