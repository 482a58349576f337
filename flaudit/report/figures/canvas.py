"""Drawing figures for a page or for a file of their own, the same bytes every time."""

import io
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox

from flaudit.report.blocks import Paragraph, Picture, Quote
from flaudit.report.figures.lettering import lettered

INK, RED, GREY, BLUE = "#1b2430", "#c1272d", "#8793a3", "#1d4e89"
_WIDTH, _LEFT = 8.0, 0.15
_STYLE = {
    "svg.hashsalt": "flaudit",
    "svg.fonttype": "none",  # The browser sets the text, so ids in any script can be read.
    "text.parse_math": False,
    "text.hinting": "no_hinting",  # Otherwise text changes its width between the layout and the file.
    "font.size": 8.5,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "text.color": INK,
    "axes.titlesize": 9,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
_NO_METADATA = {"svg": ["Date", "Creator", "Format", "Type"], "pdf": ["CreationDate"], "png": ["Software"]}


class Chart(NamedTuple):
    """A figure that is yet to be drawn, at the page's width and this height in inches."""

    title: str
    caption: str
    height: float
    draw: Callable[[FigureBase], None]

    def picture(self) -> Picture:
        """Return it as a part of a page."""
        return Picture(self.title, self.caption, as_svg(self.height, self.draw))


Panel = Chart | Paragraph | Quote
"""A chart, a sentence on why there is none, or a sample's text."""


def as_svg(height: float, draw: Callable[[Figure], None]) -> bytes:
    """Return a figure of the page's width and this height in inches."""
    with _own_style("svg"):
        figure = Figure(figsize=(_WIDTH, height))
        figure.subplots_adjust(left=_LEFT, right=0.98, bottom=0.45 / height, top=1 - 0.25 / height)
        draw(figure)
        widths = [tick.get_window_extent().width for axes in figure.axes for tick in axes.get_yticklabels()]
        figure.subplots_adjust(left=max(_LEFT, round(max(widths, default=0) / figure.bbox.width + 0.03, 2)))
        return _saved(figure, "svg")


def as_sheet(panels: Sequence[Panel], format: str) -> bytes:
    """Return panels one under another, with their titles and captions, as `svg`, `png` or `pdf`."""
    heights = [panel.height + 0.7 if isinstance(panel, Chart) else 0.4 for panel in panels]
    with _own_style(format):
        figure = Figure(figsize=(_WIDTH, sum(heights)), layout="constrained")
        parts = figure.subfigures(len(panels), squeeze=False, height_ratios=heights).flat
        for panel, part in zip(panels, parts, strict=True):
            if isinstance(panel, Chart):
                part.suptitle(panel.title, fontsize=10, fontweight="bold")
                part.supxlabel(textwrap.fill(panel.caption, 130), fontsize=8)
                panel.draw(part)
            else:
                text, families = lettered(panel.text)
                part.text(0.5, 0.5, textwrap.fill(text, 120), ha="center", va="center", fontfamily=families)
        _fix_layout(figure)
        return _saved(figure, format)


def over_rounds(axes: Axes, marked: Sequence[range]) -> Axes:
    """Return the axes with whole rounds along the bottom, and red bands over some."""
    bands = [(span.start - 0.5, len(span)) for span in marked]
    axes.broken_barh(bands, (0, 1), transform=axes.get_xaxis_transform(), color=RED, alpha=0.22, linewidth=0.5)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.margins(x=0.01)
    axes.set_xlabel("Round")
    return axes


@contextmanager
def _own_style(format: str) -> Iterator[None]:
    """Set the user's own matplotlib settings aside."""
    with matplotlib.style.context(_STYLE | {"savefig.format": format}, after_reset=True), warnings.catch_warnings():
        if format == "svg":  # The viewer sets its text.
            warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def _fix_layout(figure: Figure) -> None:
    """Solve the layout once, and round it: the solver's last digits differ from run to run."""
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    for part in figure.subfigs:
        part.bbox_relative.set_points(part.bbox_relative.get_points().round(6))
        for text in part.texts:
            x, y = text.get_position()
            text.set_position((round(x, 6), round(y, 6)))
    for axes in figure.axes:
        axes.set_position(Bbox(axes.get_position(original=True).get_points().round(6)))


def _saved(figure: Figure, format: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(
        file, format=format, metadata=dict.fromkeys(_NO_METADATA[format]), dpi=150 if format == "png" else 100
    )
    return file.getvalue()
