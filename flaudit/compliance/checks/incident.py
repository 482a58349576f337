"""How the operator answered an attack."""

from collections.abc import Iterator

from flaudit.compliance.clocks import State, clocks_of
from flaudit.compliance.facts import Facts, Observation, Status, missing
from flaudit.compliance.lineage import backdoor_lineage

_NOTICES: dict[State, tuple[Status, str]] = {
    "overdue": ("gap", "Declared as required, and not sent by its deadline"),
    "sent-late": ("gap", "Sent after its deadline"),
    "due-today": ("unknown", "Not yet sent, and due on the day of this report; the time may have passed"),
    "undecided": ("unknown", "The manifest holds no decision on"),
    "open": ("unknown", "Declared as required, and not yet sent"),
    "sent-untimed": ("unknown", "Sent, but the dates do not show whether in time"),
    "sent": ("declared", "Sent in time"),
    "not-required": ("declared", "Declared as not required"),
    "not-in-force": ("not_applicable", "Not in force"),
}


def flagged_aggregated(facts: Facts) -> Iterator[Observation]:
    """Once a client is known to be flagged, its updates stay out of the model."""
    incident = facts.manifest.incident
    detected = incident.detected_at or incident.aware_at
    if not facts.suspects:
        yield _without_finding(facts)
    elif detected is None:
        yield missing("incident.detected_at or incident.aware_at")
    else:
        yield Observation("evidenced", f"The log shows no flagged client aggregated after {detected}.")
        for suspect in facts.suspects:
            rounds = facts.attendance.aggregated.get(suspect.client, [])
            yield from facts.keep_off("after", detected, suspect.client, rounds, f"Still aggregated after {detected}.")


def containment(facts: Facts) -> Iterator[Observation]:
    """The models that hold the backdoor were taken out of use."""
    contained, lineage = facts.manifest.incident.contained_at, backdoor_lineage(facts)
    if facts.verdict != "backdoor":
        yield _without_finding(facts)
    elif contained is None:
        note = "The manifest does not give incident.contained_at."
        yield Observation("unknown", note, rounds=lineage.checkpoints if lineage else ())
    elif not facts.if_past(contained):
        yield Observation("unknown", f"incident.contained_at, {contained}, lies after the day of this report.")
    elif later := [
        number for number in facts.attack_rounds if number in facts.days and facts.side_of(number, contained) == "after"
    ]:
        yield Observation(
            "unknown", f"incident.contained_at, {contained}, is before these attack rounds.", rounds=later
        )
    else:
        yield Observation("declared", f"The manifest dates the withdrawal {contained}.")


def notifications(facts: Facts) -> Iterator[Observation]:
    """Each notice that the operator holds to be required went out by its deadline."""
    clocks = clocks_of(facts)
    if not clocks:
        yield Observation("not_applicable", "No incident is found or declared.")
    for state, (status, words) in _NOTICES.items():
        if names := [clock.id for clock in clocks if clock.state == state]:
            yield Observation(status, f"{words}: {', '.join(names)}.")


def _without_finding(facts: Facts) -> Observation:
    if facts.verdict == "no-evidence":
        return Observation("not_applicable", "No backdoor was found for these samples.")
    if facts.verdict == "backdoor":
        return Observation("unknown", "No client could be named.")
    return Observation("unknown", "No attack is established, or ruled out.")
