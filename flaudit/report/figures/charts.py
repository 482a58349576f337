"""The figures that the findings alone give. Only the clients whom those name are ever labelled."""

from collections.abc import Iterator
from itertools import chain

import numpy as np
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator

from flaudit.compliance.facts import Facts
from flaudit.findings.schema import Alert, ClientFinding, Similarity, UpdateFinding
from flaudit.report.blocks import Paragraph
from flaudit.report.figures.canvas import BLUE, INK, RED, Chart, Panel
from flaudit.report.figures.lettering import name_rows
from flaudit.report.figures.series import timeline
from flaudit.report.figures.standing import standing
from flaudit.report.naming import Naming, natural_order
from flaudit.report.outcome import method_of, named_by_analyst, update_scores
from flaudit.report.yardstick import ATTENDANCE, Yardstick, is_by_attendance, score_of_steps, yardstick_of
from flaudit.support.wording import counted

_MAX_NAMED, _MAX_ROWS, _MAX_COLUMNS, _MAX_RULED = 12, 100, 300, 50
_SCALE_TOP = 20.0  # At least; otherwise the highest of some innocent scores would look alarming.


def charts(facts: Facts, naming: Naming) -> Iterator[Panel]:
    """Yield each chart, or a sentence on why there is none."""
    findings = facts.findings
    strongest = [one.client for one in naming.ranked(facts.suspects)]
    alerts = sorted(findings.each(Alert), key=lambda one: (one.p_value or 0, natural_order(naming.client(one.client))))
    subjects = strongest or [one.client for one in alerts] or sorted(facts.removals, key=naming.client)
    named = {client: naming.client(client) for client in [*dict.fromkeys(subjects)][:_MAX_NAMED]}
    if facts.verdict is not None:
        yield from _standing(facts, named if strongest else {})
        marked = findings.flagged_spans if facts.attack_rounds else ()
        yield timeline(
            findings.each(Similarity), marked, "The analyst's" if "rounds" in named_by_analyst(findings) else "Flagged"
        )
    yield _heat_map(facts, named, naming)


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
    has_scores = any(facts.findings.each(UpdateFinding))
    alerts = [] if has_scores else facts.findings.of(Alert)
    leads = ((alert.client, number, _SCALE_TOP / 3) for alert in alerts for number in alert.rounds)
    for client, number, score in chain(sent, scored, leads):
        if client in rows and number in rounds:
            place = rows[client], (number - rounds.start) * width // len(rounds)
            grid[place] = np.fmax(grid[place], score)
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
        if max(len(rounds), len(others)) <= _MAX_RULED:  # Otherwise full attendance would be one solid block.
            axes.vlines(np.array(rounds[1:]) - 0.5, 0, len(grid), "white", linewidth=1)
            edges = [*range(thickness, top, thickness), *range(top + 1, len(grid))]
            axes.hlines(edges, *extent[:2], "white", linewidth=1)
        axes.axhline(top, color=INK, linewidth=0.6)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        if has_scores:
            figure.colorbar(image, label="Score", fraction=0.07, pad=0.015, aspect=30)

    caption = "Each mark is an update." + " Those with an alert are orange." * bool(alerts)
    if has_scores:
        caption += " " + update_scores(*(method_of(facts.findings, stage) for stage in ("detect-rounds", "attribute")))
    if len(others) > height or len(rounds) > width:
        caption += " Neighbouring clients or rounds share a mark, which shows the strongest of them."
    return Chart("Clients by round", caption, 0.9 + 0.14 * len(grid) / thickness, draw)


def _standing(facts: Facts, named: dict[str, str]) -> Iterator[Panel]:
    """Steps, updates and attendance are scored on different scales, so each gets a chart of its own."""
    findings = facts.findings
    if "clients" in named_by_analyst(findings):
        return
    if (score := score_of_steps(findings)) is not None:
        own = ({"The rounds": score}, []) if facts.attack_rounds else ({}, [score])
        yield standing("Where the rounds stand", *own, yardstick_of(findings, "steps"), "", rest="The rounds")
    for by_attendance in (False, True):
        alike = (one for one in findings.each(ClientFinding) if is_by_attendance(one) == by_attendance)
        others = [one.score for one in alike if not one.flagged]
        scores = {one.client: one.score for one in facts.suspects if is_by_attendance(one) == by_attendance}
        suspects = {name: scores[client] for client, name in named.items() if client in scores}
        yardstick = Yardstick() if by_attendance else yardstick_of(findings)
        if suspects or (others and yardstick.errors and not findings.accused):
            note = "Each mark is a client." + f" {ATTENDANCE}" * by_attendance
            note += f" The {len(suspects)} highest of {len(scores):,} suspects are shown." * (
                len(scores) > len(suspects)
            )
            title, rest = ("each suspect stands", "Other clients") if suspects else ("the clients stand", "All clients")
            yield standing(f"Where {title}", suspects, others, yardstick, note, rest=rest)
