"""Writing to the terminal. Text from logs and streams is shown, never obeyed."""

import sys
from collections.abc import Iterable, Sequence

from flaudit.support.wording import printable


def say(message: str) -> None:
    """Write a message to standard error."""
    print(f"flaudit: {printable(message)}", file=sys.stderr)


def write_bytes(raw: bytes) -> None:
    """Write to standard output through a file of our own, so that a full disk is an error here and now."""
    with open(sys.stdout.fileno(), "wb", closefd=False) as output:
        output.write(raw)


def write_lines(lines: Iterable[str]) -> None:
    """Write lines of text to standard output."""
    write_bytes(
        "".join(f"{printable(line).rstrip()}\n" for line in lines).encode(sys.stdout.encoding, "backslashreplace")
    )


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """Return rows as lines with aligned columns."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells]
