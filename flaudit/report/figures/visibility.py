"""The figures of the stealth analysis: Figures 3, 4 and 8 of Zeng et al. (2022)."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import FigureBase

from flaudit.report.blocks import Paragraph
from flaudit.report.figures.canvas import BLUE, GREY, INK, RED, Chart, Panel, over_rounds

if TYPE_CHECKING:
    from flaudit.methods.hflens import ModelMap
    from flaudit.stages.stealth import Visibility


def visibility_panels(visibility: "Visibility") -> Iterator[Panel]:
    """Yield the figures that the log allows, and the notes on the rest."""
    if visibility.losses:
        yield _losses(visibility)
    for kind, models in {"global": visibility.global_models, "local": visibility.local_models}.items():
        if models is not None:
            yield _map(kind, models)
    yield from map(Paragraph, visibility.notes)


def _losses(visibility: "Visibility") -> Chart:
    checks = visibility.losses
    abnormal = [check for check in checks if check.abnormal]

    def draw(figure: FigureBase) -> None:
        marked = [range(number, number + 1) for number in visibility.suspect_rounds]
        axes = over_rounds(figure.add_subplot(ylabel="Mean inference loss"), marked)
        axes.plot([check.round for check in checks], [check.mean for check in checks], ".-", color=INK, linewidth=1)
        axes.plot(
            [check.round for check in abnormal], [check.mean for check in abnormal], "x", color=BLUE, markersize=9
        )

    caption = "Each model's loss as the next round's clients report it. Suspect rounds are red; "
    return Chart("FedCav's check", caption + "crosses mark abnormal ones.", 2.0, draw)


def _map(kind: str, models: "ModelMap") -> Chart:
    places = np.array([(point.x, point.y) for point in models.points])
    rounds, suspect = (
        np.array([point.round for point in models.points]),
        np.array([point.is_suspect for point in models.points]),
    )
    path = np.array([places[rounds == number].mean(axis=0) for number in np.unique(rounds)])

    def draw(figure: FigureBase) -> None:
        axes = figure.add_subplot(xticks=[], yticks=[])
        axes.plot(*path.T, color=INK, linewidth=0.6)
        axes.plot(*places[~suspect].T, "o", color=GREY, markersize=3.5, alpha=0.8)
        axes.plot(*places[suspect].T, "D", color=RED, markersize=4.5)
        for end in (0, -1):
            axes.annotate(f"round {rounds[end]}", tuple(path[end]), xytext=(4, 4), textcoords="offset points")

    caption = "t-SNE of Canberra distances. Suspects are red diamonds, and the line follows the rounds."
    return Chart(f"HFLens's map of the {kind} models", caption, 3.0, draw)
