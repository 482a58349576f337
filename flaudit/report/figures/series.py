"""Figures over the rounds, from the findings alone."""

from collections.abc import Iterable, Sequence

from matplotlib.figure import FigureBase

from flaudit.findings.schema import RoundFinding, Similarity
from flaudit.report.blocks import Paragraph
from flaudit.report.figures.canvas import BLUE, GREY, INK, RED, Chart, Panel, over_rounds

_MEASURES = {"cosine": "Cosine", "euclidean": "Euclidean distance", "jensen_shannon": "Jensen-Shannon divergence"}


def timeline(series: Iterable[Similarity], marked: Sequence[range], marked_as: str = "Flagged") -> Panel:
    """Return the sample's pull toward its answer in each stored model."""
    if not (margins := {measured.round: measured.margin for measured in series}):
        return Paragraph("There is no timeline, because the findings hold no measurement of the sample.")

    def draw(figure: FigureBase) -> None:
        axes = over_rounds(figure.add_subplot(ylabel="Pull toward the answer\n(in logits, or the like)"), marked)
        axes.axhline(0, color=GREY, linewidth=0.5)
        axes.plot(list(margins), list(margins.values()), color=INK, linewidth=1.4)

    caption = "How strongly each round's model favours the answer under inquiry."
    return Chart("The answer over time", caption + f" {marked_as} rounds are red." * bool(marked), 2.0, draw)


def similarities(series: Sequence[Similarity], marked: Sequence[range]) -> Chart:
    """Return the three measures of Zeng et al. (2022), above their first differences."""
    changed = [measured for measured in series if measured.difference is not None]

    def draw(figure: FigureBase) -> None:
        grid = figure.subplots(2, len(_MEASURES), sharex=True, squeeze=False)
        for (name, title), level, change in zip(_MEASURES.items(), *grid, strict=True):
            over_rounds(level, marked).set(title=title, xlabel="")
            level.plot(
                [measured.round for measured in series], [getattr(measured, name) for measured in series], color=INK
            )
            differences = [getattr(measured.difference, name) for measured in changed]
            over_rounds(change, marked).vlines([measured.round for measured in changed], 0, differences, color=BLUE)
        grid[1, 0].set_ylabel("Change")

    caption = "Each model's output on the sample against the released model's, and the change from the model before."
    return Chart("Similarity to the released model", caption, 3.0, draw)


def round_scores(rounds: Sequence[RoundFinding], method: str) -> Chart:
    """Return each round's score."""

    def draw(figure: FigureBase) -> None:
        axes = over_rounds(figure.add_subplot(ylabel="Score"), [])
        for is_flagged, style in {False: {"color": GREY, "marker": "."}, True: {"color": RED, "marker": "D"}}.items():
            chosen = [judged for judged in rounds if judged.flagged == is_flagged]
            numbers, scores = [judged.round for judged in chosen], [judged.score for judged in chosen]
            axes.vlines(numbers, 0, scores, color=style["color"])
            axes.plot(numbers, scores, style["marker"], color=style["color"], markersize=4)

    return Chart("Each round's score", f"By the method {method}. Flagged rounds are red diamonds.", 1.8, draw)
