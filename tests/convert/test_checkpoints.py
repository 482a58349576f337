from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from flaudit.convert.run import convert
from flaudit.convert.settings import Conversion
from flaudit.errors import FlauditError, InvalidInputError, UsageError
from flaudit.findings import read_findings
from flaudit.inspection.validation import validate
from flaudit.model.arrayfiles import load_array, save_arrays
from flaudit.roundlog import RoundLog, State
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Federation, Server
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry

LAYOUT = Conversion(global_="global_{round}.pt", client="round_{round}/{client}.pt", payload="weights")
WEIGHTED = replace(LAYOUT, participation="saved/weights.csv")
OPTIONS = "--global 'global_{round}.pt' --client 'round_{round}/{client}.pt' --participation saved/weights.csv"
FACTORY = """
from flaudit.datasets import load_dataset
from flaudit.simulation.models import build_model

def build():
    return build_model("mlp", load_dataset("digits"), 1)
"""


def write_checkpoints(source, folder, payload="weights"):
    """Write a log's contents as a server that knows nothing of flaudit would."""
    rows = ["round,client,weight,time"]
    with RoundLog(source) as log:
        for number, record in log.rounds.items():
            (folder / f"round_{number}").mkdir(parents=True)
            states = {f"global_{number}.pt": log.state(number)}
            for position, one in record.updates:
                delta, start = log.update(number, position), log.state(number - 1)
                values = {"weights": start.values + delta, "delta": delta, "negative-delta": -delta}[payload]
                states[f"round_{number}/{one.client}.pt"] = State(values, start.counters)
                rows.append(f"{number},{one.client},{one.weight * 500},2026-03-01T{number % 24:02}:00:00Z")
            for name, state in states.items():
                save_arrays(folder / name, log.layout.unpack(state, log.frozen()))
    (folder / "weights.csv").write_text("\n".join(rows))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A short run with BatchNorm and unequal weights."""
    path = tmp_path_factory.mktemp("original") / "run.h5"
    simulate(path, Federation(architecture="resnet", clients=3, rounds=2, examples=90), server=Server(weighting="size"))
    return path


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def saved(original):
    write_checkpoints(original, Path("saved"))
    return Path("saved")


@pytest.mark.parametrize("payload", ["weights", "delta", "negative-delta"])
def test_each_payload_gives_back_the_original(original, payload):
    write_checkpoints(original, Path("saved"), payload)
    convert("saved", "log.h5", replace(WEIGHTED, payload=payload))
    assert len(validate("log.h5").residuals) == 2
    with RoundLog("log.h5") as log, RoundLog(original) as expected:
        assert [one.role for one in log.run.tensors] == [one.role for one in expected.run.tensors]
        assert {one.role for one in log.run.tensors} == {"parameter", "buffer", "counter"}
        assert log.rounds[2].time.isoformat() == "2026-03-01T02:00:00+00:00"
        for position, one in expected.rounds[2].updates:
            assert log.participant(2, position).weight == pytest.approx(one.weight)
            np.testing.assert_allclose(log.update(2, position), expected.update(2, position), atol=1e-6)


def test_wrong_payload_exits_with_3_and_leaves_no_log(saved, shell):
    result = shell(f"flaudit convert saved -o log.h5 {OPTIONS} --payload delta", 3)
    assert "RL-016" in result.stderr
    assert (result.stdout, list(Path().iterdir())) == ("", [saved])


def test_unequal_weights_need_their_table_or_an_unknown_rule(saved):
    with pytest.raises(InvalidInputError, match="RL-016"):
        convert(saved, "log.h5", LAYOUT)
    convert(saved, "log.h5", replace(LAYOUT, rule="unknown"))
    assert validate("log.h5").residuals == []


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda: Path("saved/global_0.pt").unlink(), "no global model 0"),
        (lambda: Path("saved/round_1/0.pt").rename("saved/round_1/x.pt"), "has no row"),
        (lambda: Path("saved/round_1/0.pt").write_bytes(b"PK"), "0.pt"),
        (lambda: torch.save({"other": torch.zeros(2)}, "saved/round_2/1.pt"), "1.pt"),
        (lambda: torch.save(torch.nn.Linear(2, 2), "saved/global_1.pt"), "global_1.pt"),
    ],
)
def test_damaged_folder_is_refused(saved, damage, cause):
    damage()
    with pytest.raises(InvalidInputError, match=cause):
        convert(saved, "log.h5", WEIGHTED)
    assert list(Path().iterdir()) == [saved]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"client": None}, "--payload needs --client"),
        ({"preset": "flower"}, "--preset does nothing"),
        ({"payload": None}, "--payload"),
        ({"global_": "global.pt"}, "template"),
        ({"model": "a:b"}, "--example"),
    ],
)
def test_incomplete_options_are_bad_usage(saved, change, cause):
    with pytest.raises(UsageError, match=cause):
        convert(saved, "log.h5", replace(WEIGHTED, **change))


def test_output_of_an_unknown_format_is_bad_usage(original):
    with pytest.raises(UsageError, match=r"cannot be written as \.npz"):
        convert(original, "log.npz")


def test_converted_incident_is_traced_with_a_stored_or_a_named_model(incident, shell, monkeypatch):
    write_checkpoints(incident.log, Path("saved"))
    Path("operator_nets.py").write_text(FACTORY)
    np.save("input.npy", load_array(incident.trap)[None])
    shell(
        f"flaudit convert saved -o log.h5 {OPTIONS} --payload weights --model operator_nets:build --example input.npy |"
        f" flaudit investigate --sample {incident.trap} -o case"
    )
    assert set(read_findings("case/findings.jsonl").flagged_clients) == incident.attackers

    bare = convert("saved", "bare.h5", WEIGHTED)
    with pytest.raises(FlauditError, match="--model"):
        attribute(bare, Inquiry(sample=incident.trap))
    monkeypatch.syspath_prepend(Path.cwd())
    findings = attribute(bare, Inquiry(sample=incident.trap, model="operator_nets:build"))
    assert set(findings.flagged_clients) == incident.attackers


@pytest.mark.parametrize("first", [0, 1])
def test_table_that_counts_from_0_is_refused_until_it_is_renumbered(first):
    for number in range(first, 3):
        torch.save({"weight": torch.full((2,), float(number))}, f"global_{number}.pt")
    Path("table.csv").write_text("round,client,weight\n0,early,1\n1,late,1")
    settings = Conversion(global_="global_{round}.pt", participation="table.csv")
    with pytest.raises(InvalidInputError, match=r"rows for round 0.*--client-offset 1"):
        convert(".", "log.h5", settings)
    convert(".", "log.h5", replace(settings, client_offset=1))
    with RoundLog("log.h5") as log:
        assert log.participant(2, 0).client == "late"
