"""Domain-adaptive object detection. Each command is a function of the same name here."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "adapt",
    "check",
    "demo",
    "evaluate",
    "export",
    "predict",
    "reproduce",
    "train",
    "tune",
    "ui",
]

if TYPE_CHECKING:
    from shiftdet.experiments.adapting import adapt
    from shiftdet.experiments.checking import check
    from shiftdet.experiments.demo import demo
    from shiftdet.experiments.exporting import export
    from shiftdet.experiments.inference import evaluate, predict
    from shiftdet.experiments.reproduction import reproduce
    from shiftdet.experiments.store import ui
    from shiftdet.experiments.training import train
    from shiftdet.experiments.tuning import tune
else:
    # Imported on first use: torch, Ray and MLflow each take seconds to load.
    _MODULES = {
        "adapt": "adapting",
        "check": "checking",
        "demo": "demo",
        "evaluate": "inference",
        "export": "exporting",
        "predict": "inference",
        "reproduce": "reproduction",
        "train": "training",
        "tune": "tuning",
        "ui": "store",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from shiftdet.experiments.process import importing

        with importing():
            return getattr(import_module(f"shiftdet.experiments.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
