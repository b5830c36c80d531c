"""The plan for data of many kinds, and one planned run from end to end."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from commands import assert_same_weights
from PIL import Image

import shiftdet
from shiftdet.commands.adapt import model_selection, rules
from shiftdet.commands.adapt.candidates import Request
from shiftdet.commands.adapt.measuring import measure
from shiftdet.commands.adapt.planner import Planner
from shiftdet.commands.adapt.sizing import choose_sizing
from shiftdet.data.dataset import Dataset, Domains, Objects, build_table
from shiftdet.errors import Diverged, ShiftdetError
from shiftdet.evaluation.predictions import Prediction
from shiftdet.experiments.launch import scheduling, timing
from shiftdet.experiments.launch.cluster import Capacity, Nodes
from shiftdet.training.monitoring.history import read_history
from shiftdet.training.predictor import Predictor
from shiftdet.training.recipe_files import load_recipe

TINY = {"detector.backbone": {"name": "test_resnet", "pretrained": False}}
TINY |= {"input.size": 64, "batch.images": 4, "label_free.images": 8}
SELF_TRAINED = TINY | {"pseudo_labels.start": 0.7}  # which so short a run otherwise is not
FLIPLESS = {"input.flip": False}


@pytest.fixture
def domains_of(tmp_path):
    """Labels alone, over one small picture: each image has one object of each of the `sides`."""

    def build(sizes, sides, images=200, colour="red", grow=False):
        Image.new("RGB", (8, 8), colour).save(tmp_path / "a.png")
        shapes = np.array(sizes * images, np.int32)[:images]
        owners, labels = np.divmod(np.arange(images * len(sides)), len(sides))
        far = np.array(sides, np.float32)[labels] * (shapes[owners, 0] / sizes[0][0]) ** grow
        boxes = np.stack([0 * far, 0 * far, far, far], axis=1).astype(np.float32)
        objects = Objects(boxes, labels, np.zeros(len(far), bool), far.astype(float) ** 2)
        table = build_table(["a.png"] * images, shapes, owners, objects)
        data = Dataset(table, tuple(map(str, range(len(sides)))), True, root=tmp_path)
        return Domains(data, data.without_labels(), None)

    return build


def planned(domains, tier=0, settings=None):
    request = Request(settings=settings or {})
    planner = Planner(request, domains, Capacity((Nodes(2, 0),)), 1, 0, lambda: None)
    return request.fair(rules.settings_of(planner._decide(rules.TIERS[tier])))


def test_a_crop_holds_a_long_thin_object(domains_of):
    domains = domains_of([(1000, 1000)], [20, 20, 40])
    objects = domains.source.all_objects
    boxes = objects.boxes.copy()
    boxes[objects.labels == 2, 2] = 600
    source = domains.source.with_objects(domains.source.owners, replace(objects, boxes=boxes))
    settings = planned(replace(domains, source=source)).input
    assert settings.crop >= 600 * settings.scale > rules.USUAL_LARGEST_CROP


def test_the_users_size_or_detector_wins_and_the_rest_is_still_planned(domains_of):
    domains = domains_of([(1000, 1000)], [20])
    assert planned(domains, 0, {"input.size": 2000}).input.resized_shape(1000, 1000) == (2000, 2000)
    other = planned(domains, 0, {"detector.type": "faster_rcnn"})
    assert (other.detector.type, other.input.size, other.input.crop) == ("faster_rcnn", 800, 0)


def test_small_objects_in_huge_images_keep_their_pixels_and_get_crops(domains_of):
    domains = domains_of([(6000, 6000)], [20, 20], images=30)
    settings = planned(domains, tier=1).input
    assert (settings.scale, settings.crop, settings.tile) == (1, 96, rules.TILE)
    batch = rules.plan_batch(settings, domains, {"CPU": 2}, 1).settings
    assert (batch["batch"]["images"], batch["input.crops_per_image"]) == (33, 16)


def test_one_medium_object_an_image_keeps_whole_small_images(domains_of):
    recipe = planned(domains_of([(1500, 2000)], [400]), tier=1)
    assert (recipe.input.size, recipe.input.scale, recipe.input.crop) == (256, 0, 0)
    assert recipe.detector.backbone.taps == ("layer2", "layer3")


@pytest.mark.parametrize(
    ("sides", "scale", "taps"),
    [
        ([3], 2, ("layer1", "layer2", "layer3")),  # enlarged, and seen at stride 4
        ([6, 20, 300], 1, ("layer1", "layer2", "layer3", "layer4")),
    ],
)
def test_the_levels_cover_the_objects(domains_of, sides, scale, taps):
    recipe = planned(domains_of([(800, 800)], sides))
    assert (recipe.input.scale, recipe.detector.backbone.taps) == (scale, taps)
    assert recipe.detector.levels == len(taps)


def test_many_classes_get_more_detail(domains_of):
    few, many = (planned(domains_of([(2000, 2000)], [80] * n)).input.scale for n in (3, 100))
    assert many == pytest.approx(1.5 * few)


@pytest.mark.parametrize("grow", [False, True])
def test_images_of_mixed_sizes_are_resized_as_their_objects_suggest(domains_of, grow):
    settings = planned(domains_of([(1000, 1000), (3000, 3000)], [20], grow=grow)).input
    small, large = (settings.resized_shape(side, side)[0] for side in (1000, 3000))
    assert large == (small if grow else 3 * small)


@pytest.mark.parametrize(("colour", "inverted"), [("grey", rules.INVERTED), ("red", None)])
def test_only_a_colourless_target_brings_negatives(domains_of, colour, inverted):
    data = measure(domains_of([(500, 500)], [20], colour=colour))
    assert rules.plan_augmentation(data).settings.get("strong.invert") == inverted


def plan_on(monkeypatch, domains, nodes, minutes, pixels_a_second):
    """The planner's arithmetic, on hardware of a stated speed."""

    def time_on_ray(runs, resources):
        recipe = runs[0].recipe
        pixels = recipe.batch.images * recipe.input.training_pixels(*domains.source.size(0))
        step = recipe.micro_batches * pixels / pixels_a_second
        return [timing.Timing(step * slower, 0.01, 0) for slower in (1, 1.5)[: len(runs)]]

    monkeypatch.setattr(timing, "time_on_ray", time_on_ray)
    monkeypatch.setattr("shiftdet.commands.adapt.planner.fetch_pretrained", lambda recipes: None)
    monkeypatch.setattr("shiftdet.commands.adapt.planner.time.monotonic", lambda: 0)
    workers, request = max(nodes.gpus, 1), Request(minutes=minutes)
    return Planner(request, domains, Capacity((nodes,)), workers, 0, lambda: None).plan().recipe


