"""The results of a sweep's trials, and their means over seeds."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal


@dataclass(frozen=True)
class TrialResult:
    """One trial. `settings` maps the swept dotted keys to values and does not hold the seed."""

    name: str
    settings: dict[str, Any]
    seed: int
    status: Literal["finished", "stopped", "failed"]
    score: float | None  # higher is better
    step: int
    error: str | None = None


@dataclass(frozen=True)
class Candidate:
    """One choice of settings, and the score of each trial that finished with it."""

    settings: dict[str, Any]
    scores: list[float]

    @property
    def mean(self) -> float:
        return fmean(self.scores)


def scored(trials: Sequence[TrialResult], status: str) -> list[tuple[TrialResult, float]]:
    """The trials with that status and a usable score, each with its score."""
    return [
        (trial, trial.score)
        for trial in trials
        if trial.status == status and trial.score is not None and math.isfinite(trial.score)
    ]


def ranked_candidates(trials: Sequence[TrialResult]) -> list[Candidate]:
    """Most finished seeds first, since those that stop or fail are the bad ones; then best mean."""
    candidates: dict[str, Candidate] = {}
    for trial, score in scored(trials, "finished"):
        key = json.dumps(trial.settings, sort_keys=True)
        candidates.setdefault(key, Candidate(trial.settings, [])).scores.append(score)
    return sorted(
        candidates.values(), key=lambda candidate: (-len(candidate.scores), -candidate.mean)
    )


def show_value(value: Any) -> str:
    """A setting's value, short enough for a table or an axis."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
