"""Figures of an error analysis."""

from collections import Counter

import numpy as np
from matplotlib.figure import Figure

from shiftdet.evaluation.errors import ErrorAnalysis
from shiftdet.report.plots.style import COLOURS, DPI, panels, paper_style

MOST_CLASSES = 12  # in the confusion matrix; the JSON has all
LONGEST_NAME = 16


@paper_style()
def error_figures(analysis: ErrorAnalysis | None) -> dict[str, Figure | None]:
    return {
        "precision_recall": _curves(analysis) if analysis else None,
        "confusion": _confusion(analysis) if analysis else None,
    }


def _curves(analysis: ErrorAnalysis) -> Figure:
    """The commonest classes in colour, and any others in grey."""
    figure, (panel,) = panels(1, size=(5.4, 3.6))
    names, lines = sorted(analysis.curves, key=lambda name: -analysis.objects[name]), []
    for name in names[len(COLOURS) :]:
        panel.plot(analysis.curves[name], color="#d1d5db", linewidth=0.8)
    for name, colour in zip(names, COLOURS, strict=False):
        lines += panel.plot(analysis.curves[name], color=colour, clip_on=False)
        point = analysis.per_class_recall[name], analysis.per_class_precision[name]
        panel.plot(*np.array(point, float), "o", color=colour, markersize=6, clip_on=False)
    panel.set(title="Precision and recall", xlabel="Recall", ylabel="Precision")
    panel.set(xlim=(0, 100), ylim=(0, 100))
    left, bottom, width, height = panel.get_position().bounds
    panel.set_position((left, bottom, 0.7 * width, height))
    labels = [_short(name) for name in names[: len(lines)]]
    panel.legend(lines, labels, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def _confusion(analysis: ErrorAnalysis) -> Figure:
    """Of many classes, those with the most errors."""
    wrong: Counter[str] = Counter(dict.fromkeys(analysis.objects, 0))
    for cell in analysis.confusion:
        if cell["true"] != cell["detected"]:
            wrong.update({cell[key]: cell["count"] for key in ("true", "detected") if cell[key]})
    shown = dict(wrong.most_common(MOST_CLASSES))
    names = [name for name in analysis.objects if name in shown]
    places = {name: place for place, name in enumerate([*names, None])}
    counts = np.zeros((len(places), len(places)), int)
    for cell in analysis.confusion:
        if cell["true"] in places and cell["detected"] in places:
            counts[places[cell["true"]], places[cell["detected"]]] = cell["count"]
    side = max(3.6, 1.6 + 0.42 * len(places))
    figure = Figure(figsize=(side + 0.4, side), dpi=DPI, layout="constrained")
    panel = figure.add_subplot()
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    panel.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for row, column in np.argwhere(counts).tolist():
        colour = "white" if fractions[row, column] > 0.55 else "black"
        panel.text(column, row, f"{counts[row, column]:,}", ha="center", va="center", color=colour)
    labels = [*map(_short, names), "(nothing)"]
    panel.set_xticks(range(len(labels)), labels, rotation=35, ha="right", rotation_mode="anchor")
    panel.set_yticks(range(len(labels)), labels)
    some = f", {len(names)} worst of {len(wrong)} classes" if len(names) < len(wrong) else ""
    panel.set(title=f"Confusion{some}", xlabel="Detected as", ylabel="True class")
    panel.grid(visible=False)
    return figure


def _short(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= LONGEST_NAME else name[: LONGEST_NAME - 1] + "…"
