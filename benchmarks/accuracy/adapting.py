"""What `adapt` scores, beside a source-only model and an oracle that get its plan and its time.

python benchmarks/accuracy/adapting.py SOURCE TARGET VAL OUT [--seeds 0 1 2] [--minutes 20]

Only the oracle reads TARGET's labels. It and the fair source-only model take as many steps as
`adapt`'s burn-in would in the whole budget, so their results do not depend on how busy the machine
is. `adapt` itself needs an idle one. The same command resumes.
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from pathlib import Path

import shiftdet
from shiftdet.commands.adapt.command import MINUTES, PLAN
from shiftdet.data.domains import read_domains
from shiftdet.training.loop import fit
from shiftdet.training.monitoring.evaluator import SCORES_FILE
from shiftdet.training.monitoring.history import read_history
from shiftdet.training.recipe import Recipe
from shiftdet.training.recipe_files import load_recipe
from shiftdet.training.workers import Workers

MODELS = ("adapt", "fair", "oracle")
SPEED = "throughput/images_per_second"


def in_the_same_time(adapted: Path, minutes: float) -> Recipe:
    plan = load_recipe(adapted / PLAN)
    speed = statistics.median(r[SPEED] for r in read_history(adapted / "burn_in") if SPEED in r)
    steps = round(60 * minutes * speed / (plan.batch.images * plan.micro_batches))
    return load_recipe(adapted / PLAN, None, {"steps": steps, "label_free.use": "never"})


def train(model: str, options: argparse.Namespace, seed: int, run: Path) -> None:
    if model == "adapt":
        data = {name: getattr(options, name) for name in ("source", "target", "val")}
        began = time.monotonic()
        shiftdet.adapt(**data, out=run, seed=seed, minutes=options.minutes)
        print(f"adapt took {(time.monotonic() - began) / 60:.1f} minutes.")
        return
    domains = read_domains(options.source if model == "fair" else options.target, None, options.val)
    fit(in_the_same_time(run.with_name("adapt"), options.minutes), domains, run, Workers.current())


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    for name in ("source", "target", "val", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--minutes", type=float, default=MINUTES)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    options, results = parser.parse_args(), defaultdict(list)
    for seed in options.seeds:
        for model in options.models:
            run = options.out / str(seed) / model
            if not (run / SCORES_FILE).exists():
                train(model, options, seed, run)
            results[model].append(json.loads((run / SCORES_FILE).read_text())["map50"])
    for model, scores in results.items():
        print(f"{model:8}{statistics.fmean(scores):5.1f}  ", *(f"{s:.1f}" for s in scores))


if __name__ == "__main__":
    main()
