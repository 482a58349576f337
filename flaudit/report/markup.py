"""A document as HTML or Markdown. This is the one place where text is escaped for either."""

import base64
import re
from collections.abc import Iterable
from typing import Literal

import jinja2

from flaudit.report.blocks import Block, Cell
from flaudit.support.wording import printable

_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}
# Besides Markdown's own marks: mentions, formulas, and what would turn an address into a link.
_MARKDOWN_MARKS = re.compile(r"[<>&\\`*_\[\]|#~$@]|:(?=//)|(?<=www)\.", re.IGNORECASE)


class _Verbatim(str):
    """Text in an indented block, where Markdown reads no marks."""


def lay_out(title: str, byline: str, blocks: Iterable[Block], language: Literal["html", "markdown"]) -> bytes:
    """Return the document in one of the two languages."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("flaudit.report"),
        autoescape=language == "html",
        finalize=_as_html_text if language == "html" else _as_markdown_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {
        "kind": lambda block: type(block).__name__,
        "cell": lambda cell: cell if isinstance(cell, Cell) else Cell(cell),
        "verbatim": _Verbatim,
        "base64": lambda raw: base64.b64encode(raw).decode(),
    }
    return environment.get_template(f"{language}.jinja").render(title=title, byline=byline, blocks=blocks).encode()


def _as_html_text(value: object) -> str:
    return printable(str(value))


def _as_markdown_text(value: object) -> str:
    if isinstance(value, _Verbatim):
        return printable(value)
    return _MARKDOWN_MARKS.sub(lambda mark: _ENTITIES.get(mark[0], f"\\{mark[0]}"), printable(str(value)))
