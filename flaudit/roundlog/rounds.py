"""A log's round records in little memory. As objects, those of a long log would take gigabytes."""

import threading
import zlib
from collections.abc import Iterator, Mapping
from functools import lru_cache

from flaudit.roundlog.schema import Round

_PARSED_BYTES = 4 * 2**20  # Of JSON: about 20,000 updates, and ten times as much memory.
_RECENT = 4


class Rounds(Mapping[int, Round]):
    """Checked records by number, in order. Past the first few megabytes they are compressed, and parsed on demand.

    So go through them in order: each thread remembers only the last few.
    """

    def __init__(self) -> None:
        self._records: dict[int, Round | bytes] = {}
        self._size, self._local = 0, threading.local()

    def add(self, record: Round, raw: bytes) -> None:
        """Append a record, which was parsed from these bytes."""
        self._size += len(raw)
        self._records[record.round] = record if self._size <= _PARSED_BYTES else zlib.compress(raw, 1)

    def __getitem__(self, number: int) -> Round:
        held = self._records[number]
        if not isinstance(held, bytes):
            return held
        if not hasattr(self._local, "parsed"):
            self._local.parsed = lru_cache(_RECENT)(lambda packed: Round.from_json(zlib.decompress(packed)))
        record: Round = self._local.parsed(held)
        return record

    def __contains__(self, number: object) -> bool:
        return number in self._records

    def __iter__(self) -> Iterator[int]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)
