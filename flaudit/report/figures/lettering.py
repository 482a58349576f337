"""Other people's text in a figure, legible whichever fonts are installed."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes

from flaudit.support.wording import printable

_OWN_FAMILY = "DejaVu Sans"  # It comes with matplotlib.
_MAX_NAME = 16


def lettered(text: str) -> tuple[str, list[str]]:
    """Return the text with an escape for each character that no installed font has, and the fonts for the rest."""
    families = [_family_with(character) for character in printable(text)]
    pieces = (
        character if family else character.encode("unicode_escape").decode()
        for character, family in zip(printable(text), families, strict=True)
    )
    return "".join(pieces), ["sans-serif", *sorted(set(filter(None, families)) - {_OWN_FAMILY})]


def name_rows(axes: Axes, names: Mapping[float, str]) -> None:
    """Write names at these heights beside the axes."""
    labels = [_label(printable(name)) for name in names.values()]
    axes.set_yticks(list(names), [text for text, _ in labels])
    for tick, (_, families) in zip(axes.get_yticklabels(), labels, strict=True):
        tick.set_fontfamily(families)


def _label(name: str) -> tuple[str, list[str]]:
    if len(name) > _MAX_NAME:  # Long ids mostly differ at their ends, so both are kept.
        name = f"{name[:7]}\N{HORIZONTAL ELLIPSIS}{name[-8:]}"
    text, families = lettered(name)
    if text == name:
        return text, families
    lines = [lettered(name[at : at + _MAX_NAME // 2])[0] for at in range(0, len(name), _MAX_NAME // 2)]
    # An SVG's text is set by the viewer, who may have the font that this machine lacks.
    is_svg = matplotlib.rcParams["savefig.format"] == "svg"
    return f"{name}  " * is_svg + "\n".join(lines), families


@cache
def _family_with(character: str) -> str | None:
    """Return the first installed family that can draw a character."""
    # The last resort has a box for every character.
    fonts = [
        font for font in font_manager.fontManager.ttflist if "lastresort" not in font.name.lower().replace(" ", "")
    ]
    for font in sorted(fonts, key=lambda font: (font.name != _OWN_FAMILY, "Sans" not in font.name, font.name)):
        is_regular = font.style == "normal" and font.weight in (400, 500, "normal") and Path(font.fname).is_file()
        if is_regular and font_manager.get_font(font.fname).get_char_index(ord(character)):
            return font.name
    return None
