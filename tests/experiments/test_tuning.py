import csv
import json
import os

import pytest
from commands import (
    assert_quiet,
    data_options,
    mlflow_curve,
    mlflow_run,
    mlflow_runs,
    run,
    snapshot,
    started,
    wait_until,
)
from layouts import write_benchmarks

import shiftdet
from shiftdet.commands.tune.command import show_sweep
from shiftdet.errors import ShiftdetError
from shiftdet.training.monitoring.history import read_history
from shiftdet.training.recipe_files import load_recipe


@pytest.fixture
def tune(tiny_scenes, tmp_path):
    def call(space, **options):
        (tmp_path / "space.yaml").write_text(space)
        data = {"source": tiny_scenes.source, "target": tiny_scenes.target}
        data |= {"val": tiny_scenes.source_val, "out": tmp_path / "sweep", "preset": "smoke"}
        return shiftdet.tune(tmp_path / "space.yaml", **data | options)

    return call


@pytest.mark.parametrize(("workers", "seeds"), [(1, 2), pytest.param(2, 1, marks=pytest.mark.slow)])
def test_a_failed_trial_is_recorded_and_the_rest_go_on(
    shared_ray, tune, faulty_model, workers, seeds
):
    space = "sweep: {faulty.fault: [mistake, none]}"
    sweep = tune(space, model=faulty_model, steps=4, workers=workers, seeds=seeds)

    assert [trial.status for trial in sweep.trials] == ["failed"] * seeds + ["finished"] * seeds
    assert sweep.trials[0].error == "Something [b]the user[/b] can put right."
    assert sweep.best_settings == {"faulty.fault": "none"}
    assert load_recipe(sweep.best_recipe, None, {}) == load_recipe(
        faulty_model, "smoke", {"steps": 4}
    )
    parent = mlflow_run(sweep.folder)
    assert (parent.info.status, parent.data.tags["used_target_labels"]) == ("FINISHED", "True")
    assert parent.data.tags["winner"] == "faulty.fault=none"
    for trial in sweep.trials:
        child = mlflow_run(sweep.folder / "trials" / trial.name)
        assert child.info.status == trial.status.upper()
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert child.data.tags["chosen"] == str(trial.status == "finished")
        assert child.data.params["seed"] == str(trial.seed)
        assert child.data.params["world_size"] == str(workers)
        assert child.data.metrics.get("map50") == trial.score
    table = (sweep.folder / "trials.csv").read_text()
    if seeds > 1:  # a later call with fewer seeds keeps the others' rows, the failed one too
        assert tune(space, model=faulty_model, steps=4, seeds=1).trials == sweep.trials
        assert (sweep.folder / "trials.csv").read_text() == table
    with pytest.raises(ShiftdetError, match="different run"):
        tune("sweep: {faulty.fault: [none]}", model=faulty_model, steps=4)


@pytest.mark.slow
def test_asha_stops_a_poor_trial_by_the_scores_of_an_earlier_command(shared_ray, tune):
    space = "sweep: {optimizer.lr: {low: 1e-9, high: 2e-9}}\nearly_stopping: true\nsamples: "
    options = {"model": "source_only_fcos", "steps": 60, "settings": {"evaluations": 8}}
    first = tune(space + "1", **options)
    history = first.folder / "trials" / "000-seed0" / "history.jsonl"
    rows = [
        row | {"val/map50": 99.0} if "val/map50" in row else row
        for row in read_history(history.parent)
    ]
    history.write_text("".join(json.dumps(row) + "\n" for row in rows))

    second = tune(space + "3", **options)
    assert second.trials[0] == first.trials[0]
    assert [trial.status for trial in second.trials] == ["finished", "stopped", "stopped"]
    assert all(trial.step < 60 for trial in second.trials[1:])
    assert len({trial.settings["optimizer.lr"] for trial in second.trials}) == 3
    assert second.best_settings == first.best_settings
    assert mlflow_run(second.folder / "trials" / "001-seed0").info.status == "KILLED"


