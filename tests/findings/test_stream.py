import io
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flaudit.errors import RuleError
from flaudit.findings import Findings, dump_findings, parse_findings, read_findings
from flaudit.findings.schema import ClientFinding, Edited, Metric, RoundFinding, Sample

VALID = Path(__file__).parents[2] / "spec/conformance/valid"
CASE = (VALID / "case.jsonl").read_bytes()
SEEDED = settings(derandomize=True, deadline=None, max_examples=200, database=None)


def parse(raw, **options):
    return parse_findings(io.BytesIO(raw), **options)


@pytest.mark.parametrize("name", ["case", "newer-minor"])
def test_lines_are_passed_on_byte_for_byte(name):
    path = VALID / f"{name}.jsonl"
    assert dump_findings(read_findings(path)) == path.read_bytes()


def test_written_stream_reads_back():
    client = ClientFinding(client='Zürich\n"1"', flagged=True, score=1e-300, rounds=(4,))
    interval = RoundFinding(round=5, since=3, flagged=True, score=2)
    written = Findings.about(Path("log.h5"), "sha256:" + "0" * 64).then("x", {}, [client, interval])
    read = parse(dump_findings(written))
    assert (read.of(ClientFinding), read.flagged_rounds) == ([client], [3, 4, 5])


def test_no_cut_reads_as_a_result():
    for size in range(len(CASE) - 1):
        with pytest.raises(RuleError, match=r"FS-00[13]"):
            parse(CASE[:size], accept_edited=True)


def test_accepted_edit_is_noted_for_later_readers():
    accepted = parse(CASE.replace(b'"17"', b'"18"'), accept_edited=True)
    later = parse(dump_findings(accepted))
    assert (later.flagged_clients, len(later.of(Edited))) == (["18"], 1)


def test_intact_stream_is_not_marked_as_edited():
    assert parse(CASE, accept_edited=True).of(Edited) == []


def test_rerun_outdates_its_own_and_later_stages_only():
    findings = read_findings(VALID / "rerun.jsonl")
    assert findings.verdict.verdict == "no-evidence"
    assert findings.flagged_rounds == findings.flagged_clients == findings.of(Metric) == []
    assert len(findings.of(Sample)) == 1


@SEEDED
@given(st.sampled_from(range(CASE.rindex(b"\n{"))), st.integers(1, 255))
def test_altered_byte_is_refused_or_noted(at, mask):
    raw = CASE[:at] + bytes([CASE[at] ^ mask]) + CASE[at + 1 :]
    with pytest.raises(RuleError):
        parse(raw)
    try:
        assert len(parse(raw, accept_edited=True).of(Edited)) == 1
    except RuleError as error:
        assert error.rule != "FS-004"


def test_a_log_path_that_no_file_can_have_is_refused():
    raw = dump_findings(Findings.about(Path("a\0b"), f"sha256:{'0' * 64}"))
    with pytest.raises(RuleError, match=r"line 1 .* no file can have"):
        parse(raw)