def test_a_larger_budget_buys_detail_and_then_a_larger_network(domains_of, monkeypatch):
    small, large = domains_of([(1000, 1000)], [25]), domains_of([(1000, 1000)], [250])
    short, long = (plan_on(monkeypatch, small, Nodes(2, 0), n, 2.5e6) for n in (5, 20))
    assert short.input.scale < long.input.scale and long.steps > 4 * short.steps
    assert 0.8 * 1200 < 1.15 * long.steps * long.batch.images * 96**2 / 2.5e6 < 1200
    on_cards = plan_on(monkeypatch, small, Nodes(32, 4), 20, 5e7)
    assert (on_cards.detector.backbone.name, on_cards.micro_batches) == ("resnet50.tv_in1k", 4)
    assert plan_on(monkeypatch, large, Nodes(32, 4), 20, 5e7).detector.backbone.type == "vit"


@pytest.mark.parametrize(("images", "labelling"), [(200, 200 * 3.25 * 0.01), (20_000, 72)])
def test_self_training_is_paid_for(domains_of, monkeypatch, images, labelling):
    recipe = plan_on(monkeypatch, domains_of([(1000, 1000)], [250], images), Nodes(2, 0), 20, 2.5e6)
    step = recipe.batch.images * recipe.input.size**2 / 2.5e6
    # The trial adds 15%, and the last 30% of the steps take 1.5 times as long.
    training = (1.15 + 0.3 * 0.5) * step * recipe.steps
    closing, scoring = 15, 0.01 * 128 * 13
    assert training + labelling + closing + scoring == pytest.approx(0.95 * 1200, abs=1)


def test_a_short_run_spends_the_time_of_self_training_on_steps(domains_of, monkeypatch):
    recipe = plan_on(monkeypatch, domains_of([(1000, 1000)], [250]), Nodes(2, 0), 2, 2.5e6)
    assert not Request().sequels(recipe) and Request().sequels(replace(recipe, steps=1000))
    training = 1.15 * recipe.steps * recipe.batch.images * recipe.input.size**2 / 2.5e6
    closing, scoring = 15, 0.01 * recipe.label_free.images * 13
    assert training + closing + scoring == pytest.approx(0.95 * 120, abs=1)


def test_a_useless_budget_is_refused_with_the_smallest_that_will_do(domains_of, monkeypatch):
    domains = domains_of([(1000, 1000)], [25])
    with pytest.raises(ShiftdetError, match="will do is --minutes 3"):
        plan_on(monkeypatch, domains, Nodes(2, 0), 1, 1e6)
    assert plan_on(monkeypatch, domains, Nodes(2, 0), 3, 1e6).steps >= 300


