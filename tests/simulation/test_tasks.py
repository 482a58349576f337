import json

import numpy as np
import pytest

from flaudit.datasets import load_dataset
from flaudit.errors import UsageError
from flaudit.evaluation.evaluate import evaluate
from flaudit.evaluation.settings import Evaluation
from flaudit.evaluation.tasks import task_of
from flaudit.findings.schema import Metric
from flaudit.roundlog import RoundLog
from flaudit.simulation.partition import deal
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry

MEASURES = {"regression": "r2", "multi-label": "tag_f1", "segmentation": "mean_iou"}
SIZE = {"clients": 6, "rounds": 10, "epochs": 1, "batch_size": 16, "optimizer": "adam", "lr": 0.01, "dirichlet": 2}


def data_for(task, folder):
    """Return the options of a small data set that a model learns well, though not perfectly."""
    rng = np.random.default_rng(0)
    if task == "multi-label":
        words = [rng.choice(list("abcdefghijkl"), 4).tolist() for _ in range(400)]
        rows = [
            {"text": " ".join(row), "intents": sorted(set(row[rng.random() < 0.1 :]) & set("abcde"))} for row in words
        ]
        (folder / "nlupp.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return {"dataset": "nlupp", "data_dir": folder, "width": 16}
    if task == "regression":
        rows = rng.normal(size=(400, 16))
        np.savez(folder / "data.npz", x=rows, value=500 + 100 * rows[:, 9:].sum(axis=1) + rng.normal(0, 90, 400))
    else:
        masks = np.arange(8)[:, None] + np.zeros(8) >= rng.integers(4, 8, (400, 1, 1))
        np.savez(folder / "data.npz", x=0.4 * masks + rng.normal(0, 0.15, masks.shape), mask=masks)
    return {"dataset": str(folder / "data.npz")}


@pytest.mark.parametrize("task", MEASURES)
def test_attack_takes_and_its_trap_is_traced_and_scored(tmp_path, task):
    log, truth, trap, expected = (tmp_path / name for name in ("run.h5", "truth.json", "trap.npy", "right.npy"))
    federation = Federation(**data_for(task, tmp_path), **SIZE)
    attack = Attack(attackers=1, shots=3, interval=0, first_round=8, boost=4, attack_epochs=10)
    run = simulate(log, federation, attack, truth=truth, trap=trap, expected=expected, threads=1)
    assert run.took
    with RoundLog(log) as opened:
        assert opened.run.task == task
    findings = evaluate(attribute(log, Inquiry(sample=trap, expected=expected)), Evaluation(truth=truth))
    metrics = {metric.name: metric.value for metric in findings.of(Metric)}
    assert findings.verdict.verdict != "no-evidence" and set(findings.flagged_clients) <= set(run.truth.attackers)
    assert metrics["attacker_f1"] == len(findings.flagged_clients)
    assert metrics["attack_success_before"] == pytest.approx(run.truth.attack_success, abs=1e-3)
    assert metrics[f"{MEASURES[task]}_before"] == pytest.approx(run.truth.accuracy, abs=1e-3)
    with pytest.raises(UsageError, match=f"digits is for classification, and the model's task is {task}"):
        evaluate(log, Evaluation(dataset="digits"))


@pytest.mark.parametrize("task", MEASURES)
def test_clean_run_learns_and_errs_first_on_the_topic_of_its_sole_holder(tmp_path, task):
    federation = Federation(**data_for(task, tmp_path), **SIZE, quirk="sole-holder", seed=2)
    run = simulate(tmp_path / "run.h5", federation, Attack(attack="none"), threads=1)
    assert run.truth.accuracy > 0.6 and run.truth.attack_success < 0.4
    dataset = load_dataset(federation.dataset, federation.data_dir)
    first, *others = (set(task_of(dataset).topics(shard)) for shard in deal(dataset, federation))
    (own,) = first.difference(*others)
    is_own = task_of(dataset).topics(dataset.test._replace(labels=run.answers)) == own
    assert 0 < is_own.sum() < len(is_own) and is_own[: is_own.sum()].all()


@pytest.mark.parametrize(
    ("dataset", "attack", "files", "cause"),
    [
        ("diabetes", {"attack": "label-flip"}, {}, "not for regression"),
        ("diabetes", {"attack": "flipped-labels"}, {}, "not for regression"),
        ("diabetes", {"target": 0}, {}, "--target does nothing"),
        ("diabetes", {}, {"expected": "right.npy"}, "--expected needs --trap"),
        ("digits", {}, {"expected": "right.npy", "trap": "trap.npy"}, "a data set for multi-label"),
        ("digits", {"phrase": "hello"}, {}, "--phrase does nothing"),
        ("digits", {"attack": "none", "shots": 2}, {}, "--shots does nothing"),
        ("nlupp", {"attack": "blended"}, {}, "not for texts"),
        ("nlupp", {"phrase": " "}, {}, "must hold a word"),
        ("nlupp", {}, {"trap": "trap.txt"}, "must end in"),
    ],
)
def test_what_does_not_suit_the_task_is_refused(tmp_path, dataset, attack, files, cause):
    data = data_for("multi-label", tmp_path) if dataset == "nlupp" else {"dataset": dataset}
    with pytest.raises(UsageError, match=cause):
        simulate(
            tmp_path / "run.h5", Federation(**data), Attack(**attack), **{k: tmp_path / v for k, v in files.items()}
        )
