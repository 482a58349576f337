"""Running every rule."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date
from typing import get_args

from flaudit.compliance.checks import CHECKS
from flaudit.compliance.clocks import duty_starts
from flaudit.compliance.facts import UNATTENDED, Facts, Observation, Status
from flaudit.compliance.law import LAW, Rule, covers

STATUSES: tuple[Status, ...] = get_args(Status)


@dataclass(frozen=True)
class Point:
    """The observations that say the same thing, with all of their rounds and each client's own."""

    status: Status
    note: str
    rounds: list[int]
    clients: dict[str, list[int]]


@dataclass(frozen=True)
class Result:
    """One rule's outcome. If its law is not yet in force, the later points say how ready the operator is."""

    rule: str
    title: str
    status: Status
    citations: list[str]
    points: list[Point]


def audit(facts: Facts) -> list[Result]:
    """Return the outcome of every rule, in the order of the law's table."""
    return [_apply(name, rule, facts) for name, rule in LAW.rules.items()]


def _apply(name: str, rule: Rule, facts: Facts) -> Result:
    operator = facts.manifest.operator
    starts = {regime: LAW.start_of(regime, operator) for regime in rule.cites if covers(regime, operator)}
    if rule.binds == "duties":
        starts = duty_starts(facts.manifest)
    earliest = min([facts.as_of, *facts.days.values()]) if rule.binds == "rounds" else facts.as_of
    citations = [
        f"{LAW.acts[regime].name} {article}"
        + (f" (from {starts[regime]})" if starts.get(regime, earliest) > earliest else "")
        for regime, article in rule.cites.items()
        if regime in starts or not starts
    ]
    if not starts:
        points = [Point("not_applicable", "The manifest declares that this law does not apply.", [], {})]
        return Result(name, rule.title, "not_applicable", citations, points)
    seen = list(CHECKS[name](facts))
    if (
        rule.needs_attendance
        and facts.unattended_rounds
        and {observation.status for observation in seen} != {"not_applicable"}
    ):
        seen.append(Observation("unknown", UNATTENDED, rounds=facts.unattended_rounds))
    start = min(starts.values())
    if earliest < start <= facts.as_of:
        seen = _from_start(seen, start, facts)
    points = _points(seen or [Observation("not_applicable", "No client in the log is concerned.")], facts)
    if start > facts.as_of:
        points.insert(0, Point("not_applicable", f"Not in force until {start}.", [], {}))
    return Result(name, rule.title, points[0].status, citations, points)


def _from_start(seen: list[Observation], start: date, facts: Facts) -> list[Observation]:
    """Hold no round against a law that began after it."""
    early = {number for number, day in facts.days.items() if day < start}
    note = f"These rounds ran before the law began to apply on {start}, and no later one is at fault."
    faults, excused = [], []
    for observation in (observation for observation in seen if observation.status in ("gap", "unknown")):
        if before := [number for number in observation.rounds if number in early]:
            excused.append(Observation("not_applicable", note, observation.client, before))
        if (after := [number for number in observation.rounds if number not in early]) or not before:
            faults.append(observation._replace(rounds=after))
    # A check words its praise for all rounds, so that is untrue once any is excused.
    return faults or excused or seen


def _points(observations: Iterable[Observation], facts: Facts) -> list[Point]:
    groups = defaultdict(list)
    for observation in observations:
        groups[observation.status, observation.note].append(observation)
    worst = min((status for status, _ in groups), key=STATUSES.index)
    points = []
    for (status, note), alike in groups.items():
        clients = defaultdict[str | None, set[int]](set)
        for observation in alike:
            clients[observation.client].update(observation.rounds)
        named = {client: sorted(rounds) for client, rounds in clients.items() if client is not None}
        rounds = sorted(set().union(*clients.values()))
        is_unfilled = (
            status == "unknown" and not rounds and len(named) > 1 and named.keys() >= facts.attendance.sent.keys()
        )
        points.append(Point(status, note, rounds, {} if is_unfilled else named))  # No use listing everyone.
    # What went well for some clients would only blur what did not for others.
    return sorted(
        (point for point in points if point.status in (worst, "unknown")), key=lambda point: point.status != worst
    )
