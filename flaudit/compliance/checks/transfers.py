"""Data that leaves the EEA: updates on their way to the server, and models on their way to clients."""

from collections.abc import Iterator, Sequence

from flaudit.compliance.dates import Period
from flaudit.compliance.facts import Facts, Observation, missing
from flaudit.compliance.law import LAW


def to_server(facts: Facts) -> Iterator[Observation]:
    """Clients in the EEA send updates to a server outside it."""
    operator = facts.manifest.operator
    if operator.country is None:
        yield missing("operator.country")
        return
    if operator.country in LAW.eea:
        yield Observation("not_applicable", "The server is declared to be in the EEA.")
        return
    for client, terms, rounds in facts.senders():
        if terms.country is None:
            yield missing("country", client)
        elif terms.country in LAW.eea:
            for seen in _leg(facts, client, operator.country, rounds):
                if seen.status == "gap" and operator.setting == "cross-device":
                    note = "No cover is declared. Whether a person's own device makes a transfer needs a decision."
                    yield seen._replace(status="unknown", note=note)
                else:
                    yield seen


def to_clients(facts: Facts) -> Iterator[Observation]:
    """The server sends a model outside the EEA: from within it, or onward once it holds updates from there."""
    server = facts.manifest.operator.country
    if server is None:
        yield missing("operator.country")
        return
    firsts = [
        rounds[0] for client, rounds in facts.attendance.aggregated.items() if facts.terms[client].country in LAW.eea
    ]
    since = -1 if server in LAW.eea else min(firsts, default=facts.training_rounds.stop)
    for client, rounds in facts.attendance.sampled.items():
        country = facts.terms[client].country
        if country is None:
            yield missing("country", client)
        elif country not in LAW.eea and country != server and rounds[-1] > since:
            yield from _leg(facts, client, country, [number for number in rounds if number > since])


def _leg(facts: Facts, client: str, country: str, rounds: Sequence[int]) -> Iterator[Observation]:
    """Judge each round by the adequacy decision of its date and, failing that, by the declared safeguard."""
    terms, decision = facts.terms[client], LAW.adequacy.get(country)
    is_claimed = terms.transfer_mechanism == "adequacy" or (terms.transfer_mechanism, country) == ("dpf", "US")
    if decision and decision.only is None:
        first, last = Period.of_day(decision.since), Period.of_day(decision.until)
        rounds = [
            number
            for number in rounds
            if facts.side_of(number, first) in ("before", "undated") or facts.side_of(number, last) == "after"
        ]
        yield Observation("evidenced", f"An adequacy decision covered {country} on each round's date.")
    if not rounds:
        return
    fault = f"Data went to {country} with no adequacy decision or safeguard in force."
    if terms.transfer_mechanism in ("scc", "bcr", "other"):
        yield Observation("declared", "A declared safeguard was in force on each round's date.")
        yield from (
            _within_terms(facts, client, rounds, fault) if terms.transfer_from else [missing("transfer_from", client)]
        )
    elif decision is None or (country == "US" and not is_claimed):
        yield Observation("gap", fault, client, rounds)
    else:
        yield from facts.keep_off("before", Period.of_day(decision.since), client, rounds, fault)
        yield from facts.keep_off("after", Period.of_day(decision.until), client, rounds, fault)
        if decision.only and is_claimed:
            warning = " That decision is under appeal, so keep a fallback." if country == "US" else ""
            yield Observation("declared", f"Relies on the decision for {decision.only}.{warning}", client)
            yield from _within_terms(facts, client, rounds, fault)
        elif decision.only:
            note = f'The decision for {country} covers only {decision.only}. If it does, declare "adequacy".'
            yield Observation("unknown", note, client, rounds)


def _within_terms(facts: Facts, client: str, rounds: Sequence[int], fault: str) -> Iterator[Observation]:
    terms = facts.terms[client]
    if terms.transfer_from:
        yield from facts.keep_off("before", terms.transfer_from, client, rounds, fault)
    if terms.transfer_until:
        yield from facts.keep_off("after", terms.transfer_until, client, rounds, fault)
