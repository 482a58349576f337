import gzip
import re
import subprocess
import sys
from pathlib import Path

import pytest

from flaudit.errors import RuleError
from flaudit.findings import parse_findings
from flaudit.inspection.validation import validate

ROOT = Path(__file__).parents[2]
SPEC = ROOT / "spec"
VALID = sorted((SPEC / "conformance/valid").iterdir())
INVALID = sorted((SPEC / "conformance/invalid").iterdir())
REPLAYED = {"aggregates-only": [], "noise": [], "gaps": [21], "uncommitted-round": [1]}


def check(path):
    if ".jsonl" not in path.suffixes:
        return validate(path)
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
        return parse_findings(file)


def outcome(path):
    try:
        result = check(path)
    except RuleError as error:
        return error.rule
    return result.lines if path.suffix == ".jsonl" else result.digest


@pytest.mark.parametrize("path", INVALID, ids=lambda path: path.name)
def test_invalid_file_breaks_the_rule_in_its_name(path):
    assert outcome(path) == path.name.partition("_")[0]


@pytest.mark.parametrize("path", [path for path in VALID if path.suffix != ".jsonl"], ids=lambda path: path.name)
def test_valid_log_passes_and_is_replayed_where_it_can_be(path):
    assert [residual.round for residual in validate(path).residuals] == REPLAYED.get(path.stem, [1, 2])


@pytest.mark.parametrize("path", [path for path in VALID if path.suffix == ".jsonl"], ids=lambda path: path.name)
def test_valid_stream_is_read_whole(path):
    assert list(check(path).lines) == path.read_text("utf-8-sig").encode().splitlines()[:-1]


@pytest.mark.parametrize("name", ["fedavg", "batchnorm", "tokens"])
def test_both_containers_give_the_same_result(name):
    assert validate(SPEC / "conformance/valid" / name) == validate(SPEC / f"conformance/valid/{name}.h5")


def test_code_specification_and_invalid_files_name_the_same_rules():
    code = "".join(path.read_text() for path in (ROOT / "flaudit").rglob("*.py"))
    text = (SPEC / "round-log.md").read_text() + (SPEC / "findings.md").read_text()
    rules = set(re.findall(r"^\| ((?:RL|FS)-\d{3}) \|", text, re.MULTILINE))
    assert rules == set(re.findall(r"(?:RL|FS)-\d{3}", code))
    assert rules == {path.name.partition("_")[0] for path in INVALID}


def test_committed_files_are_what_the_generator_builds(tmp_path):
    subprocess.run([sys.executable, SPEC / "build_conformance.py", tmp_path], check=True)
    built = {path.name: outcome(path) for path in tmp_path.glob("*/*")}
    assert built == {path.name: outcome(path) for path in VALID + INVALID}


def test_example_writer_needs_no_flaudit_and_is_accepted(tmp_path):
    script = SPEC / "example_writer.py"
    imported = set(re.findall(r"^\s*(?:import|from) (\w+)", script.read_text(), re.MULTILINE))
    assert imported - sys.stdlib_module_names == {"h5py", "numpy"}
    digest = subprocess.check_output([sys.executable, script, tmp_path / "log.h5"], text=True)
    result = validate(tmp_path / "log.h5", expect=digest)
    assert (len(result.residuals), result.has_architecture) == (5, True)
