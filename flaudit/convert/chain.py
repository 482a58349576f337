"""Which of a damaged log's records can still be believed."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from flaudit.errors import RuleError
from flaudit.roundlog import Layout, names
from flaudit.roundlog.damaged import Candidate
from flaudit.roundlog.parsing import AnyRecord, parse_record, parse_run
from flaudit.roundlog.rules import check_round, check_run
from flaudit.roundlog.schema import Round, Run, Seal


class Link(NamedTuple):
    """A round record that nothing contradicts.

    Attributes:
        is_confirmed: Whether a later record, or the seal, holds its digest.
        follows: Whether the record before it is also kept.
    """

    record: Round
    is_confirmed: bool
    follows: bool


@dataclass(frozen=True)
class Chain:
    """The records that are left.

    Attributes:
        seal: The seal, if it can be read.
        is_whole_at_end: Whether the last link is known to be the log's last round.
    """

    run: Run
    layout: Layout
    links: list[Link]
    seal: Seal | None
    is_whole_at_end: bool


def chain_of(found: list[Candidate]) -> Chain:
    """Keep each record unless its successor names another digest: an edited one must not gain a new, valid chain.

    Raises:
        RuleError: The run record is lost or was altered.
    """
    rounds = _by_digest(Round, found)
    seal = next(iter(_by_digest(Seal, [text for text in found if text.name in (None, names.SEAL)]).values()), None)
    named = {record.previous for record in rounds.values()} | ({seal.sha256} if seal else set())
    misplaced = {digest for text in found if (digest := _digest(text.raw)) in rounds and _moved(text, rounds[digest])}
    run_digest, run = _run_of(found, named)
    layout, numbers = check_run(run), sorted({record.round for record in rounds.values()})
    # An earliest record that looks like a starting model must name the run record.
    starts = (start for start in rounds.values() if start.round == numbers[0])
    if run_digest not in named and any(not start.round or (start.model and not start.participants) for start in starts):
        raise RuleError("RL-009", "the run record was altered, and no round can be read without it")
    after_gap = {record.round for record in rounds.values() if record.gap}
    succeeded = {before for before, after in pairwise(numbers) if after == before + 1 or after in after_gap}
    kept: dict[int, tuple[str, Round]] = {}
    for digest, record in rounds.items():
        is_contradicted = record.round in succeeded or (seal is not None and record.round >= seal.round)
        if digest in named or not (is_contradicted or digest in misplaced):
            with suppress(RuleError):
                check_round(record, layout, is_first=False, version=run.version)
                if digest in named or record.round not in kept:
                    kept[record.round] = digest, record
    digests = {run_digest} | {digest for digest, _ in kept.values()}
    links = [Link(record, digest in named, record.previous in digests) for _, (digest, record) in sorted(kept.items())]
    return Chain(run, layout, links, seal, seal is not None and not seal.unfinished and seal.sha256 in digests)


def _digest(raw: bytes) -> str:
    return hashlib.sha256(raw).hexdigest()


def _moved(found: Candidate, record: Round) -> bool:
    return found.name not in (None, names.in_round(record.round, names.ROUND_RECORD))


def _by_digest(kind: type[AnyRecord], found: list[Candidate]) -> dict[str, AnyRecord]:
    records = {}
    for name, raw in found:
        with suppress(RuleError):
            records[_digest(raw)] = parse_record(kind, name or "", raw)
    return records


def _run_of(found: list[Candidate], named: set[str]) -> tuple[str, Run]:
    for _, raw in sorted(found, key=lambda text: _digest(text.raw) not in named):
        with suppress(RuleError):
            return _digest(raw), parse_run(raw)
    raise RuleError("RL-001", "the run record is lost or damaged, and no round can be read without it")
