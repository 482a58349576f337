"""Running a stage that takes `--plot`."""

from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import TYPE_CHECKING

from flaudit.cli import pipe
from flaudit.evaluation.settings import Evaluation
from flaudit.stages.settings import Inquiry

if TYPE_CHECKING:
    from flaudit.findings import Findings
    from flaudit.stages.source import Source


def run_and_plot(
    stage: "Callable[[Source], Findings]",
    source: Path | None,
    settings: Inquiry | Evaluation,
    plot: Path | None,
    *,
    force: bool,
) -> "Findings":
    """Return a stage's findings. Its figures are written first, so that a whole stream implies a whole file."""
    received = pipe.receive(source, accept_edited=settings.accept_edited)
    if plot is None:
        return stage(received)
    from flaudit.report import plots

    samples = settings.sample if isinstance(settings, Inquiry) else ()
    plots.check_plot(
        plot, received, [*samples, *(value for value in astuple(settings) if isinstance(value, Path))], force=force
    )
    findings = stage(received)
    plots.plot(findings, plot, settings, force=force)
    return findings
