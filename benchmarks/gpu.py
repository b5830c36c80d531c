"""Everything that is worth knowing about speed on a GPU, in under eight minutes.

    python benchmarks/gpu.py [--plan RECIPE.yaml] [--compile-all] [--quick]

It needs neither Ray, MLflow nor msgspec, and downloads nothing. `--quick` takes tiny models through
the same code, on a CPU if there is no GPU; its times mean nothing.
"""

import argparse
import importlib.util
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import harness
import numpy as np
import stock
import torch
from harness import CLASSES, DEVICE, recipe_of
from PIL import Image
from torch.autograd import DeviceType
from torch.overrides import TorchFunctionMode

from shiftdet.data.dataset import Dataset, Domains, Objects, build_table
from shiftdet.detectors.rcnn import faster_rcnn
from shiftdet.training.loader import Loader
from shiftdet.training.model import Model
from shiftdet.training.predictor import Predictor
from shiftdet.training.recipe import Recipe
from shiftdet.training.recipe_files import model_names
from shiftdet.training.step import Step
from shiftdet.training.workers import Workers

MODELS = ("daf", "csda_fcos", "sfa")  # one for each of the papers' detectors
PLAN = "steered_dense"  # the detector that `adapt` plans with
IS_GPU = DEVICE.type == "cuda"
MAX_LOSS_ERROR, MIN_COSINE = 0.02, 0.9  # of a bf16 step against an fp32 step on the CPU
RANDOM = (torch.rand, torch.randn, torch.randint, torch.randperm)


