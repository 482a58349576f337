import io
import json
import re
import runpy
from pathlib import Path

import jsonschema
import pytest

from flaudit.aggregation import Aggregation
from flaudit.findings import parse_findings
from flaudit.findings.schema import TYPES
from flaudit.roundlog import RoundLog, schema
from flaudit.roundlog.graph import OPERATORS
from flaudit.roundlog.rules import check_round, check_run

ROOT = Path(__file__).parents[2]
SPEC = ROOT / "spec"
ROUND_LOG = (SPEC / "round-log.md").read_text()
FINDINGS = (SPEC / "findings.md").read_text()


def validator(name):
    loaded = json.loads((SPEC / f"schemas/{name}.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(loaded)
    return jsonschema.Draft202012Validator(loaded)


def test_schemas_are_current(tmp_path):
    runpy.run_path(str(SPEC / "build_schemas.py"))["main"](tmp_path)
    built, committed = (
        {path.name: json.loads(path.read_text()) for path in folder.iterdir()}
        for folder in (tmp_path, SPEC / "schemas")
    )
    assert built == committed, "run python spec/build_schemas.py"


@pytest.mark.parametrize("name", ["run", "round", "seal"])
def test_log_records_fit_their_schema(name):
    records = [json.loads(path.read_bytes()) for path in (SPEC / "conformance/valid").rglob(f"{name}.json")]
    checker = validator(name)
    assert {checker.is_valid(record) for record in records} == {True}
    assert not checker.is_valid(records[0] | {"round": "1", "version": 1})


def test_records_as_flaudit_writes_them_fit_their_schema():
    with RoundLog(SPEC / "conformance/valid/fedavg.h5") as log:
        assert validator("run").is_valid(json.loads(log.run.to_json()))
        assert validator("round").is_valid(json.loads(log.rounds[1].to_json()))


def test_findings_fit_their_schema():
    checker, paths = validator("finding"), (SPEC / "conformance/valid").glob("*.jsonl")
    records = [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]
    assert {checker.is_valid(record) for record in records} == {True}
    assert {record["type"] for record in records} >= set(TYPES)
    assert not checker.is_valid({"type": "verdict", "verdict": "clean"})


def test_specification_lists_exactly_the_allowed_operators():
    listing = ROUND_LOG.partition("These are allowed:\n\n```text")[2].partition("```")[0]
    assert set(listing.split()) == OPERATORS


def test_specification_names_every_field_of_a_log():
    kinds = [
        Aggregation,
        *(kind for kind in schema.Record.__subclasses__() if kind.__module__ == schema.__name__),
    ]
    assert [field for kind in kinds for field in kind.model_fields if f"`{field}`" not in ROUND_LOG] == []


@pytest.mark.parametrize("name", TYPES)
def test_specification_and_manual_describe_each_finding(name):
    (row,) = re.findall(rf"^\| `{name}` \|.*", FINDINGS, re.MULTILINE)
    assert [field for field in TYPES[name].model_fields if f"`{field}`" not in row] == ["type"]
    assert re.search(rf"^\.BR? .*\b{name}\b", (ROOT / "man/man5/flaudit-findings.5").read_text(), re.MULTILINE)


def test_worked_examples_are_valid():
    run, rest = (block.replace("…", "0" * 60) for block in re.findall(r"```json\n(.*?)```", ROUND_LOG, re.DOTALL))
    layout = check_run(schema.Run.from_json(run))
    for at, raw in enumerate(rest.split("\n\n")[:2]):
        check_round(schema.Round.from_json(raw), layout, is_first=at == 0)
    stream = re.search(r"```jsonl\n(.*?)```", FINDINGS, re.DOTALL)[1]
    assert parse_findings(io.BytesIO(stream.encode())).flagged_clients == ["17"]
