"""Scoring a run as it trains, and saving the weights that it ends with."""

import json
from dataclasses import asdict, replace
from pathlib import Path

from safetensors.torch import load_file

from shiftdet.atomic import replacing
from shiftdet.data.dataset import Domains
from shiftdet.evaluation.metrics import Scores, score
from shiftdet.evaluation.predictions import Prediction
from shiftdet.training import checkpoints, weights
from shiftdet.training.monitoring import selection
from shiftdet.training.monitoring.calibration import calibrated
from shiftdet.training.monitoring.history import Row
from shiftdet.training.monitoring.target_score import score_on_target
from shiftdet.training.predictor import Predictor
from shiftdet.training.workers import Workers

SCORES_FILE = "scores.json"


class Evaluator:
    """Every worker calls each method but `prune`. They divide the images, each exactly once."""

    def __init__(
        self,
        predictor: Predictor,
        domains: Domains,
        folder: Path,
        workers: Workers,
        earlier: list[Row],
    ) -> None:
        self.predictor, self.domains = predictor, domains
        self.folder, self.workers = folder, workers
        self._settings = predictor.recipe.label_free
        self._scored = [row for row in earlier if selection.SCORE in row]
        self._found: list[Prediction] | None = None  # at the last evaluation

    def evaluate(self, step: int) -> Row:
        """Metrics for the history."""
        self._found = self._predict()
        scores = self.workers.gather(self._score())[0]
        row = {f"val/{k}": v for k, v in scores.summary().items()} if scores else {}
        if self._settings.use == "never":
            return row
        source, target = self.domains.source, self.domains.target
        assert target is not None
        found = score_on_target(self.predictor, source, target, self.workers, self._settings.images)
        row |= {f"target/{name}": value for name, value in found.items()}
        self._scored.append(row | {"step": step})
        if self._selected() == step and self.workers.is_first:
            path = selection.kept_weights(self.folder, step)
            path.parent.mkdir(exist_ok=True)
            self._save(path, step)
        return row

    def pause(self, step: int) -> None:
        if self.workers.is_first:
            (path := self.folder / selection.PAUSED_WEIGHTS).parent.mkdir(exist_ok=True)
            self._save(path, step)

    def prune(self) -> None:
        """Called once a checkpoint is safe, because a resume may need the weights before it."""
        steps = map(checkpoints.step_of, checkpoints.list_checkpoints(self.folder))
        selection.drop_other_weights(self.folder, self._scored, steps)

    def conclude(self) -> None:
        """Write the weights, with their thresholds, and their scores."""
        last = self.predictor.recipe.total_steps
        step = self._selected() or last
        if step != last:
            kept = load_file(selection.kept_weights(self.folder, step))
            self.predictor.detector.load_state_dict(kept)
        if step != last or self._found is None:
            self._found = self._predict()
        self.predictor = calibrated(self.predictor, self.domains, self.workers)
        scores = self._score(self.predictor.class_thresholds)
        if self.workers.is_first:
            self._save(self.folder / weights.FILE_NAME, step)
            with replacing(self.folder / SCORES_FILE) as file:
                file.write(json.dumps(scores and asdict(scores)).encode())

    def _selected(self) -> int | None:
        selects = self._settings.use == "select" and self._scored
        return selection.selected(self._scored)["step"] if selects else None

    def _save(self, path: Path, step: int) -> None:
        kind = "the moving average" if "average" in self.predictor.recipe.terms else "the detector"
        weights.save_weights(replace(self.predictor, origin=f"{kind} after step {step:,}"), path)

    def _predict(self) -> list[Prediction] | None:
        dataset, workers = self.domains.val, self.workers
        workers.agree_on_norms(self.predictor.detector)
        if dataset is None or not dataset.labelled:
            return None
        mine = self.predictor.predict(dataset, workers.shard(range(len(dataset))))
        return workers.unshard(list(mine))

    def _score(self, thresholds: tuple[float, ...] | None = None) -> Scores | None:
        """On the first worker alone."""
        if self._found is None or self.domains.val is None or not self.workers.is_first:
            return None
        return score(self.domains.val, self._found, thresholds)