def write_jpegs(folder: Path, count: int, size: tuple[int, int]) -> Dataset:
    """With enough noise to decode as slowly as photographs do."""
    rng, names = np.random.default_rng(0), [f"{number}.jpg" for number in range(count)]
    for name in names:
        coarse = Image.fromarray(
            rng.integers(256, size=(size[0] // 4, size[1] // 4, 3), dtype=np.uint8)
        )
        coarse.resize(size[::-1]).save(folder / name, quality=90)
    targets = harness.synthetic_batch(0, count, size, labelled=True).targets
    boxes, labels = targets.boxes.flatten(0, 1).numpy(), targets.labels.flatten().numpy()
    objects = Objects(boxes, labels, np.zeros(len(labels), bool), np.ones(len(labels)))
    owners = np.arange(count).repeat(harness.OBJECTS)
    table = build_table(names, np.array([size] * count, np.int32), owners, objects)
    return Dataset(table, tuple(map(str, range(CLASSES))), labelled=True, root=folder)


def profile(work: Callable[[], object]) -> tuple[float, int]:
    """The seconds that the device spends on `work`, and the kernels (on a CPU, operators) run."""
    with torch.profiler.profile() as profiler:
        harness.seconds_of(work)
    kind = DeviceType.CUDA if IS_GPU else DeviceType.CPU
    events = [
        event
        for event in profiler.events()
        if event.device_type == kind and event.cpu_parent is None and not event.is_user_annotation
    ]
    return sum(event.time_range.elapsed_us() for event in events) / 1e6, len(events)


def time_step(name: str, work: Callable[[], object], repeats: int, more: str = "") -> float:
    """Steps follow one another as in training, with no wait for the device in between."""
    if IS_GPU:
        torch.cuda.reset_peak_memory_stats()
    harness.seconds_of(lambda: [work() for _ in range(1 + repeats // 5)])
    seconds = harness.seconds_of(lambda: [work() for _ in range(repeats)]) / repeats
    busy, launches = profile(work)
    peak = f"{torch.cuda.max_memory_allocated() / 1e9:.1f}" if IS_GPU else "-"
    print(
        f"{name:32}{1e3 * seconds:9.1f}{busy / seconds:7.0%}{launches:10}{peak:>9}{more}",
        flush=True,
    )
    return seconds


def measure(recipe: Recipe, photos: Dataset, repeats: int) -> float:
    """Print one row, and return the step's seconds."""
    workers, last = Workers.current(DEVICE), recipe.total_steps - 1  # in which every term acts
    step, waits = Step(Model(recipe, CLASSES), workers), []
    steps = Loader(recipe, Domains(photos, photos, None), workers).steps(range(2 * repeats))
    began = 0.0
    for number in range(2 * repeats):
        start = time.perf_counter()
        batches = next(steps)
        if number >= repeats:  # the first half warms up
            began = began or start
            waits.append(time.perf_counter() - start)
        step(last, batches)
    harness.seconds_of(steps.close)
    waiting = sum(waits) / (time.perf_counter() - began)

    predictor = Predictor(step.model.result, recipe, photos.classes, DEVICE)
    seconds = [harness.seconds_of(lambda: list(predictor.predict(photos))) for _ in range(2)]
    more = f"{waiting:11.1%}{len(photos) / seconds[-1]:13.1f}"
    name = recipe.name + " +CAGrad" * recipe.cagrad.enabled + " compiled" * step.compiled.enabled
    return time_step(name, lambda: step(last, batches), repeats, more)


class DrawnOnTheCpu(TorchFunctionMode):
    """Gives a GPU the CPU's random numbers, and turns dropout off on both."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.dropout:
            return args[0]
        if func in RANDOM and kwargs.get("device") is not None:
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if func in (torch.rand_like, torch.randn_like, torch.Tensor.uniform_, torch.Tensor.normal_):
            drawn = func(args[0].cpu(), *args[1:], **kwargs).to(args[0].device)
            return args[0].copy_(drawn) if func.__name__.endswith("_") else drawn
        return func(*args, **kwargs)


def agreement(model: str) -> tuple[float, float]:
    """A bf16 step against the CPU's fp32: the loss's relative error and the gradients' cosine."""
    recipe, results = recipe_of(model, "smoke", {"optimizer.clip": 0}), []
    pair = harness.synthetic_pair(0, 2, (96, 128))
    if recipe.terms.keys() & {"labeller", "pseudo_labels"}:
        pair = replace(pair, target=replace(pair.target, targets=pair.source.targets))

    # Rounding reorders a fresh network's near-equal scores, so both sides get the same proposals.
    def propose(
        _: object, sizes: torch.Tensor, counts: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        boxes = pair.source.targets.boxes.to(sizes.device) + 2
        return boxes, boxes[..., 0] >= 0

    for precision, device in (("bf16", DEVICE), ("fp32", torch.device("cpu"))):
        step = Step(Model(replace(recipe, precision=precision), CLASSES), Workers(device))
        with DrawnOnTheCpu(), patch.object(faster_rcnn, "propose", propose):
            metrics = step(recipe.total_steps - 1, [pair])
        gradients = [p.grad.flatten().cpu() for p in step.parameters.values() if p.grad is not None]
        loss = sum(value.item() for name, value in metrics.items() if name.startswith("loss/"))
        results.append((loss, torch.cat(gradients)))
    (loss, gradient), (exact_loss, exact) = results
    return abs(loss / exact_loss - 1), torch.cosine_similarity(gradient, exact, dim=0).item()


def main(plan: str, compile_all: bool, quick: bool, folder: Path) -> int:
    preset, repeats = ("smoke", 1) if quick else ("full", 20)
    photos = write_jpegs(folder, *((2, (128, 256)) if quick else (32, (1024, 2048))))
    print(harness.describe_machine())
    print(f"{'':32}{'step, ms':>9}{'busy':>7}{'launches':>10}{'peak GB':>9}", end="")
    print(f"{'JPEG wait':>11}{'predicted/s':>13}")
    daf = []
    for model in (*MODELS, plan):
        recipe = recipe_of(model, None if Path(model).suffix else preset, {"compile": False})
        variants = [recipe]
        if recipe.aligns:
            variants.append(replace(recipe, cagrad=replace(recipe.cagrad, enabled=True)))
        if compile_all or (model == "daf" and not quick):
            variants.append(replace(variants[-1], compile=True))
        seconds = [measure(variant, photos, repeats) for variant in variants]
        daf = daf or seconds[1:]

    if importlib.util.find_spec("torchjd"):
        size, thinner = ((64, 128), 16) if quick else ((600, 1200), 1)
        work = stock.daf_step(size, 300, bf16=harness.HAS_BF16, thinner=thinner)
        peer = time_step("peer: torchvision DAF, TorchJD", work, repeats)
        print(f"DAF with CAGrad is {peer / min(daf):.2f} times as fast as the peer.")
    else:
        print("The peer is left out, because torchjd is not installed: pip install torchjd")

    print(f"\n{'bf16 against fp32 on the CPU':32}{'loss error':>11}{'gradient cosine':>17}")
    failures = 0
    for model in model_names():
        error, cosine = agreement(model)
        agrees = error <= MAX_LOSS_ERROR and cosine >= MIN_COSINE
        failures += not agrees
        print(
            f"{model:32}{error:11.2%}{cosine:17.3f}  {'agrees' if agrees else 'DIFFERS'}",
            flush=True,
        )
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plan", default=PLAN, help="a recipe.yaml that `adapt` wrote")
    parser.add_argument("--compile-all", action="store_true", help="not only DAF; takes longer")
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if not (IS_GPU or options.quick):
        parser.error("There is no GPU here. Add --quick to try the script on the CPU.")
    with TemporaryDirectory() as scratch:
        sys.exit(main(options.plan, options.compile_all, options.quick, Path(scratch)))
