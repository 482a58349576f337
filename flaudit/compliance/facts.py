"""What every check may look at, and what it gives back."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Literal, NamedTuple

from flaudit.compliance.dates import Period
from flaudit.compliance.manifest import Manifest, Terms
from flaudit.errors import InsufficientEvidenceError
from flaudit.findings import Findings
from flaudit.findings.schema import ClientFinding, Erasure
from flaudit.roundlog import RoundLog
from flaudit.roundlog.attendance import Attendance, attendance_of
from flaudit.support.records import MAX_ROUNDS

Status = Literal["gap", "unknown", "declared", "evidenced", "not_applicable"]
"""Worst first. A rule has the worst status of its observations."""


class Observation(NamedTuple):
    """One thing that a check saw. The note never holds a client's id, so that ids can be replaced."""

    status: Status
    note: str
    client: str | None = None
    rounds: Sequence[int] = ()


UNATTENDED = "The log does not say who took part."
UNDATED = "The log gives no time for these rounds."


def missing(key: str, client: str | None = None) -> Observation:
    """Return the observation that the manifest lacks a value."""
    return Observation("unknown", f"The manifest does not give {key}.", client)


@dataclass(frozen=True)
class Facts:
    """A log, the findings about it, the operator's manifest, and the day on which the law is read."""

    log: RoundLog
    findings: Findings
    manifest: Manifest
    as_of: date

    @cached_property
    def attendance(self) -> Attendance:
        """Which client took part in which rounds."""
        return attendance_of(self.log)

    @cached_property
    def terms(self) -> dict[str, Terms]:
        """The terms of each client in the log."""
        return {client: self.manifest.terms_of(client) for client in self.attendance.sampled}

    @cached_property
    def training_rounds(self) -> range:
        """Every round after the starting model, recorded or not."""
        rounds = range(min(self.log.rounds) + 1, max(self.log.rounds) + 1)
        if len(rounds) > MAX_ROUNDS:
            raise InsufficientEvidenceError(f"the log spans {len(rounds)} rounds; a report's limit is {MAX_ROUNDS}")
        return rounds

    @cached_property
    def times(self) -> dict[int, datetime]:
        """The time of each dated round, unless it contradicts another's."""
        return self.log.times()

    @cached_property
    def days(self) -> dict[int, date]:
        """The day of each dated round, in UTC."""
        return {number: time.astimezone(UTC).date() for number, time in self.times.items()}

    @cached_property
    def unattended_rounds(self) -> list[int]:
        """The rounds of which the log does not say who took part."""
        rounds = self.log.rounds.outlines
        return [number for number in self.training_rounds if number not in rounds or rounds[number].sampled is None]

    @cached_property
    def verdict(self) -> str | None:
        """The verdict's word, or None if nothing was investigated."""
        return self.findings.verdict.verdict if self.findings.verdict else None

    @cached_property
    def suspects(self) -> list[ClientFinding]:
        """The flagged clients. Without a backdoor there are none, whatever a method flagged."""
        return list(self.findings.accused) if self.verdict == "backdoor" else []

    @cached_property
    def attack_rounds(self) -> list[int]:
        """The flagged rounds, likewise."""
        rounds = {*self.findings.flagged_rounds, *(number for suspect in self.suspects for number in suspect.rounds)}
        return sorted(rounds) if self.verdict == "backdoor" else []

    @cached_property
    def removals(self) -> dict[str, Erasure]:
        """For each client that `forget` was asked to take out, what came of it."""
        return {client: erasure for erasure in self.findings.of(Erasure) for client in erasure.clients}

    @property
    def today(self) -> Period:
        """The day of the report."""
        return Period.of_day(self.as_of)

    def if_past(self, moment: Period | None) -> Period | None:
        """Return the date of a deed, unless it lies after the day of the report: then it is only a plan."""
        return moment if moment and (moment.start.date() <= self.as_of or moment.end <= self.today.end) else None

    def senders(self) -> Iterator[tuple[str, Terms, list[int]]]:
        """Yield each client that trained, with its terms and its rounds."""
        return ((client, self.terms[client], rounds) for client, rounds in self.attendance.sent.items())

    def side_of(self, number: int, limit: Period) -> Literal["before", "after", "same-day", "undated"]:
        """Return where a round lies in relation to a date."""
        time = self.times.get(number)
        if time is None:
            return "undated"
        return "before" if time < limit.start else "after" if time >= limit.end else "same-day"

    def keep_off(
        self, side: Literal["before", "after"], limit: Period, client: str | None, rounds: Iterable[int], fault: str
    ) -> Iterator[Observation]:
        """Yield a gap for the rounds on the wrong side of a date, and a doubt for those that cannot be placed."""
        sides = defaultdict(list)
        for number in rounds:
            sides[self.side_of(number, limit)].append(number)
        if side in sides:
            yield Observation("gap", fault, client, sides[side])
        if "undated" in sides:
            yield Observation("unknown", UNDATED, client, sides["undated"])
        if "same-day" in sides:
            note = "These rounds fall on the very day that the manifest gives. Its time of day would settle it."
            yield Observation("unknown", note, client, sides["same-day"])


Check = Callable[[Facts], Iterable[Observation]]
