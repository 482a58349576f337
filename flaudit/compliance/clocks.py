"""Deadlines for notices. Each holds only if the operator's answer to its question is yes."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from typing import Literal

from dateutil.relativedelta import relativedelta

from flaudit.compliance.dates import Period
from flaudit.compliance.facts import Facts
from flaudit.compliance.law import LAW, Duty, covers
from flaudit.compliance.manifest import Manifest, Notification, Regime
from flaudit.support.wording import counted

AT_ONCE = "without undue delay"
State = Literal[
    "undecided", "not-required", "open", "due-today", "overdue", "sent", "sent-late", "sent-untimed", "not-in-force"
]


@dataclass(frozen=True)
class Clock:
    """One duty to notify. It has no `due` without the operator's `aware_at`, or if the law sets no period."""

    id: str
    citation: str
    whom: str
    question: str
    period: str
    due: datetime | None
    state: State
    applies_from: date | None


def clocks_of(facts: Facts) -> list[Clock]:
    """Return the duties that may apply, soonest first, or none if nothing suggests an incident."""
    manifest = facts.manifest
    if (
        facts.verdict not in ("backdoor", "inconclusive")
        and not manifest.incident.aware_at
        and not manifest.notifications
    ):
        return []
    clocks = [_clock(name, duty, facts) for name, duty in _duties_of(manifest).items()]
    return sorted(clocks, key=lambda clock: (clock.state == "not-in-force", _length_in_hours(LAW.duties[clock.id])))


def duty_starts(manifest: Manifest) -> dict[Regime, date]:
    """Return the day from which each regime has a duty to notify, which need not be the day of its other rules."""
    latest_first = sorted(_duties_of(manifest).values(), key=lambda duty: _start_of(duty) or date.min, reverse=True)
    return {duty.regime: _start_of(duty) or date.min for duty in latest_first}


def _duties_of(manifest: Manifest) -> dict[str, Duty]:
    return {
        name: duty
        for name, duty in LAW.duties.items()
        if covers(duty.regime, manifest.operator) or name in manifest.notifications
    }


def _start_of(duty: Duty) -> date | None:
    return duty.applies_from or LAW.acts[duty.regime].applies_from


def _length_in_hours(duty: Duty) -> int:
    return duty.hours + 24 * (duty.days + 31 * duty.months)


def _clock(name: str, duty: Duty, facts: Facts) -> Clock:
    start = _start_of(duty)
    aware = facts.manifest.incident.aware_at
    is_in_force = start is None or start <= (aware.start.date() if aware else facts.as_of)
    due = _due(duty, facts) if is_in_force else None
    lengths = {"hour": duty.hours, "day": duty.days, "month": duty.months}
    period = next((counted(count, unit) for unit, count in lengths.items() if count), AT_ONCE)
    return Clock(
        id=name,
        citation=f"{LAW.acts[duty.regime].name} {duty.article}",
        whom=duty.whom,
        question=duty.question,
        period=period + (" after the notification" if duty.after else ""),
        due=due.start.astimezone(UTC) if due else None,
        state=_state(name, due, facts) if is_in_force else "not-in-force",
        applies_from=start,
    )


def _due(duty: Duty, facts: Facts) -> Period | None:
    """Return the first and the last time at which the period can run out. Nothing rolls over."""
    given = facts.manifest.incident.aware_at
    if duty.after:
        sent = facts.manifest.notifications.get(duty.after, Notification()).sent
        given = facts.if_past(sent) or _due(LAW.duties[duty.after], facts)
    if given is None or not _length_in_hours(duty):
        return None
    # Days follow the local calendar; hours are real ones, whatever the clocks do.
    calendar, hours = relativedelta(days=duty.days, months=duty.months), relativedelta(hours=duty.hours)
    return Period(*(((time + calendar).astimezone(UTC) + hours).astimezone(time.tzinfo) for time in given))


def _state(name: str, due: Period | None, facts: Facts) -> State:
    decision = facts.manifest.notifications.get(name, Notification())
    sent = facts.if_past(decision.sent)
    if decision.required is False:
        return "not-required"
    if not sent and not decision.required:
        return "undecided"
    if due is None:
        return "sent-untimed" if sent else "open"
    # A period in days or months lasts until its last day has ended.
    first, last = (time if LAW.duties[name].hours else Period.of_day(time.date(), time.tzinfo).end for time in due)
    if sent:
        return "sent" if sent.end <= first else "sent-late" if sent.start > last else "sent-untimed"
    return "overdue" if last < facts.today.start else "due-today" if due.start <= facts.today.end else "open"
