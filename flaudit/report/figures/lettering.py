"""Other people's text in a figure, legible whichever fonts are installed."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes

from flaudit.support.wording import printable

_OWN_FAMILY = "DejaVu Sans"  # It comes with matplotlib.
_MAX_NAME, _MAX_SPELLED, _SMALL = 16, 60, 6.5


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
    shortened = [_shortened(printable(name)) for name in names.values()]
    labels = list(map(lettered, shortened))
    # An SVG's text is set by the viewer, who may have the font that this machine lacks.
    is_svg = matplotlib.rcParams["savefig.format"] == "svg"
    texts = [f"{name}  " * (is_svg and text != name) + text for name, (text, _) in zip(shortened, labels, strict=True)]
    axes.set_yticks(list(names), texts)
    for tick, (text, families) in zip(axes.get_yticklabels(), labels, strict=True):
        tick.set_fontfamily(families)
        if len(text) > _MAX_NAME:
            tick.set_fontsize(_SMALL)


def _shortened(name: str) -> str:
    """Return a name that fits beside an axis. Long ids mostly differ at their ends, so both are kept."""
    short, room = name, _MAX_NAME
    while len(short) > _MAX_NAME or len(lettered(short)[0]) > _MAX_SPELLED:
        if len(name) > room:
            short = f"{name[: (room - 1) // 2]}\N{HORIZONTAL ELLIPSIS}{name[-(room // 2) :]}"
        room -= 1
    return short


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
