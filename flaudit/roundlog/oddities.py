"""What is odd about a log's clients."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from flaudit.aggregation import length
from flaudit.roundlog.reader import RoundLog
from flaudit.roundlog.schema import Round
from flaudit.support.wording import listed

_DOMINANT = 1000  # Times all the other claims together.
_ENORMOUS = 1e12


class Oddity(NamedTuple):
    """A client, a short code, and what the client did, in words that follow its name."""

    client: str
    reason: str
    deed: str


def oddities_of(record: Round) -> Iterator[Oddity]:
    """Yield each update that another client also sent, and each claimed weight that no honest client would give."""
    participants = record.participants or ()
    sent = dict.fromkeys((entry.client, entry.update.sha256) for entry in participants if entry.update)
    copies = Counter(digest for _, digest in sent)
    for client, digest in sent:
        if copies[digest] > 1:
            yield Oddity(client, "duplicate-update", "sent the same update as another client")
    claims = [(entry.client, entry.claimed_weight) for entry in participants if entry.claimed_weight is not None]
    # Not the total minus the claim, which an enormous claim would round to 0.
    *smaller, largest = sorted(abs(claim) for _, claim in claims) or [0.0]
    is_dominant = largest > _DOMINANT * sum(smaller) > 0
    for client, claim in claims:
        if claim < 0:
            yield Oddity(client, "absurd-weight", "claimed a negative weight")
        elif is_dominant and claim == largest:
            yield Oddity(client, "absurd-weight", f"claimed over {_DOMINANT} times the weight of all others")


def blame_for_overflow(log: RoundLog, released: int) -> str:
    """Return a clause that names the first round and clients whose aggregated updates could ruin a model, if any."""
    for number, record in log.rounds.items():
        sent = [(at, sender) for at, sender in record.aggregated if sender.update and number <= released]
        if clients := [repr(sender.client) for at, sender in sent if not length(log.update(number, at)) < _ENORMOUS]:
            return f" (in round {number}, the update of {listed(clients, 5)} is enormous or not finite)"
    return ""
