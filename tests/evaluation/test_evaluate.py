import json

import numpy as np
import pytest

from flaudit.datasets import Examples
from flaudit.errors import InvalidInputError, UsageError
from flaudit.evaluation.evaluate import evaluate, precision_recall_f1
from flaudit.evaluation.performance import attack_success
from flaudit.evaluation.settings import Evaluation
from flaudit.evaluation.truth import Backdoor, read_truth
from flaudit.findings.schema import Metric, Skipped
from flaudit.stages.attribution import attribute
from flaudit.stages.repair import repair
from flaudit.stages.settings import Inquiry, Judgement


def metrics_of(findings):
    return {metric.name: metric.value for metric in findings.of(Metric)}


@pytest.mark.parametrize(
    ("found", "true", "scores"),
    [([1, 2, 3, 4], [1], (0.25, 1, 0.4)), ([], [], (1, 1, 1)), ([], [1], (0, 0, 0)), ([1], [], (0, 1, 0))],
)
def test_precision_recall_and_f1(found, true, scores):
    assert precision_recall_f1(found, true) == scores


def test_attack_success_leaves_out_the_target_class():
    test = Examples(np.array([[2, 0], [0.5, 0], [0, 1]], np.float32), np.array([0, 0, 1]))
    assert attack_success(lambda inputs: inputs, test, Backdoor(target=1, positions=(1,), values=(1.0,))) == 0.5


def test_bare_truth_scores_the_sets_and_says_what_it_skipped(incident, tmp_path):
    (tmp_path / "truth.json").write_text('{"attackers": [17], "rounds": [40, 44]}')
    findings = attribute(incident.log, Inquiry(sample=incident.trap), Judgement(rounds=[40], clients=["17", "18"]))
    scored = evaluate(findings, Evaluation(truth=tmp_path / "truth.json"))
    assert list(metrics_of(scored).values()) == pytest.approx([1, 0.5, 2 / 3, 0.5, 1, 2 / 3])
    assert "no-test-data" in [skipped.reason for skipped in scored.of(Skipped)]


def test_stored_graph_measures_what_the_simulation_did(incident):
    truth = read_truth(incident.truth)
    expected = {"accuracy_before": truth.accuracy, "attack_success_before": truth.attack_success}
    assert metrics_of(evaluate(incident.log, Evaluation(truth=incident.truth))) == pytest.approx(expected, abs=1e-4)


def test_replaced_model_is_refused(incident, tmp_path):
    findings = repair(incident.log, tmp_path / "fixed.pt", Inquiry(sample=incident.trap))
    (tmp_path / "fixed.pt").write_bytes(b"other")
    with pytest.raises(InvalidInputError, match="altered or replaced"):
        evaluate(findings, Evaluation(truth=incident.truth))


def test_truth_or_data_is_needed(incident):
    with pytest.raises(UsageError, match="--truth"):
        evaluate(incident.log, Evaluation())


@pytest.mark.parametrize("attacker", ["17", 17, 17.0])
def test_numeric_id_is_read_as_its_digits(tmp_path, attacker):
    (tmp_path / "truth.json").write_text(json.dumps({"attackers": [attacker], "rounds": []}), "utf-8-sig")
    assert read_truth(tmp_path / "truth.json").attackers == ("17",)


@pytest.mark.parametrize(
    "raw",
    [b"", b'{"attackers": []}', b'{"attackers": "17", "rounds": []}', b'{"attackers": ["Z\xfcrich"], "rounds": []}'],
)
def test_malformed_truth_is_refused(tmp_path, raw):
    (tmp_path / "truth.json").write_bytes(raw)
    with pytest.raises(InvalidInputError, match="not a truth file"):
        read_truth(tmp_path / "truth.json")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data_dir": "."}, "--data-dir needs one of"),
        ({"dataset": "digits", "data_dir": "."}, "--data-dir needs one of"),
        ({"model": "factory:build"}, "--model does nothing"),
        ({"log": "moved.h5"}, "are for a stream"),
        ({"non_members": "out.npz"}, "--non-members needs --members"),
    ],
)
def test_option_that_would_do_nothing_is_refused(incident, tmp_path, options, cause):
    (tmp_path / "truth.json").write_text('{"attackers": [], "rounds": []}')
    with pytest.raises(UsageError, match=cause):
        evaluate(incident.log, Evaluation(truth=tmp_path / "truth.json", **options))
