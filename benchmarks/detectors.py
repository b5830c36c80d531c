"""Each `full` detector's source-only step and prediction, beside torchvision's or transformers'.

    pip install transformers
    python benchmarks/detectors.py [MODEL ...]

One image, random weights, and on both sides bf16 and channels-last where the hardware has bf16.
"""

import sys
from collections.abc import Callable

import harness
import stock
import torch
from harness import DEVICE, HAS_BF16, contender

from shiftdet.experiments.process import keep_freed_memory
from shiftdet.training.model import build_detector, place
from shiftdet.training.predictor import Predictor
from shiftdet.training.recipe import Recipe
from shiftdet.training.recipe_files import load_recipe

PEERS = {
    "source_only_rcnn": stock.faster_rcnn,
    "source_only_fcos": stock.fcos,
    "source_only_detr": stock.DeformableDetr,
}


def recipe_of(name: str) -> Recipe:
    one_image = {"batch.images": 1, "batch.micro_batches": 1}
    return load_recipe(name, "full", {"detector.backbone.pretrained": False, **one_image})


def ours(name: str, training: bool) -> Callable[[], object]:
    recipe = recipe_of(name)
    if training:
        return harness.our_step(recipe)
    keep_freed_memory()  # as `shiftdet predict` does
    detector = build_detector(recipe, harness.CLASSES)
    place(detector, DEVICE)
    predictor = Predictor(detector, recipe, ("",) * harness.CLASSES, DEVICE)
    image = harness.synthetic_batch(0, 1, harness.image_size(recipe), labelled=False).pixels[0]
    return lambda: predictor.predict_image(image)


def peer(name: str, training: bool) -> Callable[[], object]:
    recipe = recipe_of(name)
    size = harness.image_size(recipe)
    model, batch = PEERS[name](size), harness.synthetic_batch(0, 1, size, labelled=True)
    place(model, DEVICE)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if recipe.optimizer.name == "sgd":
        optimizer = torch.optim.SGD(parameters, 1e-4, momentum=0.9, weight_decay=5e-4, fused=True)
    else:
        optimizer = torch.optim.AdamW(parameters, 2e-5, fused=True)
    autocast = torch.autocast(DEVICE.type, torch.bfloat16, enabled=HAS_BF16)

    def step() -> None:
        optimizer.zero_grad()
        with autocast:
            losses = model.train()(*stock.as_lists(batch))
        torch.stack(list(losses.values())).sum().backward()
        torch.nn.utils.clip_grad_norm_(parameters, recipe.optimizer.clip)
        optimizer.step()

    @torch.no_grad()
    def predict() -> None:
        with autocast:
            model.eval()(stock.as_lists(batch)[0])

    return step if training else predict


def main() -> None:
    print(harness.describe_machine())
    print(f"{'':32}{'ours, s':>9}{'peer, s':>9}{'ratio':>7}{'peer tuned too':>16}")
    for name in sys.argv[1:] or PEERS:
        for work, training in (("step", True), ("predict", False)):
            with (
                contender(ours, name, training, tuned=training) as first,
                contender(peer, name, training, tuned=False) as second,
                contender(peer, name, training, tuned=True) as third,
            ):
                mine, plain, tuned = harness.alternating(
                    [first, second, third], harness.REPEATS + 2
                )
            ratios = f"{plain / mine:7.2f}{tuned / mine:16.2f}"
            print(f"{name:20}{work:12}{mine:9.3f}{plain:9.3f}{ratios}", flush=True)


if __name__ == "__main__":
    main()
