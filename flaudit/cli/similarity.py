"""`flaudit similarity`."""

from typing import Annotated

from flaudit.cli import pipe
from flaudit.cli.options import Force, Input, Json, Plot
from flaudit.cli.plotting import run_and_plot
from flaudit.stages.settings import Inquiry


def similarity(
    source: Input = None,
    *,
    inquiry: Annotated[Inquiry, "reference"],
    plot: Plot = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Measure every model and update on the trapped sample."""
    from flaudit.stages.similarity import similarity

    pipe.send(
        run_and_plot(lambda received: similarity(received, inquiry), source, inquiry, plot, force=force),
        as_json=as_json,
    )
