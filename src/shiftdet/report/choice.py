"""What `adapt` chose, and among which candidates."""

from dataclasses import dataclass
from typing import Literal

MEASURES = {
    "score": "label-free score",
    "midway": "label-free score in the trial",
    "held_out": "AP50 on the held-out labelled images",
}


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    terms: tuple[str, ...]
    status: Literal["finished", "stopped", "failed"]
    # When the trial ended, and every candidate had taken the same number of steps:
    midway: float | None = None  # the label-free score
    held_out: float | None = None  # AP50 on labelled target images that it had not seen
    midway_map50: float | None = None  # only reported
    step: int = 0  # of the weights that the scores below belong to
    score: float | None = None  # the label-free score, and its two parts
    restyled: float | None = None
    agreement: float | None = None
    map50: float | None = None  # only reported
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Choice:
    chosen: str
    entries: tuple[Entry, ...] = ()  # the fair source-only model first
    basis: Literal["score", "midway", "held_out"] = "score"  # the field of `Entry` that decided
    midway_step: int = 0
    held_out_images: int = 0
    trial_winner: str | None = None  # the candidate that `chosen` continues

    def reason(self) -> str:
        left_out = ("failed", "stopped") if self.basis == "score" else ("failed",)
        rivals = (entry for entry in self.entries if entry.status not in left_out)
        values = {e.name: v for e in rivals if (v := getattr(e, self.basis)) is not None}
        fair, leader = self.entries[0].name, max(values, key=lambda name: values[name])
        winner = self.trial_winner or self.chosen
        measure, own = MEASURES[self.basis], values[winner]
        if winner == fair:
            verb = "Kept" if self.chosen == fair else "Went on with"
            text = f"{verb} the source-only model. Its {measure} is {own:.1f}"
            text += ", and no adapted candidate beat that." if leader == fair else "."
        else:
            text = (
                f"Chose {winner}. Its {measure} is {own:.1f}, against {values[fair]:.1f} for "
                "the fair source-only model."
            )
        if leader != winner:
            text += (
                f" {leader} has {values[leader]:.1f}, but that lead is within noise, so the "
                "simpler model stays."
            )
        if winner != self.chosen:
            text += f" It then also learnt from its own labels of the target, as {self.chosen}."
        return text

    def at_equal_steps(self) -> str:
        """What adapting gained, where source-only or its rivals were stopped after the trial."""
        fair, *others = self.entries
        rivals = [e for e in others if e.midway_map50 is not None]
        rivals = [e for e in rivals if e.name == (self.trial_winner or self.chosen)] or rivals
        if self.basis == "score" or fair.midway_map50 is None or not rivals:
            return ""
        scores = ", ".join(f"{e.midway_map50:.1f} for {e.name}" for e in rivals)
        return (
            f"In the trial, after the same {self.midway_step:,} steps, AP50 on --val was {scores} "
            f"and {fair.midway_map50:.1f} for source-only."
        )
