"""Where suspects stand among the other clients, and among the calibration's ordinary errors."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import FigureBase

from flaudit.report.figures.canvas import BLUE, GREY, INK, RED, Chart
from flaudit.report.figures.lettering import name_rows
from flaudit.report.yardstick import Yardstick

_BINS = 40


def standing(
    title: str, suspects: Mapping[str, float], others: Sequence[float], yardstick: Yardstick, note: str, *, rest: str
) -> Chart:
    """Return a row for each suspect's score, one named `rest` for the others', and one for the errors'."""
    rows, (errors, threshold) = [*suspects, *[rest] * bool(others)], yardstick
    middle = len(rows) + 0.5

    def draw(figure: FigureBase) -> None:
        axes = figure.add_subplot(
            xlabel="Score (logarithmic beyond 1)", ylim=(len(rows) + 2 * bool(errors) - 0.4, -0.7)
        )
        axes.set_xscale("symlog", linthresh=1, linscale=0.5)
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.plot(list(suspects.values()), range(len(suspects)), "D", color=RED, markersize=6)
        # Dots that would coincide are drawn once, which keeps the page small for any number of clients.
        dots = sorted({float(f"{score:.2g}") for score in others})
        axes.plot(dots, [len(suspects)] * len(dots), "o", color=GREY, markersize=5, alpha=0.75)
        if errors:
            scale = axes.xaxis.get_transform()
            counts, edges = np.histogram(scale.transform(np.array(errors)), _BINS)
            heights = 0.8 * np.sqrt(counts / counts.max())  # The root keeps the thin tail in sight.
            axes.stairs(
                middle + heights, scale.inverted().transform(edges), baseline=middle - heights, fill=True, color=BLUE
            )
        if threshold is not None:
            axes.axvline(threshold, color=INK, linestyle="--", linewidth=0.9)
            axes.annotate("Threshold", (threshold, 1), xycoords=("data", "axes fraction"), ha="center", va="bottom")
        name_rows(axes, {**dict(enumerate(rows)), **({middle: "Ordinary errors"} if errors else {})})
        axes.grid(axis="y", color="#d9dee5")
        axes.set_axisbelow(True)

    if errors:
        note += (
            f" Blue is the spread of the highest score in each of {len(errors):,} ordinary errors of simulated runs."
        )
    return Chart(title, note.strip(), 0.85 + 0.22 * (len(rows) + 2 * bool(errors)), draw)
