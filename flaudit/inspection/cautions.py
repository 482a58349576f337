"""What an analyst should know about a valid log before relying on it, from its records alone."""

from collections.abc import Iterator

from flaudit.roundlog import RoundLog
from flaudit.roundlog.attendance import attendance_of
from flaudit.roundlog.oddities import oddities_of
from flaudit.roundlog.rules import class_names_problem
from flaudit.roundlog.schema import Round


def cautions_of(log: RoundLog) -> list[str]:
    """Return each caution once, with the first round that calls for it."""
    rounds: dict[str, list[int]] = {}
    times = log.times()
    for number, record in log.rounds.items():
        is_misdated = record.time is not None and number not in times
        for caution in (*_of_round(record), *["its time is out of order, and is not used"] * is_misdated):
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
        yield f"the server {cause}, so only the updates' direction can be checked, and not their weights"
    if problem := class_names_problem(log.run):
        yield f"{problem}, so the names are not used"
    if log.lists_clients_at_start:
        yield "round 0 is the initial model, so the clients that it lists are not counted"
    attendance = attendance_of(log)
    is_address = any(client.startswith(("ipv4:", "ipv6:")) for client in attendance.sampled)
    if is_address or (len(attendance.rounds) > 2 and max(map(len, attendance.sampled.values())) == 1):
        yield "the client ids look temporary, so one partner may have several; give them aliases"


def _of_round(record: Round) -> Iterator[str]:
    notes = (record.source or {}).get("notes")
    yield from map(str, notes) if isinstance(notes, list) else ()
    if record.gap:
        yield record.gap
    if record.updates and not record.has_all_updates:
        yield "some aggregated updates are missing, so it cannot be replayed"
    claims = [entry.claimed_weight for entry in record.participants or () if entry.claimed_weight is not None]
    if claims and not sum(claims):
        yield "the claimed weights sum to 0"
    yield from (f"client {client!r} {deed}" for client, _, deed in oddities_of(record))
