"""A stream's lines in compressed blocks. A long log has millions, and as objects each would take a kilobyte."""

import zlib
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import itemgetter
from typing import NamedTuple

from flaudit.findings.schema import Finding, Step

Line = tuple[type[Finding], bytes]
"""A record's class, and its JSON."""
_LINES = 1024


class Block(NamedTuple):
    """Neighbouring lines that hold valid records of one class. A step has a block to itself."""

    kind: type[Finding]
    packed: bytes

    def text(self) -> bytes:
        """Return the lines, each with its newline."""
        return zlib.decompress(self.packed)

    def records(self) -> Iterator[Finding]:
        """Yield the records, parsed anew."""
        return map(self.kind.from_json, self.text().split(b"\n")[:-1])


def pack(lines: Iterable[Line]) -> Iterator[Block]:
    """Yield blocks, while holding only one block's lines."""
    for kind, alike in groupby(lines, itemgetter(0)):
        while text := b"".join(line + b"\n" for _, line in islice(alike, 1 if kind is Step else _LINES)):
            yield Block(kind, zlib.compress(text, 1))
