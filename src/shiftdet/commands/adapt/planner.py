"""Fitting a recipe to the user's data and time. The rules propose it, and real steps time it."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Self

from shiftdet.commands.adapt import rules
from shiftdet.commands.adapt.candidates import SELF_TRAINING_STEPS, Request, Stages
from shiftdet.commands.adapt.measuring import Measurements, measure
from shiftdet.commands.adapt.rules import TIERS, Decision, Tier
from shiftdet.data.dataset import Domains
from shiftdet.detectors.backbones.convolutional import ConvSettings
from shiftdet.detectors.dense.detector import DenseSettings
from shiftdet.experiments.launch import cluster, timing
from shiftdet.experiments.runs.results import fact_lines
from shiftdet.experiments.runs.run import Run
from shiftdet.settings import flatten, require
from shiftdet.training import consensus
from shiftdet.training.model import fetch_pretrained
from shiftdet.training.recipe import Recipe
from shiftdet.training.recipe_files import save_recipe

LEAST_STEPS = 300  # under which a detector has hardly begun to learn
ENOUGH_STEPS = 2000  # that a larger tier must get, or the one below it does better
SLACK = 0.05  # of the budget, because a few steps do not tell the speed exactly
CLOSING_SECONDS = 15  # for the checkpoints, the report and MLflow
LABELLING_TIME = 0.06  # of the budget: the most that labelling the target takes
SCORING_TIME = 0.015  # of the budget, for each label-free score
SCORED_IMAGES = (16, 128)  # the fewest and the most


@dataclass(frozen=True)
class Plan:
    recipe: Recipe  # of the source-only model; the candidates add their terms to it
    facts: dict[str, str]  # each decision and its reason, by topic

    @property
    def reasons(self) -> list[str]:
        return fact_lines(self.facts)

    def save(self, path: Path) -> None:
        """An ordinary recipe file, with the reasons as its comment."""
        save_recipe(self.recipe, path, "\n# ".join(self.reasons))

    @classmethod
    def read(cls, path: Path, request: Request) -> Self:
        lines = path.read_text(encoding="utf-8").splitlines()
        comments = takewhile(lambda line: line.startswith("# "), lines)
        parts = (line[2:].partition(":") for line in comments)
        return cls(request.fair(stored=path), {topic: text.strip() for topic, _, text in parts})


@dataclass(frozen=True)
class _Cost:
    """Seconds, on all the hardware."""

    step: float  # with the other candidates' part in the trial
    fixed: float
    scored_images: int
    # What self-training adds to `step` and to `fixed`:
    further_step: float = 0
    labelling: float = 0


class Planner:
    def __init__(
        self,
        request: Request,
        domains: Domains,
        capacity: cluster.Capacity,
        workers: int,
        started: float,
        connect: Callable[[], object],
    ) -> None:
        """`started` is the command's start on `time.monotonic`. `connect` starts Ray."""
        self.request, self.domains, self.workers = request, domains, workers
        self.resources = capacity.resources(workers)
        self.started, self.connect = started, connect

    @cached_property
    def data(self) -> Measurements:
        return measure(self.domains)

    def plan(self) -> Plan:
        first = self._decide(TIERS[0])
        recipe = self._recipe(first)
        if self.request.minutes is None:
            pixels = recipe.total_steps * self._pixels(recipe)
            decisions = self._decide([tier for tier in TIERS if pixels >= tier.pixels][-1])
            reason = "The preset or a setting gives it."
            steps = f"{self._recipe(decisions).total_steps:,} steps"
            return self._plan([*decisions, Decision("Schedule", steps, reason)])
        cost = self._time(recipe)
        pixels = self._steps(cost) * self._pixels(recipe)
        for tier in reversed(TIERS[1:]):
            if pixels >= tier.pixels and (larger := self._decide(tier)) != first:
                its_cost = self._time(self._recipe(larger))
                if self._steps(its_cost) >= ENOUGH_STEPS:
                    return self._plan([*larger, self._schedule(its_cost)])
        return self._plan([*first, self._schedule(cost)])

    def _decide(self, tier: Tier) -> list[Decision]:
        request, asked = self.request, self.request.fair()
        network = f"{asked.detector.type}, from {asked.initial_weights}"
        decisions = [Decision("Network", network, "The preset, --init or a setting gives it.")]
        if request.preset:
            return decisions
        if not asked.init:
            given = asked.input if request.is_sized else None
            scale, resolution = rules.plan_resolution(self.data, tier, given)
            if isinstance(asked.detector, DenseSettings):  # the others' norms span the image
                decisions = rules.plan_network(self.data, tier, scale)
            decisions = [resolution, *decisions]
        decisions.append(rules.plan_augmentation(self.data))
        settings = self._recipe(decisions).input
        decisions.append(rules.plan_batch(settings, self.domains, self.resources, self.workers))
        recipe = self._recipe(decisions)
        detector, has_further = recipe.detector, bool(request.further)
        if isinstance(detector, DenseSettings) and isinstance(detector.backbone, ConvSettings):
            decisions.append(
                rules.plan_training(recipe, detector.backbone, has_further=has_further)
            )
        return decisions

    def _recipe(self, decisions: list[Decision]) -> Recipe:
        return self.request.fair(rules.settings_of(decisions)).fitted_to(self.domains.source)

    def _plan(self, decisions: list[Decision]) -> Plan:
        facts = {} if self.request.preset else {"Preset": "none, so the plan decides"}
        facts |= {d.topic: f"{d.choice}. {d.reason}" for d in decisions}
        planned = flatten(rules.settings_of(decisions))
        if overruled := sorted(planned.keys() & flatten(self.request.settings)):
            facts["Your settings"] = f"{', '.join(overruled)} win over the above."
        return Plan(self._recipe(decisions), facts)

    def _pixels(self, recipe: Recipe) -> float:
        images = recipe.batch.images * recipe.micro_batches
        return images * recipe.input.training_pixels(*self.domains.source.size(0))

    def _time(self, fair: Recipe) -> _Cost:
        assert self.request.minutes
        candidates = self.request.candidates(fair)
        fetch_pretrained(candidates)
        self.connect()
        unscored = replace(self.domains, val=None)
        long_enough = replace(fair, steps=SELF_TRAINING_STEPS * fair.batch.scale)
        sequel = self.request.sequels(long_enough).get(candidates[-1].name)
        runs = [
            Run(recipe, unscored, Path(os.devnull)) for recipe in (*candidates, sequel) if recipe
        ]
        found = timing.time_on_ray(runs, self.resources)
        step = max(t.step for t in found[: len(candidates)])
        image = min(t.image for t in found) / self.workers
        fewest, most = SCORED_IMAGES
        scored = min(max(int(SCORING_TIME * 60 * self.request.minutes / (3 * image)), fewest), most)
        stages = Stages.of(self.request)
        finalists = len(candidates) + 1 if stages.finishes_fair else 1
        evaluations = len(candidates) + 1 + finalists
        val = len(self.domains.val or ())
        images = (1 + evaluations) * 3 * scored + evaluations * val + finalists * scored
        lengths = (stages.burn_in, stages.trial - stages.burn_in, 1 - stages.trial)
        work = sum(  # a run keeps at most one worker busy with each of its micro-batches
            length * count / min(self.workers, count * fair.micro_batches)
            for length, count in zip(lengths, (1, len(candidates) + 1, finalists), strict=True)
        )
        fixed = CLOSING_SECONDS + images * image + 3 * max(t.warm_up for t in found)
        if not sequel:
            return _Cost(step * work, fixed, scored)
        length = 1 - max(term.start for term in sequel.terms.values())
        further = length * max(found[-1].step - step, 0) / min(self.workers, fair.micro_batches)
        all_images = len(self.domains.target or ()) * consensus.COST * image
        labelling = min(all_images, LABELLING_TIME * 60 * self.request.minutes)
        labelling += found[-1].warm_up  # a compiled step is compiled again as its norms freeze
        return _Cost(step * work, fixed, scored, further, labelling)

    def _steps(self, cost: _Cost) -> int:
        assert self.request.minutes
        left = (1 - SLACK) * 60 * self.request.minutes - (time.monotonic() - self.started)
        self_trained = (left - cost.fixed - cost.labelling) / (cost.step + cost.further_step)
        plain = min((left - cost.fixed) / cost.step, self.request.self_training_steps - 1)
        return int(max(self_trained, plain))

    def _schedule(self, cost: _Cost) -> Decision:
        steps, minutes = self._steps(cost), self.request.minutes
        needed = time.monotonic() - self.started + cost.fixed + LEAST_STEPS * cost.step
        require(
            steps >= LEAST_STEPS,
            f"--minutes {minutes:g} leaves time for {max(steps, 0)} steps on this data and "
            f"hardware, and a detector needs {LEAST_STEPS} to begin to learn. The smallest budget "
            f"that will do is --minutes {math.ceil(needed / (1 - 2 * SLACK) / 60)}.",
        )
        reason = (
            f"A step costs {cost.step:.3f} s here, with the trial of the candidates. Starting, "
            f"scoring and any self-training take the rest of the {minutes:g} minutes."
        )
        settings = {
            "steps": steps * self.request.fair().batch.scale,
            "label_free.images": cost.scored_images,
            "optimizer.warmup_steps": min(steps // 20, 500),
        }
        return Decision("Schedule", f"{steps:,} steps", reason, settings)
