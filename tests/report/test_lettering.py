import re
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib import font_manager

from flaudit.report.blocks import Paragraph
from flaudit.report.figures import lettering
from flaudit.report.figures.canvas import Chart, as_sheet

HOSPITAL, SCRIPT_A = "\u75c5\u9662", "\N{MATHEMATICAL SCRIPT CAPITAL A}"


@pytest.fixture(autouse=True)
def only_bundled_fonts(monkeypatch):
    """They have no Chinese, and have the script A only outside the default family."""
    folder, manager = Path(matplotlib.get_data_path()), font_manager.fontManager
    monkeypatch.setattr(manager, "ttflist", [font for font in manager.ttflist if folder in Path(font.fname).parents])
    lettering._family_with.cache_clear()
    yield
    lettering._family_with.cache_clear()


def chart(name):
    return Chart("", "", 1.0, lambda figure: lettering.name_rows(figure.add_subplot(), {0.5: name}))


def test_only_what_no_font_has_is_spelled_out():
    assert lettering.lettered("\u041a\u0438\u0457\u0432") == ("\u041a\u0438\u0457\u0432", ["sans-serif"])
    assert lettering.lettered(f"{HOSPITAL} {SCRIPT_A}") == (rf"\u75c5\u9662 {SCRIPT_A}", ["sans-serif", "STIXGeneral"])


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize("format", ["png", "pdf"])
def test_no_glyph_is_missing(format):
    name = HOSPITAL + SCRIPT_A
    assert as_sheet([chart(name), Paragraph(name)], format) != as_sheet([chart(name[::-1]), Paragraph(name)], format)


def test_long_id_keeps_both_ends():
    texts = ElementTree.fromstring(chart(f"a{HOSPITAL * 9}z").picture().svg).itertext()
    assert any(re.fullmatch(r"a.{9,11}z  a\\u75c5.{40,52}z", text) for text in texts)


def test_svg_has_the_id_and_its_spelling():
    assert rf"{HOSPITAL}  \u75c5\u9662" in ElementTree.fromstring(chart(HOSPITAL).picture().svg).itertext()
