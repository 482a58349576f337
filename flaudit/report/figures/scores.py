"""The figures of an evaluation."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase

from flaudit.evaluation.curves import MAX_EXAMPLES, Curve
from flaudit.findings.schema import Metric
from flaudit.report.blocks import Paragraph
from flaudit.report.figures.canvas import BLUE, GREY, RED, Chart, Panel, over_rounds


def metric_bars(metrics: Sequence[Metric]) -> Panel:
    """Return a bar for each metric, with each value after the repair under its value before."""
    if not metrics:
        return Paragraph("There is no chart of metrics, because nothing could be measured.")
    values = {metric.name: metric.value for metric in metrics}
    stems = list(dict.fromkeys(name.removesuffix("_before").removesuffix("_after") for name in values))
    names = [stem + end for stem in stems for end in ("", "_before", "_after") if stem + end in values]

    def draw(figure: FigureBase) -> None:
        axes = figure.add_subplot()
        colours = [GREY if name.endswith("_before") else BLUE for name in names]
        bars = axes.barh([name.replace("_", " ") for name in names], [values[name] for name in names], color=colours)
        axes.bar_label(bars, fmt="%.3f", padding=3)
        axes.set_xlim(right=1.08 * max(1, *values.values()))
        axes.invert_yaxis()

    return Chart(
        "Metrics", "Before is the released model, and after is the repaired one.", 0.4 + 0.2 * len(names), draw
    )


def curves(runs: Mapping[str, tuple[Curve, Sequence[int]]], title: str = "Accuracy and attack success") -> Chart:
    """Return each named run's curve with its true attack rounds, up to three in a row."""
    columns = len(runs) if len(runs) <= 3 else 2 if len(runs) == 4 else 3
    rows = -(-len(runs) // columns)

    def draw(figure: FigureBase) -> None:
        for at, (name, (curve, shots)) in enumerate(runs.items(), 1):
            axes = figure.add_subplot(rows, columns, at, title=name, ylim=(-2, 102))
            _draw_curve(over_rounds(axes, [range(shot, shot + 1) for shot in shots]), curve)
            if at == 1:
                axes.set_ylabel("%")
                axes.legend(loc="center left")

    caption = f"Each global model on up to {MAX_EXAMPLES:,} test examples."
    return Chart(
        title, caption + " True attack rounds are red." * any(run[1] for run in runs.values()), 2.0 * rows, draw
    )


def _draw_curve(axes: Axes, curve: Curve) -> None:
    axes.plot(curve.rounds, 100 * np.array(curve.accuracy), color=BLUE, label="Accuracy")
    if None not in curve.success:
        axes.plot(curve.rounds, 100 * np.array(curve.success), "--", color=RED, label="Attack success")
