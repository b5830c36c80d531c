"""What a few labelled target images gain, and whether `select` chooses them better than chance.

python benchmarks/accuracy/few_labels.py SOURCE TARGET VAL OUT [--seeds 0 1 2] [--steps 400]

TARGET's own labels stand in for the user's. Every model has `adapt`'s plan, and is trained in this
process without the trial: those that adapt are `steered_dense`.
The same command resumes.
"""

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import shiftdet
from shiftdet.commands.adapt.candidates import Request
from shiftdet.data.dataset import Dataset, Domains
from shiftdet.data.domains import read_domains
from shiftdet.data.reading import read_dataset
from shiftdet.training.loop import fit
from shiftdet.training.monitoring.evaluator import SCORES_FILE
from shiftdet.training.recipe import Recipe
from shiftdet.training.workers import Workers


def models(options: argparse.Namespace, seed: int) -> Iterator[tuple[str, Recipe, Domains]]:
    """The first must be trained before the second is drawn, since it selects the images."""
    folder, data = options.out / str(seed), {"source": options.source, "target": options.target}
    domains = read_domains(options.source, options.target, options.val)
    truth = read_dataset(options.target).with_classes(domains.source.classes)

    def planned(steps: int, init: Path | None = None) -> tuple[Recipe, Recipe]:
        settings = {"label_free.images": 16}
        plan = shiftdet.adapt(
            **data, steps=steps, seed=seed, init=init, settings=settings, dry_run=True
        )
        (steered,) = Request().candidates(plan.recipe)
        return plan.recipe, Request().sequels(plan.recipe).get(steered.name, steered)

    def only(rows: np.ndarray) -> Dataset:
        return replace(truth, table=truth.table.take(rows))

    fair, adapting = planned(options.steps)
    yield "no labels", adapting, domains
    if not (chosen := folder / "to-label").exists():
        shiftdet.select(folder / "no labels", options.target, count=options.count, out=chosen)
    digests = read_dataset(chosen).table["digest"].to_numpy()
    selected = only(np.flatnonzero(np.isin(truth.table["digest"].to_numpy(), digests)))
    random = only(np.random.default_rng(seed).choice(len(truth), options.count, replace=False))
    yield "selected", adapting, replace(domains, labelled=selected)
    yield "random", adapting, replace(domains, labelled=random)
    yield "selected alone", fair, replace(domains, source=selected)
    _, continuing = planned(options.steps // 3, folder / "no labels")
    yield "selected with --init", continuing, replace(domains, labelled=selected)
    yield "oracle", fair, replace(domains, source=truth)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    for name in ("source", "target", "val", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--count", type=int, default=20)
    options, results = parser.parse_args(), defaultdict(list)
    for seed in options.seeds:
        for name, recipe, domains in models(options, seed):
            run = options.out / str(seed) / name
            if not (run / SCORES_FILE).exists():
                fit(recipe, domains, run, Workers.current())
            results[name].append(json.loads((run / SCORES_FILE).read_text())["map50"])
            boxes = f", with {len(domains.labelled.all_objects)} boxes" if domains.labelled else ""
            print(f"seed {seed}, {name}: {results[name][-1]:.1f}{boxes}", flush=True)
    for name, scores in results.items():
        print(f"{name:22}{statistics.fmean(scores):5.1f}  ", *(f"{s:.1f}" for s in scores))


if __name__ == "__main__":
    main()
