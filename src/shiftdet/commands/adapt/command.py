"""`shiftdet adapt`: plan a detector, branch candidates from one burn-in, and keep the best."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from shiftdet.commands.adapt import results
from shiftdet.commands.adapt.candidates import Request, Stages
from shiftdet.commands.adapt.model_selection import ModelSelection
from shiftdet.commands.adapt.planner import Plan, Planner
from shiftdet.data.domains import Locations, read_domains
from shiftdet.experiments.launch import cluster
from shiftdet.experiments.runs.folders import RESCORED, claim, require_free
from shiftdet.experiments.runs.results import introduce
from shiftdet.experiments.runs.run import Run, usable_workers, with_notes
from shiftdet.experiments.tracking.tracker import MlflowLogger, tracking
from shiftdet.paths import local_path
from shiftdet.settings import flatten, merge, require
from shiftdet.training.model import fetch_pretrained
from shiftdet.training.recipe import Recipe

PLAN = "plan.yaml"
MINUTES = 20.0


def adapt(
    *,
    source: Locations,
    target: Locations,
    labelled: Locations | None = None,
    val: Locations | None = None,
    out: str | Path | None = None,
    init: str | Path | None = None,
    minutes: float | None = None,
    preset: str | None = None,
    steps: int | None = None,
    seed: int | None = None,
    workers: int | None = None,
    candidates: Sequence[str | Path] = (),
    settings: Mapping[str, Any] | None = None,
    dry_run: bool = False,
    started: float | None = None,
) -> results.Adaptation | Plan:
    """Train the best detector for `target` into the run folder `out`. `val` is only reported.

    Without a `preset`, the network and its size are planned from the data and from `minutes`,
    which count from `started` on `time.monotonic`. With `dry_run`, that plan is the result.
    `candidates` are models or recipe files to try beside the usual ones. The same call resumes.
    """
    started = started or time.monotonic()
    require(target, "Name the images to adapt to with --target.")
    require(out is not None or dry_run, "Name a folder for the results with --out.")
    folder = local_path("." if out is None else out)
    manifest = None if out is None else require_free(folder, "adapt")
    stored = manifest.identity if manifest else {}
    if stored and "planned" not in stored:
        preset = preset or stored.get("preset")  # version 0.1 took one by default
    named = {"steps": steps, "seed": seed, "init": init and str(init)}
    changes = merge(merge({}, settings or {}), {k: v for k, v in named.items() if v is not None})
    request = _request(preset, changes, candidates, minutes)
    capacity, unplanned = cluster.capacity(wait=not dry_run), request.fair()
    request.candidates(unplanned)  # a mistake in them is named before the data is read
    domains = read_domains(source, target, val, unplanned.data, labelled=labelled)

    with ExitStack() as ray:
        connect = cache(lambda: ray.enter_context(cluster.connected()))
        if stored and (folder / PLAN).exists():
            plan = Plan.read(folder / PLAN, request)
        else:
            cards = workers or max(capacity.gpus, 1)
            plan = Planner(request, domains, capacity, cards, started, connect).plan()
        if dry_run:
            return plan
        base = Run(replace(plan.recipe, name="adapt"), with_notes(domains, plan.recipe), folder)
        fair = replace(base.recipe, name=plan.recipe.name)
        recipes, workers = request.candidates(fair), workers and usable_workers(base, workers)
        capacity.resources(workers or 1)
        sequels, stages = request.sequels(fair), Stages.of(request)
        if not base.trained:
            fetch_pretrained(recipes)
        # A kill between the claim and the plan's file leaves nothing that a new plan could spoil.
        is_void = "planned" in stored and not (folder / PLAN).exists() and not base.trained
        identity = base.identity | _asked(request, [*recipes, *sequels.values()], stored)
        with claim(folder, "adapt", identity, ("*",) if is_void else RESCORED):
            if "planned" in identity and not (folder / PLAN).exists():
                plan.save(folder / PLAN)
            introduce(base, plan.facts)
            with tracking(MlflowLogger(folder, workers or 1)) as tracker:
                if not base.trained:
                    connect()
                    selection = ModelSelection(
                        base, [fair, *recipes], sequels, stages, workers, capacity, tracker
                    )
                    results.collect(folder, *selection.run())
                if not base.finished:
                    results.finish(base, plan.facts)
    return results.read_adaptation(folder)


def _request(
    preset: str | None,
    settings: Mapping[str, Any],
    candidates: Sequence[str | Path],
    minutes: float | None,
) -> Request:
    has_schedule = "steps" in settings or "epochs" in settings
    if minutes is not None:
        require(0 < minutes < math.inf, f"--minutes must be above 0, not {minutes}.")
        require(not has_schedule, "--minutes decides the number of steps. Give one or the other.")
    elif not has_schedule and preset is None:
        minutes = MINUTES
    further = [candidates] if isinstance(candidates, str | Path) else candidates
    return Request(preset, settings, further, minutes)


def _asked(request: Request, recipes: list[Recipe], stored: Mapping[str, Any]) -> dict[str, Any]:
    """The part of the folder's identity that its source-only recipe does not show."""
    asked: dict[str, Any] = {}
    for recipe in recipes:
        values, prefix = recipe.to_dict(), f"candidates.{recipe.name}."
        own = flatten({key: values[key] for key in ("terms", "cagrad", *recipe.terms)}, prefix)
        is_known = f"{prefix}terms" in stored  # then a setting that is newer is no difference
        asked |= {key: value for key, value in own.items() if key in stored or not is_known}
    if request.preset is None or request.minutes:
        given = [key for key in flatten(request.settings) if not key.startswith("data.")]
        asked |= {"planned": request.preset is None, "minutes": request.minutes}
        asked["settings"] = sorted({*given} - {*RESCORED})
    return asked