def test_a_killed_sweep_resumes_and_repeats_no_finished_trial(tiny_scenes, tmp_path):
    out = tmp_path / "sweep"
    command = ["tune", "beta", *data_options(tiny_scenes), "--out", out]
    command += ["--preset", "smoke", "--steps", 3]

    def finished():
        return [path.parent for path in out.glob("trials/*/metrics.json")]

    with started(*command) as process:
        at_once = min(2, len(os.sched_getaffinity(0)))
        wait_until(
            lambda: len([*out.glob("trials/*/run.json")]) - len(finished()) >= at_once, process
        )
        wait_until(lambda: len(finished()) >= 2, process)
        process.kill()
        process.wait()
        wait_until(lambda: all(logged.info.status != "RUNNING" for logged in mlflow_runs(out)))
        before = {folder: snapshot(folder) for folder in finished()}
    assert len(before) < 7

    output, errors = run(*command)
    assert f"{min(2, len(os.sched_getaffinity(0)), 7 - len(before))} at a time" in errors
    assert {folder: snapshot(folder) for folder in before} == before
    with (out / "trials.csv").open() as file:
        rows = [(float(row["safe.beta"]), row["status"]) for row in csv.DictReader(file)]
    assert rows == [(beta, "finished") for beta in (5, 10, 15, 20, 25, 30, 40)]
    for folder in finished():
        assert mlflow_run(folder).info.status == "FINISHED"
        assert [step for step, _ in mlflow_curve(folder, "loss/total")] == [1, 2, 3]
    assert mlflow_run(out).info.status == "FINISHED"
    assert "target labels" in (out / "report.html").read_text()
    assert_quiet(errors + output)
    assert output.count("Trial ") == 2  # the header and the winner's line, and none of Tune's

    # A trial is an ordinary run folder, and the best recipe is the one that it trained.
    best = json.loads((out / "metrics.json").read_text())["best_settings"]["safe.beta"]
    trial = out / "trials" / f"{[beta for beta, _ in rows].index(best):03}-seed0"
    data = {
        "source": tiny_scenes.source,
        "target": tiny_scenes.target,
        "val": tiny_scenes.target_val,
    }
    untouched = snapshot(trial)
    shiftdet.train(out / "best_recipe.yaml", **data, out=trial)
    assert snapshot(trial) == untouched


def test_without_labels_a_sweep_ranks_by_the_label_free_score(shared_ray, tune):
    sweep = tune(
        "sweep: {optimizer.lr: [1e-9, 0.002]}", model="source_only_fcos", steps=40, val=None
    )
    assert not sweep.used_target_labels and float(sweep.best_settings["optimizer.lr"]) == 0.002
    for trial in sweep.trials:
        assert trial.score == read_history(sweep.folder / "trials" / trial.name)[-1]["target/score"]
    assert json.loads((sweep.folder / "metrics.json").read_text())["map50"] is None
    assert "no target labels" in (sweep.folder / "report.html").read_text()
    with pytest.raises(ShiftdetError, match="--target"):
        tune("sweep: {steps: [1]}", model="source_only_fcos", val=None, target=None)


def test_a_scenario_brings_its_data_its_settings_and_its_metric(shared_ray, tmp_path, capsys):
    (tmp_path / "space.yaml").write_text("model: swda\nsweep: {optimizer.lr: [0.0020001]}")
    options = {"scenario": "sim10k_to_cityscapes", "data_root": write_benchmarks(tmp_path / "data")}
    options |= {"out": tmp_path / "out", "preset": "smoke", "steps": 2}
    cost = shiftdet.tune(tmp_path / "space.yaml", **options, seeds=3, dry_run=True)
    assert (len(cost.ends), cost.steps) == (3, 6) and not (tmp_path / "out").exists()

    sweep = shiftdet.tune(tmp_path / "space.yaml", **options)
    recipe = load_recipe(sweep.best_recipe)
    assert (recipe.data.classes, recipe.terms["strong_weak"].weight) == (["car"], 0.1)
    assert json.loads((sweep.folder / "metrics.json").read_text())["voc07_map50"] is not None
    show_sweep(sweep)
    printed = capsys.readouterr().out
    assert "VOC07 AP50" in printed and "optimizer.lr=0.0020001" in printed
    assert "Trial 000-seed0 scored" in printed
