"""Screening a log before anything has gone wrong. It raises alerts, and gives no verdict."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from flaudit.errors import InsufficientEvidenceError, UsageError
from flaudit.findings import Findings
from flaudit.findings.schema import Alert, Caution, Finding, Skipped
from flaudit.methods.influence.statistic import MIN_PEERS
from flaudit.methods.screening.alerts import alerts_of
from flaudit.methods.screening.calibration import calibration
from flaudit.methods.screening.history import History
from flaudit.methods.screening.settings import SCOPE, Screening
from flaudit.roundlog import RoundLog
from flaudit.scan.profiles import profiles_of
from flaudit.stages.doubts import non_finite_update
from flaudit.support.outputs import check_outputs, publishing, withdraw
from flaudit.support.wording import counted


def screen(
    log_path: Path | str,
    settings: Screening = Screening(),
    *,
    trigger_out: Path | str | None = None,
    force: bool = False,
) -> Findings:
    """Return one alert for each client and kind that stands out. The log may still be growing.

    Args:
        log_path: The log.
        settings: How to screen it.
        trigger_out: Where to save a sample with a candidate trigger, if a backdoor is suspected.
        force: Whether an earlier sample there may be replaced.

    Raises:
        InsufficientEvidenceError: The log holds the updates of too few clients to compare.
    """
    calibration().check_alpha(settings.alpha)
    sample = None if trigger_out is None else Path(trigger_out)
    if sample and (sample.suffix.lower() != ".npy" or settings.method != "default"):
        raise UsageError("--trigger-out writes a .npy file, and needs --method default")
    check_outputs([sample], [Path(log_path)], force=force)
    with RoundLog(log_path) as log:
        if sample:
            from flaudit.methods.screening.recovery import check_input  # Deferred: only this needs torch.

            check_input(log)
        history = History(profiles_of(log, settings.cache_dir, settings.threads, settings.scheduler))
        if len(history.clients) < MIN_PEERS:
            held = counted(len(history.clients), "client")
            raise InsufficientEvidenceError(f"a screen compares {MIN_PEERS} or more, but the log has updates of {held}")
        params: dict[str, object] = {"method": settings.method}
        if settings.method == "default":
            params |= {"alpha": settings.alpha, "calibration": calibration().version}
            params |= {"trigger_out": str(sample)} if sample else {}
            alerts = alerts_of(history, settings.alpha)
            results = [*(_with_trigger(history, alerts, sample) if sample else alerts), Caution(text=SCOPE)]
        else:
            from flaudit.methods.screening.rivals import rival_alerts  # Deferred: SciPy loads slowly.

            params["attackers"] = settings.attackers
            alerts = [*rival_alerts(settings.method, history, settings.attackers)]
            results = [*alerts]
        results += [*_unjudged(history, alerts), *_limits(log)]
        return Findings.about(Path(log_path), log.digest).then("screen", params, results)


def _with_trigger(history: History, alerts: list[Alert], sample: Path) -> list[Finding]:
    from flaudit.methods.screening.recovery import recover

    suspects = [alert for alert in alerts if alert.kind == "backdoor"]
    if not suspects or not len((candidate := recover(history, suspects)).samples):
        withdraw(sample)
        cause = "none was found" if suspects else "no backdoor is suspected"
        return [*alerts, Caution(text=f"No candidate trigger was saved, because {cause}.")]
    with publishing(sample) as partial, partial.open("wb") as file:
        np.save(file, candidate.samples[:1])
    aimed = (
        alert.model_copy(update={"evidence": alert.evidence | {"target": candidate.target}})
        if alert in suspects
        else alert
        for alert in alerts
    )
    text = (
        f"A made-up sample with a candidate trigger for class {candidate.target} was saved; flaudit investigate tests "
        "it. It was made from the suspects' updates, so it points at them more readily than a real sample would."
    )
    return [*aimed, Caution(text=text)]


def _unjudged(history: History, alerts: list[Alert]) -> Iterator[Finding]:
    """An update that is not finite raises no alert if its peers' are not either, as after a run has diverged."""
    named = {(alert.client, number) for alert in alerts for number in alert.rounds}
    places = np.flatnonzero(np.isinf(history.column("norm")))
    broken = ((history.clients[history.senders[at]], int(history.rounds[at])) for at in places)
    unnamed = [update for update in broken if update not in named]
    for client, number in unnamed:
        yield non_finite_update(number, client)
    if unnamed:
        text = f"The screen could not judge {counted(len(unnamed), 'update')} whose values are enormous or not finite."
        yield Caution(text=text, forbids_clearing=True)


def _limits(log: RoundLog) -> Iterator[Finding]:
    outlines, first, last = log.rounds.outlines, min(log.rounds), max(log.rounds)
    blind = [number for number, outline in outlines.items() if number > first and not outline.has_all_updates]
    for number in blind:
        yield Skipped(reason="missing-updates", detail="Not every update of this round is stored.", round=number)
    if count := len(blind) + last - first + 1 - len(outlines):
        text = f"The screen could not see all updates of {counted(count, 'round')}, which the log does not hold."
        yield Caution(text=text, forbids_clearing=True)
    if not log.sealed:
        yield Caution(text=f"The log is not sealed. The screen covers it up to round {last}.")
