"""What SGFF and SAFE add to their baseline's `full` step, with 256 nodes in each domain.

    python benchmarks/csda.py

Unfilled nodes are masked and not dropped, so every step pays for all 256.
"""

import harness

from shiftdet.training.recipe_files import load_recipe

CSDA_TERMS = ("nodes", "sgff", "safe")


def time_model(name: str) -> list[float]:
    overrides = {"detector.backbone.pretrained": False, "nodes.count": 256}
    csda = load_recipe(name, "full", overrides)
    terms = [term for term in csda.terms if term not in CSDA_TERMS]
    baseline = load_recipe(name, "full", {"detector.backbone.pretrained": False, "terms": terms})
    return harness.alternating([harness.our_step(recipe) for recipe in (baseline, csda)])


def main() -> None:
    print(harness.describe_machine())
    for name in ("csda_rcnn", "csda_fcos"):
        baseline, csda = harness.in_new_process(time_model, name, tuned=True)
        added = f"{csda / baseline - 1:+.1%}"
        print(f"{name}: baseline {baseline:.2f} s, with both {csda:.2f} s, {added}", flush=True)


if __name__ == "__main__":
    main()
