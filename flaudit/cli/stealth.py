"""`flaudit stealth`."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from flaudit.cli import pipe
from flaudit.cli.options import Force, Input, PlainJson, Plot
from flaudit.cli.terminal import table, write_bytes, write_lines
from flaudit.stages.settings import Stealth
from flaudit.support.wording import counted, spans

if TYPE_CHECKING:
    from flaudit.stages.stealth import Visibility

_LIMITS = "These checks accuse and clear nobody. Honest clients stand out in them too. flaudit screen looks for cheats."
_PEERS = {"all": "all rounds", "same-rounds": "the suspects' rounds"}


def stealth(
    source: Input = None, *, settings: Stealth, plot: Plot = None, force: Force = False, as_json: PlainJson = False
) -> None:
    """Show whether the usual checks during training would have seen an attack."""
    from pydantic_core import to_json

    from flaudit.findings import read_findings
    from flaudit.report.plots import check_plot, write_plot
    from flaudit.stages.source import is_log
    from flaudit.stages.stealth import stealth

    received = pipe.receive(source, accept_edited=settings.accept_edited)
    if plot is not None:
        if isinstance(received, Path) and not is_log(received):  # The files that it names are inputs too.
            received = read_findings(received, accept_edited=settings.accept_edited)
        check_plot(plot, received, [source, settings.log], force=force)
    visibility = stealth(received, settings)
    if plot is not None:
        from flaudit.report.figures.visibility import visibility_panels

        write_plot(plot, visibility_panels(visibility))
    if pipe.wants_stream(as_json):
        write_bytes(to_json(visibility) + b"\n")
    else:
        write_lines(summarise(visibility))


def summarise(visibility: "Visibility") -> Iterator[str]:
    """Yield the results in a few lines, for a person."""
    yield from table(list(_facts(visibility)))
    rows = [
        (
            compared.measure,
            _PEERS[compared.peers],
            *("-" if x is None else f"{x:.5g}" for x in (compared.others, compared.suspects, compared.p_value)),
        )
        for compared in visibility.likeness
    ]
    if rows:
        yield from ["", *table([("Similarity", "Others from", "Others", "Suspects", "p-value"), *rows])]
    for note in [*visibility.notes, _LIMITS]:
        yield from ["", *textwrap.wrap(note, 100)]


def _facts(visibility: "Visibility") -> Iterator[tuple[str, str]]:
    yield "Log", visibility.log.path
    if visibility.suspect_rounds:
        yield (
            "Suspect",
            f"{counted(visibility.suspect_updates, 'update')}; rounds {spans(visibility.suspect_rounds, 20)}",
        )
    if checked := [check for check in visibility.losses if check.abnormal is not None]:
        abnormal = spans([check.round for check in checked if check.abnormal], 20) or "none"
        yield "FedCav", f"abnormal rounds, of {len(checked):,} checked: {abnormal}"
    for kind, models in {"global": visibility.global_models, "local": visibility.local_models}.items():
        if models is not None and models.togetherness is not None:
            shares = (
                f"{models.togetherness:.0%} of suspects lie nearest to another; by chance {models.chance:.0%} would"
            )
            yield f"HFLens, {kind}", shares
