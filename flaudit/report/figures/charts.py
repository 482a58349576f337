"""The figures that the findings alone give. Only suspects are ever labelled."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator

from flaudit.compliance.facts import Facts
from flaudit.findings.schema import ClientFinding, Similarity, UpdateFinding
from flaudit.report.blocks import Paragraph
from flaudit.report.figures.canvas import BLUE, GREY, INK, RED, Chart, Panel
from flaudit.report.figures.lettering import name_rows
from flaudit.report.figures.series import timeline
from flaudit.report.naming import Naming, natural_order
from flaudit.support.wording import counted

_MAX_NAMED, _MAX_ROWS, _MAX_COLUMNS = 12, 100, 300
_SCALE_TOP = 20.0  # At least; otherwise the highest of some innocent scores would look alarming.


def charts(facts: Facts, naming: Naming) -> Iterator[Panel]:
    """Yield each chart, or a sentence on why there is none."""
    strongest = sorted(facts.suspects, key=lambda suspect: -suspect.score)[:_MAX_NAMED]
    named = {suspect.client: naming.client(suspect.client) for suspect in strongest}
    if facts.verdict is not None:
        attacks = facts.findings.flagged_spans if facts.attack_rounds else ()
        yield timeline(facts.findings.each(Similarity), attacks)
    yield _heat_map(facts, named, naming)
    if named:
        yield _against_the_rest(facts, named)


def _heat_map(facts: Facts, named: dict[str, str], naming: Naming) -> Panel:
    if not facts.attendance.sent:
        return Paragraph("There is no map of clients and rounds, because the log does not say who took part.")
    others = sorted(
        facts.attendance.sent.keys() - named.keys(), key=lambda client: natural_order(naming.client(client))
    )
    rounds = facts.training_rounds
    height, width = min(len(others), _MAX_ROWS), min(len(rounds), _MAX_COLUMNS)
    thickness = max(1, round(height / 11))  # A suspect's row stays tall enough for its label.
    rows = {client: len(named) + at * height // len(others) for at, client in enumerate(others)}
    rows |= {client: at for at, client in enumerate(named)}
    grid = np.full((len(named) + height, width), np.nan)
    sent = ((client, number, 0.0) for client, numbers in facts.attendance.sent.items() for number in numbers)
    scored = ((update.client, update.round, update.score) for update in facts.findings.each(UpdateFinding))
    for client, number, score in chain(sent, scored):
        if client in rows and number in rounds:
            place = rows[client], (number - rounds.start) * width // len(rounds)
            grid[place] = np.fmax(grid[place], score)
    has_scores = any(facts.findings.each(UpdateFinding))
    grid = np.repeat(grid, [thickness] * len(named) + [1] * height, axis=0)
    top = len(named) * thickness

    def draw(figure: FigureBase) -> None:
        axes = figure.add_subplot(xlabel="Round")
        colours = LinearSegmentedColormap.from_list(
            "score", ["#c9d1db", *(["#f0a04b", RED, "#5c0a0d"] if named else [BLUE])]
        )
        extent = (rounds.start - 0.5, rounds.stop - 0.5, len(grid), 0)
        limit = max(_SCALE_TOP, float(np.nanmax(grid)))
        image = axes.imshow(grid, colours, aspect="auto", interpolation="none", extent=extent, vmin=0, vmax=limit)
        ticks = {(at + 0.5) * thickness: name for at, name in enumerate(named.values())}
        ticks[top + height / 2] = counted(len(others), "other" if named else "client")
        name_rows(axes, ticks)
        axes.axhline(top, color=INK, linewidth=0.6)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if has_scores:
            figure.colorbar(image, label="Score", fraction=0.07, pad=0.015, aspect=30)

    caption = "Each mark is an update" + (", coloured by its score." if has_scores else ". None was scored.")
    if len(others) > height or len(rounds) > width:
        caption += " Neighbouring clients or rounds share a mark" + (
            ", which shows their highest score." if has_scores else "."
        )
    return Chart("Clients by round", caption, 2.5 + 0.1 * len(named), draw)


def _against_the_rest(facts: Facts, named: dict[str, str]) -> Panel:
    suspects = {suspect.client for suspect in facts.suspects}
    is_by_update = suspects <= {update.client for update in facts.findings.each(UpdateFinding) if update.flagged}
    rows = {client: at for at, client in enumerate(named)}
    dots = defaultdict(set)
    for judged in facts.findings.each(UpdateFinding) if is_by_update else facts.findings.each(ClientFinding):
        if judged.client in named or judged.client not in suspects:
            # Dots that would coincide are drawn once, which keeps the page small for any number of clients.
            dots[judged.flagged and judged.client in named].add(
                (float(f"{judged.score:.3g}"), rows.get(judged.client, len(rows)))
            )

    def draw(figure: FigureBase) -> None:
        axes = figure.add_subplot(xlabel="Score", ylim=(len(rows) + 0.6, -0.6))
        for is_flagged, points in sorted(dots.items()):
            colour, marker = (RED, "D") if is_flagged else (GREY, "o")
            axes.plot(*zip(*sorted(points), strict=True), marker, color=colour, markersize=5, alpha=0.75)
        name_rows(axes, dict(enumerate([*named.values(), "All unflagged"])))
        axes.grid(axis="y", color="#d9dee5")

    caption = f"Each mark is {'an update' if is_by_update else 'a client'}; the flagged ones are red diamonds."
    if len(suspects) > len(named):
        caption += f" The {len(named)} highest of {len(suspects):,} suspects are shown."
    return Chart("Each suspect against the other clients", caption, 0.95 + 0.22 * len(named), draw)