class SeesOneSize(Predictor):
    """Finds the target's objects only where its images keep this short side."""

    def predict(self, dataset, indices):
        score = (
            0.9 if min(self.recipe.input.resized_shape(*dataset.size(0))) == self.origin else 0.2
        )
        return [Prediction(np.zeros((1, 4)), np.array([score]), np.array([0])) for _ in indices]


@pytest.mark.parametrize(("right_side", "by_factor"), [(4000, True), (1000, False)])
def test_a_trial_tells_more_ground_from_more_pixels(domains_of, right_side, by_factor):
    domains, target = domains_of([(1000, 1000)], [9]), domains_of([(4000, 4000)], [9]).target
    predictor = SeesOneSize(None, planned(domains), ("0",), torch.device("cpu"), right_side)
    assert bool(choose_sizing(predictor, domains.source, target).scale) == by_factor


def test_a_winner_that_fails_later_gives_way(shared_ray, tiny_scenes, tmp_path, monkeypatch):
    def run_queue(queue, *arguments):
        if queue.runs[0].recipe.name.startswith("steered") and queue.runs[0].until is None:
            return queue.ended(queue.runs[0], Diverged("loss/box became nan"))
        return scheduling.run_queue(queue, *arguments)

    monkeypatch.setattr(model_selection, "run_queue", run_queue)
    monkeypatch.setattr(model_selection, "simplest_near_the_best", lambda s, *_: max(s))
    monkeypatch.setattr(model_selection, "COLLAPSE", -101)  # so any self-training has collapsed
    data = {"source": tiny_scenes.source, "target": tiny_scenes.target, "out": tmp_path}
    result = shiftdet.adapt(**data, steps=8, settings=SELF_TRAINED)
    errors = {entry.name: entry.error for entry in result.choice.entries}
    assert result.choice.chosen == "source_only_dense" and result.choice.reason().startswith("Kept")
    assert "nan" in errors["steered_self_trained_dense"] and "nan" in errors["steered_dense"]
    assert "score fell" in errors["self_trained_dense"]
    monkeypatch.setattr(model_selection, "COLLAPSE", 101)

    # The result as --init, by a relative path, is planned once and resumes with that plan.
    monkeypatch.chdir(tmp_path.parent)
    data |= {"out": f"{tmp_path}-next", "init": tmp_path.name, "steps": 8}
    monkeypatch.setattr(
        rules, "plan_augmentation", lambda data: rules.Decision("", "", "", FLIPLESS)
    )
    first = shiftdet.adapt(**data, settings={"batch.images": 2, "label_free.images": 8})
    assert shiftdet.adapt(**data, settings={"batch.images": 2, "label_free.images": 8}) == first


def test_a_planned_run_resumes_with_its_plan_and_learns_from_every_label(
    shared_ray, tiny_scenes, tmp_path, monkeypatch
):
    monkeypatch.setattr(model_selection, "LEAST_LABELLED", 8)
    data = {"source": tiny_scenes.source, "target": tiny_scenes.target / "images"}
    data |= {"labelled": tiny_scenes.target, "val": tiny_scenes.target_val}
    options = data | {"steps": 20, "settings": SELF_TRAINED, "out": tmp_path / "run"}
    plan = shiftdet.adapt(**options, dry_run=True)
    assert not options["out"].exists() and any("whole images" in line for line in plan.reasons)

    result = shiftdet.adapt(**options)
    assert load_recipe(result.folder / "plan.yaml") == plan.recipe
    assert sorted(entry.status for entry in result.choice.entries) == ["finished", *["stopped"] * 2]
    assert "self_trained" in result.choice.chosen and result.baseline is None
    assert ["loss/pseudo_class" in row for row in read_history(result.folder)].index(True) == 14
    assert result.choice.held_out_images == 4 and "same 6 steps" in result.choice.at_equal_steps()
    assert [row["step"] for row in read_history(result.folder)] == list(range(1, 21))
    metrics = json.loads((result.folder / "metrics.json").read_text())
    assert (metrics["used_target_labels"], metrics["target_labels"]["images"]) == (True, 16)

    # As after a kill in the last stage, with rules that would now plan otherwise.
    killed = shutil.copytree(result.folder, tmp_path / "killed")
    shutil.rmtree(killed / "last_stage")
    for name in ("metrics.json", "model.safetensors", "scores.json", "choice.json"):
        (killed / name).unlink()
    monkeypatch.setattr(rules, "STRIDE_32_ABOVE", 0)
    assert replace(shiftdet.adapt(**options | {"out": killed}), folder=result.folder) == result
    assert_same_weights(killed, result.folder)
    with pytest.raises(ShiftdetError, match="different run"):
        shiftdet.adapt(**options | {"steps": None})
