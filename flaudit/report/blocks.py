"""The parts of a document, which HTML and Markdown each lay out. All of their text is plain text."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Heading:
    """Starts a section or, at level 3, a part of one. With the style `part`, it starts a printed page too."""

    text: str
    level: int = 2
    style: str = ""


@dataclass(frozen=True)
class Paragraph:
    """Its style is a class of the page: `note`, `warning`, or none."""

    text: str
    style: str = ""


@dataclass(frozen=True)
class Banner:
    """The verdict. Its style is the outcome's word."""

    headline: str
    text: str
    style: str


@dataclass(frozen=True)
class Items:
    """A list, numbered if its order matters."""

    items: Sequence[str]
    is_numbered: bool = False


@dataclass(frozen=True)
class Cell:
    """A table cell with a main text, smaller lines under it, a class of the page, and perhaps a bar in per cent."""

    text: str
    small: Sequence[str] = ()
    style: str = ""
    bar: int | None = None


@dataclass(frozen=True)
class Table:
    """Columns are named, with their widths in per cent."""

    columns: dict[str, int]
    rows: Sequence[Sequence[str | Cell]]


@dataclass(frozen=True)
class Picture:
    """A drawing, and how to read it."""

    title: str
    caption: str
    svg: bytes


@dataclass(frozen=True)
class Quote:
    """Somebody's text in pieces, each with whether it is marked, and how to read the marks."""

    pieces: Sequence[tuple[str, bool]]
    caption: str = ""

    @property
    def text(self) -> str:
        """All of it, with brackets for the marks."""
        return "".join(f"[{text}]" if is_marked else text for text, is_marked in self.pieces)


@dataclass(frozen=True)
class Code:
    """Lines to be typed."""

    lines: Sequence[str]


Block = Heading | Paragraph | Banner | Items | Table | Picture | Quote | Code
