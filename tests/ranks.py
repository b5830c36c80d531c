"""Trains recipes in two processes together, and in each of them alone."""

import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from builders import smoke

from shiftdet.adaptation.catalogue import TERMS
from shiftdet.adaptation.daf.pixel import PixelAlignment, PixelSettings
from shiftdet.adaptation.term import Losses
from shiftdet.training.loop import fit
from shiftdet.training.model import Model
from shiftdet.training.optimization import gradients
from shiftdet.training.speed import compiling
from shiftdet.training.step import Step
from shiftdet.training.workers import Workers

ON_TWO_ONLY = ("compiled", "scored")


class Moody(PixelAlignment):
    """Has no loss at all in about half of the micro-batches."""

    def forward(self, seen):
        return super().forward(seen) if torch.rand(()) < 0.5 else Losses()


@dataclass(frozen=True, kw_only=True)
class MoodySettings(PixelSettings):
    def build(self, detector):
        return Moody(self, detector)


def update_with_the_sum(
    step, gradient, number, update=Step._update, total=gradients.sum_over_workers
):
    """With the first sum skipped, this is the wrong algorithm: each worker projects on its own."""
    return update(step, total(gradient, list(step.parameters.values()), step.workers), number)


def run_ranks(runs, domains, folder):
    torch.multiprocessing.spawn(_rank, (runs, domains, folder), nprocs=2)


def _rank(rank, runs, domains, folder):
    torch.set_num_threads(1)
    compiling.compile_method = partial(torch.compile, backend="aot_eager")
    TERMS["moody"] = MoodySettings
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    recipes, workers = {name: smoke(*run) for name, run in runs.items()}, Workers.current("cpu")
    for name, recipe in [r for r in recipes.items() if r[0] not in ON_TWO_ONLY][rank::2]:
        start = dict(Model(recipe, len(domains.source.classes)).named_parameters())
        torch.save({k: p for k, p in start.items() if p.requires_grad}, folder / f"{name}.start")
        fit(recipe, domains, folder / "one" / name, Workers(torch.device("cpu")))
    for name, recipe in recipes.items():
        with ExitStack() as faults:
            if name == "projects_first":
                faults.enter_context(patch.object(gradients, "sum_over_workers", lambda g, *_: g))
                faults.enter_context(patch.object(Step, "_update", update_with_the_sum))
            fit(recipe, domains, folder / "two" / name, workers)
    for until in (recipes["scored"].total_steps - 2, None):
        fit(recipes["scored"], domains, folder / "two" / "resumed", workers, until=until)
    dist.destroy_process_group()
