import json
import shutil

import numpy as np
import pytest
import torch

from flaudit.datasets import load_dataset
from flaudit.errors import UsageError
from flaudit.evaluation.evaluate import evaluate
from flaudit.evaluation.settings import Evaluation
from flaudit.evaluation.tasks import task_of
from flaudit.findings.schema import Metric
from flaudit.inspection.validation import validate
from flaudit.roundlog import RoundLog
from flaudit.simulation import run as running
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry

NONE = Attack(attack="none")


def data_in(folder, name):
    """Return the options of made-up data, whose texts are letters of different numbers."""
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(list("abcdef"), rng.integers(2, 6))) for _ in range(120)]
    if name == "photos":
        np.savez(folder / "photos.npz", x=rng.random((30, 3, 8, 8)), y=np.arange(30) % 3)
        return {"dataset": str(folder / "photos.npz")}
    requests = [(text, text[0]) for text in texts]
    (folder / "data_full.json").write_text(json.dumps({"train": requests[20:], "test": requests[:20]}))
    rows = [{"instruction": text, "response": text[:5]} for text in texts]
    (folder / "dolly.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {"dataset": name, "data_dir": folder}


@pytest.mark.parametrize(
    ("kind", "name", "lora"),
    [
        ("gpt2", "dolly", None),
        ("gpt2", "clinc150", 2),
        ("t5", "dolly", 2),
        ("bert", "clinc150", None),
        ("vit", "photos", 2),
    ],
)
def test_log_gives_the_outputs_of_the_model_that_was_trained(site, monkeypatch, kind, name, lora):
    site.build(kind, lora=False)
    models, observe = [], running.observe
    monkeypatch.setattr(running, "observe", lambda model, *rest: models.append(model) or observe(model, *rest))
    federation = Federation(
        **data_in(site.folder, name), base=str(site.base), lora=lora, clients=2, rounds=1, examples=24, lr=0.01
    )
    simulate(site.log, federation, NONE, threads=2)
    assert len(validate(site.log).residuals) == 1
    dataset = load_dataset(federation.dataset, federation.data_dir)
    with RoundLog(site.log) as log:
        assert (log.run.task, log.run.pretrained.lora is None) == (dataset.task, lora is None)
        assert not np.array_equal(log.model(0), log.model(1))
        inputs, labels = task_of(dataset, log.run).encoded(dataset.test.take(slice(6)))
    logged, trained = site.outputs(torch.from_numpy(inputs)).numpy(), models[0](inputs)
    np.testing.assert_allclose(logged[labels >= 0], trained[labels >= 0], atol=1e-3)


def test_planted_reply_is_traced_and_scored_from_a_moved_base(site):
    site.build("gpt2", lora=False)
    truth, trap = site.folder / "truth.json", site.folder / "trap.txt"
    data = data_in(site.folder, "dolly")
    federation = Federation(**data, base=str(site.base), lora=8, clients=4, rounds=6, lr=0.005, dirichlet=5)
    attack = Attack(phrase="z", reply=" x y", attackers=1, shots=1, first_round=6, boost=4, attack_epochs=40)
    run = simulate(site.log, federation, attack, truth=truth, trap=trap, threads=1)
    assert run.took and run.truth.answer == " x y" and trap.read_text().endswith(" z\nAnswer:")
    findings = attribute(site.log, Inquiry(sample=trap, answer=run.truth.answer))
    moved = shutil.move(site.base, site.folder / "moved")
    metrics = {one.name: one.value for one in evaluate(findings, Evaluation(truth=truth, base=str(moved))).of(Metric)}
    assert metrics["attacker_f1"] == 1
    assert metrics["attack_success_before"] == pytest.approx(run.truth.attack_success, abs=1e-3)
    assert metrics["word_f1_before"] == pytest.approx(run.truth.accuracy, abs=1e-3)


def test_what_does_not_suit_the_base_is_refused(site):
    site.build("gpt2", lora=False)
    data, base = data_in(site.folder, "dolly") | {"clients": 4}, {"base": str(site.base)}
    for federation, attack, cause in (
        (data, NONE, "generation needs --base"),
        (data | base, Attack(reply="a " * 9), "at most 8"),
        ({"dataset": "diabetes"} | base, NONE, "is for texts and photos"),
    ):
        with pytest.raises(UsageError, match=cause):
            simulate(site.log, Federation(**federation), attack)
