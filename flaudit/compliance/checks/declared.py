"""What several checks ask of the manifest."""

from collections.abc import Iterator

from flaudit.compliance.facts import Facts, Observation, missing
from flaudit.compliance.manifest import Request


def each_client_gives(facts: Facts, key: str, fault: str) -> Iterator[Observation]:
    """Yield a gap for each client without a value, unless none has one: then the manifest is merely unfilled."""
    if not any(getattr(terms, key) for terms in (facts.manifest.defaults, *facts.terms.values())):
        yield missing(f"any client's {key}")
        return
    for client, terms, rounds in facts.senders():
        if getattr(terms, key):
            yield Observation("declared", f"The manifest gives each client's {key}.")
        else:
            yield Observation("gap", fault, client, rounds)


def requests_of(facts: Facts, kind: str) -> list[Request]:
    """Return the requests of one kind."""
    return [request for request in facts.manifest.requests if request.kind == kind]


def no_requests(facts: Facts) -> Observation:
    """Return what an empty register means: nothing, from a manifest that does not even name its laws."""
    if facts.manifest.operator.regimes is None:
        return Observation("unknown", "The manifest lists no such request, but gives no operator.regimes either.")
    return Observation("not_applicable", "The manifest lists no such request.")
