"""Bar charts of ratios, in which a loss has a colour of its own."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
from matplotlib.figure import Figure

WIN, LOSS = "#2a7fb8", "#d9822b"


class Panel(NamedTuple):
    title: str
    ratios: dict[str, float]
    against_limit: bool
    """Nothing beats a limit, so a ratio below 1 is no loss there."""


def draw(panels: list[Panel], path: Path) -> None:
    height = 1 + 0.22 * max(len(panel.ratios) for panel in panels)
    figure = Figure(figsize=(min(13, 5.5 * len(panels)), height), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        ratios = list(panel.ratios.values())
        colours = [WIN if ratio >= 1 or panel.against_limit else LOSS for ratio in ratios]
        bars = axes.barh(list(panel.ratios), ratios, color=colours)
        axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
        axes.axvline(1, color="black", linewidth=1)
        axes.set_title(panel.title, fontsize="medium")
        axes.set_xlabel(f"{'the limit' if panel.against_limit else 'fastest peer'} / moekit's time")
        axes.invert_yaxis()
        axes.margins(y=0.01)
        axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same figures give the same file.
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "moekit"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
