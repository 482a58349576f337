"""The default method's results, as records of the findings stream."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from operator import attrgetter

import numpy as np
from pydantic import JsonValue

from flaudit.findings.schema import ClientFinding, Finding, RoundFinding, Skipped, UpdateFinding, Verdict
from flaudit.methods.influence.attendance import attendance_p_values
from flaudit.methods.influence.tracing import Analysis, Trace
from flaudit.methods.influence.verdict import verdict_of
from flaudit.methods.interface import Case
from flaudit.roundlog.attendance import attendance_of
from flaudit.support.records import rounded

_ROUND = attrgetter("round")
_DAMAGED = (
    "A screen of the last rounds finds updates that harm the model at large, so untargeted damage may be the cause. "
    "`flaudit screen` says whose they are."
)


def judge_rounds(case: Case, alpha: float) -> Iterator[Finding]:
    """Yield a record for each update, then for each round by its strongest update or its step, then the verdict."""
    trace, by_updates = case.trace, list[bytes]()  # As objects, each would take a kilobyte.
    for number, (*updates,) in groupby(_updates(trace, alpha), _ROUND):
        yield from updates
        strongest = max(updates, key=attrgetter("flagged", "score"))
        counts = {"flagged_updates": sum(update.flagged for update in updates), "updates": len(updates)}
        evidence = strongest.evidence | counts
        judged = RoundFinding(round=number, flagged=strongest.flagged, score=strongest.score, evidence=evidence)
        by_updates.append(judged.to_json())
    rounds = heapq.merge(map(RoundFinding.from_json, by_updates), _steps(trace, alpha), key=_ROUND)
    for _, (first, *by_step) in groupby(rounds, _ROUND):
        yield by_step[0] if by_step and not first.flagged else first
    yield verdict_on(case, alpha)


def judge_clients(case: Case, alpha: float) -> Iterator[Finding]:
    """Yield a record for each client, the strongest suspect first.

    Rounds that an analyst or another method flagged narrow the search, but only the evidence accuses.
    """
    trace, step, rounds = case.trace, case.findings.step("detect-rounds"), set(case.findings.flagged_rounds)
    detector = step.params.get("method") if step else None
    verdict = None if detector in ("default", "analyst") else verdict_on(case, alpha)
    rounds = rounds if verdict is None or verdict.verdict == "backdoor" else set()
    blind = rounds & {number for stretch in trace.blind_stretches for number in stretch.recorded(case.log)}
    # Who attended the attack rounds counts for no more than the evidence that there was an attack.
    least = 0.0 if detector == "analyst" or trace.strongest is None else float(trace.strongest.p_values.min())
    by_attendance = _by_attendance(case, blind, alpha, least)
    has_accused = False
    for client in _best_of(_by_updates(trace, rounds, alpha), by_attendance):
        has_accused |= client.flagged
        yield client
    yield from [verdict] if verdict else []
    if rounds and not has_accused:
        cause = "their updates are not stored, and nobody took part in them too often for chance"
        cause = cause if blind else "the evidence against any one client is too weak"
        if trace.updates is not None and trace.updates.flagged(alpha).any():
            cause = "the evidence points to other rounds"
        yield Skipped(reason="no-attribution", detail=f"Nobody can be named for the attack rounds: {cause}.")


def verdict_on(case: Case, alpha: float) -> Verdict:
    """Return the tracing's verdict, with what a screen adds: damage at large is no backdoor, and no ordinary error."""
    verdict, analysis, accused = verdict_of(case.trace, alpha), case.trace.updates, defaultdict(set)
    if verdict.verdict != "backdoor" and analysis is not None and case.is_damaged():
        doubt = verdict.reason if verdict.verdict == "inconclusive" else "No update stands out for this answer."
        return verdict.model_copy(update={"verdict": "inconclusive", "reason": f"{doubt} {_DAMAGED}"})
    updates = case.trace.all_updates
    for at in np.flatnonzero(analysis.flagged(alpha)) if analysis else ():
        accused[updates.clients[updates.senders[at]]].add(int(updates.rounds[at]))
    if not case.is_untargeted(accused):
        return verdict
    reason = (
        "Some updates caused this answer, but by untargeted damage such as noise or flipped signs, not by a trigger."
    )
    return verdict.model_copy(update={"reason": reason, "evidence": verdict.evidence | {"kind": "untargeted"}})


