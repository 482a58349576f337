"""Screening a log before anything has gone wrong. It raises alerts, and gives no verdict."""

from collections.abc import Iterator
from pathlib import Path

from flaudit.errors import InsufficientEvidenceError
from flaudit.findings import Findings
from flaudit.findings.schema import Caution, Finding, Skipped
from flaudit.methods.screening.alerts import alerts_of
from flaudit.methods.screening.calibration import calibration
from flaudit.methods.screening.history import MIN_PEERS, History
from flaudit.methods.screening.settings import SCOPE, Screening
from flaudit.roundlog import RoundLog
from flaudit.scan.profiles import profiles_of
from flaudit.support.wording import counted


def screen(log_path: Path | str, settings: Screening = Screening()) -> Findings:
    """Return one alert for each client and kind that stands out. The log may still be growing.

    Raises:
        InsufficientEvidenceError: The log holds the updates of too few clients to compare.
    """
    calibration().check_alpha(settings.alpha)
    with RoundLog(log_path) as log:
        history = History(profiles_of(log, settings.cache_dir, settings.threads, settings.scheduler))
        if len(history.clients) < MIN_PEERS:
            held = counted(len(history.clients), "client")
            raise InsufficientEvidenceError(f"a screen compares {MIN_PEERS} or more, but the log has updates of {held}")
        params: dict[str, object] = {"method": settings.method}
        if settings.method == "default":
            params |= {"alpha": settings.alpha, "calibration": calibration().version}
            results = [*alerts_of(history, settings.alpha), Caution(text=SCOPE)]
        else:
            from flaudit.methods.screening.rivals import rival_alerts  # Deferred: SciPy loads slowly.

            params["attackers"] = settings.attackers
            results = [*rival_alerts(settings.method, history, settings.attackers)]
        return Findings.about(Path(log_path), log.digest).then("screen", params, [*results, *_limits(log)])


def _limits(log: RoundLog) -> Iterator[Finding]:
    outlines, first, last = log.rounds.outlines, min(log.rounds), max(log.rounds)
    blind = [number for number, outline in outlines.items() if number > first and not outline.has_all_updates]
    for number in blind:
        yield Skipped(reason="no-updates", detail="Not every update that was aggregated is stored.", round=number)
    if count := len(blind) + last - first + 1 - len(outlines):
        text = f"The screen could not see all updates of {counted(count, 'round')}, which the log does not hold."
        yield Caution(text=text, forbids_clearing=True)
    if not log.sealed:
        yield Caution(text=f"The log is not sealed. The screen covers it up to round {last}.")
