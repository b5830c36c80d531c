"""What `adapt` chose, and among which candidates."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    terms: tuple[str, ...]
    status: Literal["finished", "stopped", "failed"]
    step: int = 0  # of the weights that the figures below belong to
    midway: float | None = None  # the label-free score when the poor candidates were stopped
    score: float | None = None  # the label-free score, and its two parts
    restyled: float | None = None
    agreement: float | None = None
    map50: float | None = None  # only reported
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Choice:
    chosen: str
    entries: tuple[Entry, ...]  # the fair source-only model first

    def reason(self) -> str:
        fair, (best,) = self.entries[0], [e for e in self.entries if e.name == self.chosen]
        if best is fair:
            return (
                f"Kept the source-only model: no adapted candidate beat its label-free score of "
                f"{fair.score:.1f}."
            )
        return (
            f"Chose {best.name}. Its label-free score on the target is the highest: "
            f"{best.score:.1f}, against {fair.score:.1f} for the fair source-only model."
        )
