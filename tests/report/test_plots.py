import io
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from flaudit.datasets import load_dataset
from flaudit.errors import UsageError
from flaudit.evaluation.curves import training_curve
from flaudit.evaluation.evaluate import evaluate
from flaudit.evaluation.settings import Evaluation
from flaudit.evaluation.truth import read_truth
from flaudit.findings import dump_findings, parse_findings
from flaudit.report.plots import plot
from flaudit.roundlog import RoundLog
from flaudit.stages.attribution import attribute
from flaudit.stages.detection import detect_rounds
from flaudit.stages.repair import repair
from flaudit.stages.settings import Detection, Inquiry
from flaudit.stages.similarity import similarity

SAMPLES = Path(__file__).parents[2] / "sample_logs"


def texts_in(path):
    return set(ElementTree.parse(path).getroot().itertext())


@pytest.fixture(scope="module")
def voted(incident):
    return detect_rounds(incident.log, Inquiry(sample=incident.trap), detection=Detection(method="ensemble"))


def test_each_stage_of_a_pipe_draws_its_own_figures(evidence, incident, shell):
    stream = shell(
        "flaudit similarity run.h5 --sample trap.pt --plot 1.svg | flaudit detect-rounds --plot 2.svg |"
        " flaudit attribute --plot 3.svg | flaudit evaluate --truth truth.json --plot 4.svg"
    ).stdout
    assert set(parse_findings(io.BytesIO(stream.encode())).flagged_clients) == incident.attackers
    assert "Jensen-Shannon divergence" in texts_in("1.svg")
    assert "Each round's score" in texts_in("2.svg")
    assert {"Clients by round", *incident.attackers} <= texts_in("3.svg")
    assert {"attacker f1", "Attack success"} <= texts_in("4.svg")


@pytest.mark.parametrize(("name", "start"), [("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.svg", b"<?xml")])
def test_format_follows_the_name_and_reruns_give_the_same_bytes(voted, tmp_path, name, start):
    plot(voted, tmp_path / name)
    first = (tmp_path / name).read_bytes()
    with pytest.raises(UsageError, match="--force"):
        plot(voted, tmp_path / name)
    plot(voted, tmp_path / name, force=True)
    assert first.startswith(start)
    assert (tmp_path / name).read_bytes() == first


def test_plot_never_replaces_a_sample_even_one_that_only_the_stream_names(evidence, shell):
    Image.new("L", (8, 8)).save("trap.png")
    before = Path("trap.png").read_bytes()
    Path("saved.jsonl").write_bytes(dump_findings(similarity("run.h5", Inquiry(sample="trap.png"))))
    for command in ("similarity run.h5 --sample trap.png", "detect-rounds saved.jsonl", "stealth saved.jsonl"):
        result = shell(f"flaudit {command} --plot trap.png --force", status=2)
        assert (result.stdout, "would change the input" in result.stderr) == ("", True)
    assert Path("trap.png").read_bytes() == before


def test_unknown_format_is_refused_before_the_log_is_read(shell):
    assert ".svg, .png or .pdf" in shell("flaudit similarity absent.h5 --plot a.gif", status=2).stderr


def test_plot_of_a_clean_log_names_nobody(clean, tmp_path):
    plot(attribute(clean.log, Inquiry(sample=clean.trap)), tmp_path / "a.svg")
    texts = texts_in(tmp_path / "a.svg")
    assert "Clients by round" in texts
    assert "Where each suspect stands" not in texts


def test_evaluation_of_a_repair_shows_grad_cam_before_and_after(tmp_path):
    repaired = repair(SAMPLES / "backdoored.h5", tmp_path / "m.pt", Inquiry(sample=SAMPLES / "trap.pt"))
    (tmp_path / "truth.json").write_text('{"attackers": [], "rounds": []}')
    settings = Evaluation(truth=tmp_path / "truth.json")
    plot(evaluate(repaired, settings), tmp_path / "a.svg", settings)
    assert "Grad-CAM before and after the repair" in texts_in(tmp_path / "a.svg")


def test_curve_ends_where_the_simulation_did_and_rises_with_the_attack(incident):
    truth = read_truth(incident.truth)
    with RoundLog(incident.log) as log:
        curve = training_curve(log, load_dataset("digits").test, truth.backdoor)
    assert curve.rounds == list(range(63))
    assert (curve.accuracy[-1], curve.success[-1]) == pytest.approx((truth.accuracy, truth.attack_success), abs=0.005)
    assert curve.success[39] < 0.3
