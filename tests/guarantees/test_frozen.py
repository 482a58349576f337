"""Every later release must read the files in spec/fixtures, so never change them or these digests."""

import hashlib
from pathlib import Path

import pytest

from flaudit.findings import dump_findings, read_findings
from flaudit.inspection.validation import validate
from flaudit.stages.attribution import attribute

FIXTURES = Path(__file__).parents[2] / "spec/fixtures/1.0"
DIGEST = "sha256:983b1e5f5769eb0f344465cd450daa4faa9e7c6149768c3d618613b6300fa384"


@pytest.mark.parametrize("name", ["log", "log.h5"])
def test_log_opens_whole(name):
    result = validate(FIXTURES / name, expect=DIGEST)
    assert (result.sealed, len(result.residuals), result.has_architecture) == (True, 8, True)


def test_stream_opens_whole():
    findings = read_findings(FIXTURES / "findings.jsonl")
    assert (findings.header.log.digest, findings.verdict.verdict) == (DIGEST, "backdoor")
    assert (findings.flagged_clients, findings.flagged_rounds) == (["east"], [6, 8])
    assert hashlib.sha256(dump_findings(findings)).hexdigest().startswith("0d2757ce056de6bc0d39f3a8e8347eab")


def test_container_is_written_with_the_same_bytes(flaudit, contents):
    flaudit("convert log.h5 -o copy")
    assert contents(Path("copy")) == contents(FIXTURES / "log")


def test_stream_can_be_piped_on(here):
    """Today's attribution needs today's scan, so the earlier stages run again. The old lines stay."""
    old = read_findings("findings.jsonl")
    new = attribute("findings.jsonl")
    assert new.lines[: len(old.lines)] == old.lines
    assert (new.flagged_clients, new.flagged_rounds) == (["east"], [6, 8])
    assert new.accused[0].p_value <= 0.005


def test_stream_of_version_1_1_opens_whole():
    findings = read_findings(FIXTURES.with_name("1.1") / "findings.jsonl")
    assert (findings.header.version, findings.flagged_clients) == ("1.1", ["east"])
    assert findings.accused[0].p_value == 0.0019194
    assert hashlib.sha256(dump_findings(findings)).hexdigest().startswith("2b4b5ab312518d5e8b2f30a506d365ca")