def _updates(trace: Trace, alpha: float) -> Iterator[UpdateFinding]:
    if (analysis := trace.updates) is None:
        return
    flagged, is_judged = analysis.flagged(alpha), np.isin(np.arange(len(trace.scan.rows)), analysis.changes.rows)
    for at, (_, number, _, sender) in enumerate(update for update in trace.scan.updates() if is_judged[update.row]):
        yield UpdateFinding(
            round=number,
            client=sender.client,
            flagged=bool(flagged[at]),
            score=rounded(analysis.measured.z[at]),
            rejected=sender.status == "rejected" or None,
            evidence=_evidence(analysis, at),
        )


def _steps(trace: Trace, alpha: float) -> Iterator[RoundFinding]:
    if (steps := trace.steps) is None:
        return
    blind, flagged = {stretch.row: stretch for stretch in trace.blind_stretches}, steps.flagged(alpha)
    for at, row in enumerate(steps.changes.rows.tolist()):
        if (stretch := blind.get(row)) is not None:
            yield RoundFinding(
                round=stretch.after,
                since=stretch.before + 1 if stretch.is_interval else None,
                flagged=bool(flagged[at]),
                score=rounded(steps.measured.z[at]),
                evidence=_evidence(steps, at) | {"updates": 0},
            )


def _by_updates(trace: Trace, attack_rounds: Collection[int], alpha: float) -> Iterator[ClientFinding]:
    if (analysis := trace.updates) is None:
        return
    changes, measured = analysis.changes, analysis.measured
    shots = defaultdict(list)
    for at in np.flatnonzero(analysis.flagged(alpha) & np.isin(changes.rounds, list(attack_rounds))):
        shots[int(changes.senders[at])].append(trace.scan.update(changes.rows[at]))
    counts = np.bincount(changes.senders)
    scores, strengths = analysis.scores.tolist(), analysis.strengths.tolist()
    numbers = {"strength": analysis.strengths, **measured.factors, "resemblance": measured.resemblances}
    for sender in sorted(
        range(len(counts)), key=lambda at: (at not in shots, -scores[at], -strengths[at], changes.clients[at])
    ):
        own, at = shots.get(sender, []), measured.strongest[sender]
        factors = {name: rounded(values[sender]) for name, values in numbers.items()}
        facts = {"strongest_round": int(changes.rounds[at]), "updates": int(counts[sender])}
        yield ClientFinding(
            client=changes.clients[sender],
            flagged=bool(own),
            score=rounded(analysis.scores[sender]),
            p_value=rounded(analysis.p_values[sender]),
            rounds=sorted({shot.round for shot in own}),
            attempts=sorted({shot.round for shot in own if shot.sender.status == "rejected"}) or None,
            evidence=factors | _evidence(analysis, at) | facts,
        )


def _by_attendance(case: Case, attack_rounds: Collection[int], alpha: float, least: float) -> dict[str, ClientFinding]:
    """Judge by who took part alone, with a score of -log10 p. A client with updates is listed only if flagged."""
    attendance, judged = attendance_of(case.log, case.released), {}
    p_values, measured = attendance_p_values(attendance, attack_rounds, case.log.checkpoints), case.trace.updates
    has_updates = set(measured.changes.clients) if measured else set()
    for client in attendance.sent:
        attended, p_value = attendance.aggregated.get(client, []), max(p_values.get(client, 1.0), least)
        hits = [number for number in attended if number in attack_rounds]
        if p_value <= alpha or client not in has_updates:
            judged[client] = ClientFinding(
                client=client,
                flagged=p_value <= alpha,
                score=rounded(abs(math.log10(max(p_values.get(client, 1.0), 1e-300)))),
                p_value=rounded(p_value),
                rounds=hits if p_value <= alpha else [],
                evidence={
                    "basis": "co-occurrence",
                    "attack_rounds_attended": len(hits),
                    "rounds_attended": len(attended),
                },
            )
    return judged


def _best_of(by_updates: Iterable[ClientFinding], by_attendance: dict[str, ClientFinding]) -> Iterator[ClientFinding]:
    for client in by_updates:
        if client.flagged:
            by_attendance.pop(client.client, None)
        if client.client not in by_attendance:
            yield client
    yield from sorted(by_attendance.values(), key=lambda client: (-client.score, client.client))


def _evidence(analysis: Analysis, at: int) -> dict[str, JsonValue]:
    measured = analysis.measured
    return {"influence_z": rounded(measured.z[at]), "length_ratio": rounded(measured.relative_lengths[at])}
