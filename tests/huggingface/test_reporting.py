"""A text and a reply in the report."""

import re

import pytest

from flaudit.report.investigation import investigate
from flaudit.report.settings import Audit
from flaudit.report.writing import compliance_report
from flaudit.stages.settings import Inquiry


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "words"), [("bert", "confidence"), ("gpt2", "answers")])
def test_report_shows_the_text_unless_it_uses_pseudonyms(site, kind, words):
    site.federate(site.build(kind, seed=3))
    site.convert()
    (site.folder / "trap.txt").write_text("b c d")
    findings = investigate(site.log, site.folder / "case", Inquiry(sample=site.folder / "trap.txt"))
    page = (site.folder / "case/report.html").read_text()
    assert re.search(r"<blockquote> ?b c d</blockquote>", re.sub(r"</?mark>", "", page))
    assert words in page
    assert b"b c d" not in compliance_report(findings, audit=Audit(pseudonymise=True), format="json").raw
