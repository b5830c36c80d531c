"""A loss term that misbehaves on request, defined outside the package as a user's would be."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from shiftdet.adaptation.term import Losses, Term, TermSettings
from shiftdet.errors import ShiftdetError


def faulty_term():
    """Local classes are pickled by value, like those of a script; workers cannot import them."""

    class Faulty(Term):
        def __init__(self, settings):
            super().__init__()
            self.settings = settings

        def forward(self, seen):
            last_rank = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
            log = Path(self.settings.log)
            if last_rank and seen.progress >= 0.5:
                if self.settings.fault == "mistake":
                    with log.open("a") as file:
                        file.write("raised\n")
                    raise ShiftdetError("Something [b]the user[/b] can put right.")
                if self.settings.fault == "death" and not log.exists():
                    log.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
            return Losses(figures={"faulty": torch.ones(())})

    @dataclass(frozen=True, kw_only=True)
    class FaultySettings(TermSettings):
        fault: str = "none"
        log: str = ""

        def build(self, detector):
            return Faulty(self)

    return FaultySettings
