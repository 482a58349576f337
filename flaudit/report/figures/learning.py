"""How a recommender learned: client loss, Recall@20 and MRR@20 by round."""

from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator, PercentFormatter

from flaudit.evaluation.performance import SPOT_CHECK
from flaudit.findings import Findings
from flaudit.findings.schema import Learning, Metric
from flaudit.report.figures.canvas import BLUE, GREY, Chart

_PANELS = {"loss": "(a) Mean client loss", "recall": "(b) Recall@20", "mrr": "(c) MRR@20"}


def learning_chart(findings: Findings) -> Chart:
    """Return the three panels, from the findings of `evaluate(..., by_round=True)`."""
    caption = f"The loss is what the clients reported. Both metrics are of up to {SPOT_CHECK:,} test examples."
    return Chart("Learning by round", caption, 2.4, lambda figure: _draw(figure, findings))


def _draw(figure: FigureBase, findings: Findings) -> None:
    """Draw the panels side by side, with the counting baseline as a dashed line."""
    curve, metrics = findings.of(Learning), {metric.name: metric.value for metric in findings.of(Metric)}
    for axes, (field, title) in zip(figure.subplots(1, len(_PANELS), sharex=True), _PANELS.items(), strict=True):
        axes.set(title=title, xlabel="Round")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        points = {point.round: value for point in curve if (value := getattr(point, field)) is not None}
        axes.plot(list(points), list(points.values()), ".-", color=BLUE, linewidth=1.4, markersize=3)
        if not points:
            axes.text(0.5, 0.5, "Not in the log", ha="center", transform=axes.transAxes)
        if (baseline := metrics.get(f"baseline_{field}@20")) is not None:
            axes.axhline(baseline, color=GREY, linestyle="--", linewidth=1, label="Counting baseline")
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.legend(loc="lower right", frameon=False)
