"""What became of erasure requests."""

from collections.abc import Iterator

from dateutil.relativedelta import relativedelta

from flaudit.compliance.checks.declared import no_requests, requests_of
from flaudit.compliance.dates import Period
from flaudit.compliance.facts import Facts, Observation
from flaudit.compliance.lineage import erasure_lineage
from flaudit.findings.schema import Erasure


def in_a_month(facts: Facts) -> Iterator[Observation]:
    """One month, or three with notice."""
    return _in_time(facts, relativedelta(months=1), relativedelta(months=3))


def in_45_days(facts: Facts) -> Iterator[Observation]:
    """45 days, or 90 with notice."""
    return _in_time(facts, relativedelta(days=45), relativedelta(days=90))


def stored_updates(facts: Facts) -> Iterator[Observation]:
    """The log holds no update of a client whose erasure is said to be complete."""
    requests = requests_of(facts, "erasure")
    if not requests and not facts.removals:
        yield no_requests(facts)
    done = {request.client for request in requests if facts.if_past(request.completed) and request.scope == "client"}
    for client in dict.fromkeys([*(request.client for request in requests), *facts.removals]):
        if not (rounds := facts.attendance.stored.get(client)):
            yield Observation("evidenced", "This log holds no update of the client. It cannot speak for copies.")
        elif client in done:
            yield Observation("gap", "The erasure is declared complete, yet the log holds its updates.", client, rounds)
        else:
            yield Observation("unknown", "The log holds updates that an erasure may have to cover.", client, rounds)


def descendants(facts: Facts) -> Iterator[Observation]:
    """No log can show that a model has forgotten, so models that descend from the data need a decision."""
    if not requests_of(facts, "erasure") and not facts.removals:
        yield no_requests(facts)
    elif (lineage := erasure_lineage(facts)) is None:
        yield Observation("evidenced", "No update of these clients went into a model.")
    else:
        note = "Every model from the first of these rounds on descends from the client's data, and needs a decision."
        for client in lineage.clients:
            step = _removal(facts.removals.get(client))
            yield Observation("unknown", f"{note} {step}", client, facts.attendance.aggregated[client])


def _removal(erasure: Erasure | None) -> str:
    if erasure is None:
        return "Subtracting a client's updates is not erasure."
    if erasure.sha256 is None:
        return "flaudit forget was run, and wrote no model."
    return (
        f"flaudit forget took its contribution out of the model of round {erasure.released}, and wrote the model "
        f"{erasure.sha256[:12]}. That is a step toward erasure, and no proof of it."
    )


def _in_time(facts: Facts, usual: relativedelta, extended: relativedelta) -> Iterator[Observation]:
    requests = requests_of(facts, "erasure")
    if not requests:
        yield no_requests(facts)
    for request in requests:
        received, completed = request.received.start, facts.if_past(request.completed)
        due = Period.of_day(received.date() + (extended if request.extended else usual), received.tzinfo)
        if (completed or facts.today).start > due.end:
            state = f"was completed on {completed}" if completed else "is still open"
            yield Observation("gap", f"A request that was due by {due} {state}.", request.client)
        elif completed:
            yield Observation("declared", "The manifest dates each completion in time.")
        else:
            yield Observation("unknown", f"A request is open, and due by {due}.", request.client)
