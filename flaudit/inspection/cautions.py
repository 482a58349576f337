"""What an analyst should know about a valid log before relying on it, from its records alone."""

from collections import Counter
from collections.abc import Iterator

from flaudit.roundlog import RoundLog
from flaudit.roundlog.oddities import oddities_of
from flaudit.roundlog.schema import Round


def cautions_of(log: RoundLog) -> list[str]:
    """Return each caution once, with the first round that calls for it."""
    rounds: dict[str, list[int]] = {}
    for number, record in log.rounds.items():
        for caution in _of_round(record):
            rounds.setdefault(caution, []).append(number)
    return [*_of_run(log)] + [
        f"round {first}{f' and {len(later)} more' if later else ''}: {caution}"
        for caution, (first, *later) in rounds.items()
    ]


def _of_run(log: RoundLog) -> Iterator[str]:
    server = log.run.aggregation
    if not log.sealed:
        yield "the log was not sealed, so later rounds may be missing"
    if log.rounds.stored_until(max(log.rounds)) and not server.can_replay:
        cause = "declares noise" if server.noise_std else "has an unknown rule"
        yield f"the server {cause}, so no replay confirms the updates' payload, weights or round numbers"
    counts, attended = Counter[str](), 0
    for record in log.rounds.values():
        counts.update({participant.client for participant in record.participants or ()})
        attended += bool(record.participants)
    is_address = any(client.startswith(("ipv4:", "ipv6:")) for client in counts)
    if is_address or (attended > 2 and max(counts.values()) == 1):
        yield "the client ids look temporary, so one partner may have several; give them aliases"


def _of_round(record: Round) -> Iterator[str]:
    notes = (record.source or {}).get("notes")
    yield from map(str, notes) if isinstance(notes, list) else ()
    if record.gap:
        yield record.gap
    if record.updates and not record.has_all_updates:
        yield "some aggregated updates are missing, so it cannot be replayed"
    claims = [one.claimed_weight for one in record.participants or () if one.claimed_weight is not None]
    if claims and not sum(claims):
        yield "the claimed weights sum to 0"
    yield from (f"client {client!r} {deed}" for client, _, deed in oddities_of(record))
