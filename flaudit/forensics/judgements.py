"""The default method's results, as records of the findings stream."""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from operator import attrgetter

import numpy as np
from pydantic import JsonValue

from flaudit.findings.schema import ClientFinding, Finding, RoundFinding, Skipped, UpdateFinding
from flaudit.forensics.calibration import DOUBT_RATE
from flaudit.forensics.changes import is_measurable
from flaudit.forensics.cooccurrence import attendance
from flaudit.forensics.scan import Scan
from flaudit.forensics.tracing import Analysis, Trace
from flaudit.roundlog import RoundLog
from flaudit.support.records import rounded

_ROUND = attrgetter("round")


def judge_updates(trace: Trace, *, is_backdoor: bool) -> Iterator[UpdateFinding]:
    """Yield a record for each update that can be judged, in order. None is flagged without a backdoor."""
    if (analysis := trace.updates) is None:
        return
    is_judged = np.isin(np.arange(len(trace.scan.rows)), analysis.changes.rows)
    for at, (_, number, _, sender) in enumerate(one for one in trace.scan.updates() if is_judged[one.row]):
        yield UpdateFinding(
            round=number,
            client=sender.client,
            flagged=is_backdoor and bool(analysis.membership.flagged[at]),
            score=rounded(analysis.membership.scores[at]),
            rejected=sender.status == "rejected" or None,
            evidence=_evidence(analysis, at),
        )


def judge_rounds(trace: Trace, updates: Iterable[UpdateFinding], *, is_backdoor: bool) -> Iterator[RoundFinding]:
    """Yield a record for each round by its strongest update, and for each blind stretch by its step."""
    both = heapq.merge(_by_updates(updates), _by_steps(trace, is_backdoor=is_backdoor), key=_ROUND)
    for _, (first, *by_step) in groupby(both, _ROUND):
        yield by_step[0] if by_step and not first.flagged else first


def _by_updates(updates: Iterable[UpdateFinding]) -> Iterator[RoundFinding]:
    for number, (*members,) in groupby(updates, _ROUND):
        strongest = max(members, key=lambda one: (one.flagged, one.score))
        counts = {"flagged_updates": sum(one.flagged for one in members), "updates": len(members)}
        yield RoundFinding(
            round=number, flagged=strongest.flagged, score=strongest.score, evidence=strongest.evidence | counts
        )


def _by_steps(trace: Trace, *, is_backdoor: bool) -> Iterator[RoundFinding]:
    if (steps := trace.steps) is None:
        return
    blind = {stretch.row: stretch for stretch in trace.blind_stretches}
    is_backdoor &= steps.reaches(DOUBT_RATE)
    for at, row in enumerate(steps.changes.rows.tolist()):
        if (stretch := blind.get(row)) is not None:
            yield RoundFinding(
                round=stretch.after,
                since=stretch.before + 1 if stretch.is_interval else None,
                flagged=is_backdoor and bool(steps.membership.flagged[at]),
                score=rounded(steps.membership.scores[at]),
                evidence=_evidence(steps, at) | {"updates": 0},
            )


class Senders:
    """What each client's updates come to. There can be as many clients as updates, so little is kept of each.

    Attributes:
        blind: The attack rounds that have no update to judge.
    """

    def __init__(self, updates: Iterable[UpdateFinding], attack_rounds: Collection[int]) -> None:
        self.blind, self._counts = set(attack_rounds), Counter[str]()
        self._highest: dict[str, tuple[float, bytes]] = {}
        self._shots: dict[str, list[UpdateFinding]] = {}
        for one in updates:
            self.blind.discard(one.round)
            self._counts[one.client] += 1
            if one.client not in self._highest or one.score > self._highest[one.client][0]:
                self._highest[one.client] = one.score, one.to_json()
            if one.flagged and one.round in attack_rounds:
                self._shots.setdefault(one.client, []).append(one)

    def judge(self) -> Iterator[ClientFinding]:
        """Yield, once, a record for each client, flagged if one of its updates in an attack round is."""
        while self._highest:
            client, (_, highest) = self._highest.popitem()
            shots = self._shots.get(client, [])
            strongest = max(shots, key=attrgetter("score")) if shots else UpdateFinding.from_json(highest)
            yield ClientFinding(
                client=client,
                flagged=bool(shots),
                score=strongest.score,
                rounds=[one.round for one in shots],
                attempts=[one.round for one in shots if one.rejected] or None,
                evidence=strongest.evidence | {"strongest_round": strongest.round, "updates": self._counts.pop(client)},
            )


def judge_attendance(
    log: RoundLog, released: int, attack_rounds: Collection[int], alpha: float
) -> Iterator[ClientFinding]:
    """Yield a record for each client from who took part alone. The score is -log10 of the corrected p-value."""
    return (
        ClientFinding(
            client=client,
            flagged=result.p_value <= alpha,
            score=rounded(abs(math.log10(max(result.p_value, 1e-300)))),
            rounds=result.hits if result.p_value <= alpha else [],
            evidence={
                "basis": "co-occurrence",
                "p_value": rounded(result.p_value),
                "attack_rounds_attended": len(result.hits),
                "rounds_attended": result.rounds,
            },
        )
        for client, result in attendance(log, released, attack_rounds).items()
    )


def unjudged(scan: Scan) -> Iterator[Finding]:
    """Yield a record for each update and step that the log holds, or lacks, and that no method can judge."""
    log, measurable = scan.log, is_measurable(scan)
    for row, number, _, sender in scan.updates():
        client = sender.client
        if not measurable[row]:
            detail = "The update, or the model's output with it, is enormous or not finite."
            yield Skipped(reason="non-finite-update", detail=detail, round=number, client=client)
        elif not scan.rows["norm"][row]:
            yield Skipped(reason="zero-update", detail="The update changes nothing.", round=number, client=client)
    for stretch in scan.stretches[1:]:
        if not measurable[stretch.row]:
            detail = "The model before or after this round, or its output, is not finite."
            yield Skipped(reason="non-finite-model", detail=detail, round=stretch.after)
        if not stretch.has_all_updates(log):
            span = f"rounds {stretch.before + 1} to {stretch.after}" if stretch.is_interval else "this round"
            yield Skipped(
                reason="missing-updates", detail=f"Not every update of {span} is stored.", round=stretch.after
            )


def _evidence(analysis: Analysis, at: int) -> dict[str, JsonValue]:
    changes, membership = analysis.changes, analysis.membership
    return {
        "push_z": rounded(changes.push_z[at]),
        "trigger_z": rounded(changes.trigger_z[at]),
        "effect_z": rounded(membership.effect_z[at]),
    }
