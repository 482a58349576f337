"""A log's round records in little memory. As objects, those of a long log would take gigabytes."""

import math
import tempfile
import threading
import weakref
import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import IO, NamedTuple

from flaudit.roundlog.schema import Round

_PARSED_BYTES = 4 * 2**20  # Of JSON: about 20,000 updates, and ten times as much memory.
_RECENT = 4


class Outline(NamedTuple):
    """What is asked of every round again and again. `sampled` is None if nobody knows who took part."""

    sampled: int | None
    stored: int
    has_all_updates: bool
    has_gap: bool


class Sender(NamedTuple):
    """What a round's record says of a stored update, apart from its digest and metrics."""

    client: str
    status: str
    weight: float
    claimed_weight: float | None


class Rounds(Mapping[int, Round]):
    """Checked records by number, in order. Those of a long log wait in a nameless file, and are parsed on demand.

    So go through them in order: each thread remembers only the last few. The file holds the very bytes that were
    checked, which the log may no longer do.

    Attributes:
        outlines: By number. They cost no parsing.
    """

    def __init__(self) -> None:
        self._parsed: dict[int, Round] = {}
        self._size, self._local, self._lock = 0, threading.local(), threading.Lock()
        self._packed, self._offsets = tempfile.SpooledTemporaryFile(_PARSED_BYTES), array("q", [0])  # noqa: SIM115
        weakref.finalize(self, self._packed.close)
        self.outlines: dict[int, Outline] = {}
        self._distinct: dict[Outline, Outline] = {}  # Rounds that are alike share one.
        self._numbers, self._stored_before, self._positions = array("q"), array("q", [0]), array("i")
        self._senders: list[tuple[str, str]] = []
        self._known: dict[tuple[str, str], tuple[str, str]] = {}  # So do a client's updates.
        self._weights, self._claims = array("d"), array("d")

    def add(self, record: Round, raw: bytes) -> None:
        """Append a record, which was parsed from these bytes. All are added before any is read."""
        self._size += len(raw)
        self._offsets.append(self._offsets[-1] + self._packed.write(zlib.compress(raw, 1)))
        self._parsed[record.round] = record
        if self._size > _PARSED_BYTES:
            self._parsed.clear()
        sampled = None if record.participants is None else len(record.participants)
        updates = record.updates
        outline = Outline(sampled, len(updates), record.has_all_updates, bool(record.gap))
        self.outlines[record.round] = self._distinct.setdefault(outline, outline)
        self._numbers.append(record.round)
        for position, entry in updates:
            self._positions.append(position)
            self._senders.append(self._known.setdefault(sender := (entry.client, entry.status), sender))
            self._weights.append(entry.weight or 0.0)
            self._claims.append(math.nan if entry.claimed_weight is None else entry.claimed_weight)
        self._stored_before.append(len(self._positions))

    def stored_until(self, number: int) -> int:
        """Return how many updates are stored in this round and all before it."""
        return self._stored_before[bisect_right(self._numbers, number)]

    def updates_from(self, index: int) -> Iterator[tuple[int, int, Sender]]:
        """Yield each stored update's round, position and sender, from the one that so many others precede.

        No record is parsed for that.
        """
        while index < len(self._positions):
            at = bisect_right(self._stored_before, index) - 1
            number, end = self._numbers[at], self._stored_before[at + 1]
            for own in range(index, end):
                claim = None if math.isnan(self._claims[own]) else self._claims[own]
                yield number, self._positions[own], Sender(*self._senders[own], self._weights[own], claim)
            index = end

    def __getitem__(self, number: int) -> Round:
        if self._parsed or number not in self.outlines:
            return self._parsed[number]
        if not hasattr(self._local, "parsed"):
            self._local.parsed = lru_cache(_RECENT)(partial(_unpacked, self._packed, self._offsets, self._lock))
        record: Round = self._local.parsed(bisect_left(self._numbers, number))
        return record

    def __contains__(self, number: object) -> bool:
        return number in self.outlines

    def __iter__(self) -> Iterator[int]:
        return iter(self.outlines)

    def __len__(self) -> int:
        return len(self.outlines)


def _unpacked(file: IO[bytes], offsets: Sequence[int], lock: threading.Lock, at: int) -> Round:
    with lock:
        file.seek(offsets[at])
        packed = file.read(offsets[at + 1] - offsets[at])
    return Round.from_json(zlib.decompress(packed))
