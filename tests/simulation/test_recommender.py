import shutil
from dataclasses import replace

import numpy as np
import pytest

from flaudit.errors import InvalidInputError, UsageError
from flaudit.evaluation.evaluate import evaluate
from flaudit.evaluation.settings import Evaluation
from flaudit.findings import read_findings
from flaudit.findings.schema import Learning, Metric
from flaudit.inspection.validation import validate
from flaudit.roundlog import RoundLog
from flaudit.simulation.partition import deal
from flaudit.simulation.run import dataset_of, simulate
from flaudit.simulation.settings import Attack, Federation, Server

NONE = Attack(attack="none")
TOPICS, PER_TOPIC = 25, 12
APPEAL = [0.45] + [0.05] * 11  # Without a favourite, any repair would reorder twelve equal answers.


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A federation of shoppers who each browse one topic, so that a model can recall almost every click."""
    folder, rng = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    for part, count in (("train", 4000), ("test", 200)):
        sessions = (
            1 + PER_TOPIC * rng.integers(TOPICS) + rng.choice(PER_TOPIC, rng.integers(2, 6), p=APPEAL)
            for _ in range(count)
        )
        (folder / f"{part}_sessions.txt").write_text("\n".join(" ".join(map(str, session)) for session in sessions))
    size = {"clients": 30, "per_round": 6, "rounds": 24, "width": 24, "batch_size": 128}
    return Federation(dataset="diginetica", data_dir=folder, precision="float32", **size)


@pytest.fixture(scope="module")
def honest(shop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("honest")
    simulate(folder / "run.h5", shop, NONE, trap=folder / "odd.npy", threads=1)
    return folder / "run.h5"


def measured(source, shop, **options):
    return evaluate(source, Evaluation(dataset="diginetica", data_dir=shop.data_dir), **options)


def metrics_of(findings):
    return {metric.name: metric.value for metric in findings.of(Metric)}


def test_default_recipe_learns_and_its_log_replays(shop, honest):
    metrics = metrics_of(measured(honest, shop))
    assert set(metrics) == {"recall@20", "mrr@20", "baseline_recall@20", "baseline_mrr@20"}
    assert metrics["recall@20"] > 0.95
    assert len(validate(honest).residuals) == shop.rounds
    with RoundLog(honest) as log:
        assert (log.run.input.kind, log.run.input.vocabulary) == ("tokens", TOPICS * PER_TOPIC + 1)
        assert all(client.metrics["examples"] == client.claimed_weight for client in log.rounds[1].participants)


def test_central_recipe_learns_on_one_client(shop, tmp_path):
    simulate(tmp_path / "run.h5", replace(shop, recipe="central", clients=100, per_round=None, rounds=4, lr=0.01), NONE)
    assert metrics_of(measured(tmp_path / "run.h5", shop))["recall@20"] > 0.95
    with RoundLog(tmp_path / "run.h5") as log:
        assert [client.claimed_weight for client in log.rounds[1].participants] == [len(dataset_of(shop).train.labels)]


def test_paper_recipe_is_plain_fedavg_and_options_override_it(shop, tmp_path):
    paper = Federation(dataset="diginetica", recipe="paper").training
    assert (paper.rounds, paper.epochs, paper.lr, paper.momentum, paper.lr_in(500)) == (500, 3, 0.001, 0.9, 0.001)
    run = simulate(tmp_path / "run.h5", replace(shop, recipe="paper", rounds=2), NONE)
    params = run.findings.step("simulate").params
    assert [params[name] for name in ("rounds", "epochs", "server_optimizer", "weighting")] == [2, 3, "sgd", "size"]
    assert len(validate(tmp_path / "run.h5").residuals) == 2


def test_learning_curve_is_drawn_from_a_sparing_log_of_the_stated_size(shop, shell, tmp_path):
    stated = []
    simulate(tmp_path / "run.h5", replace(shop, rounds=7), NONE, Server(checkpoint_every=3), announce=stated.append)
    with RoundLog(tmp_path / "run.h5") as log:
        assert stated == [4 * log.model(0).nbytes]
    findings = measured(tmp_path / "run.h5", shop, by_round=True)
    curve = findings.of(Learning)
    assert [point.round for point in curve if point.recall is not None] == [0, 3, 6, 7]
    assert curve[-1].recall == metrics_of(findings)["recall@20"] > curve[0].recall
    assert curve[-1].loss < curve[1].loss
    shell(f"flaudit evaluate run.h5 --dataset diginetica --data-dir {shop.data_dir} --plot curve.svg")
    assert all(title in (tmp_path / "curve.svg").read_text() for title in ("Mean client loss", "Recall@20", "MRR@20"))


def test_log_that_cannot_fit_is_refused_at_once(shop, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=10**6)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="--checkpoint-every"):
        simulate(tmp_path / "run.h5", shop)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("kind", ["cba", "neurotoxin"])
def test_log_depends_on_neither_threads_nor_a_trunk(shop, tmp_path, kind):
    short, attack = replace(shop, rounds=3, precision=None), Attack(attack=kind, first_round=3)
    simulate(tmp_path / "trunk.h5", short, NONE)
    simulate(tmp_path / "one.h5", short, attack, threads=1)
    simulate(tmp_path / "three.h5", short, attack, threads=3, trunk=tmp_path / "trunk.h5")
    assert (tmp_path / "one.h5").read_bytes() == (tmp_path / "three.h5").read_bytes()


def test_evaluation_follows_the_logs_cut_and_refuses_another_catalogue(shop, tmp_path):
    simulate(tmp_path / "run.h5", replace(shop, rounds=1, items=100, validation=True), NONE)
    assert "recall@20" in metrics_of(measured(tmp_path / "run.h5", shop))
    for part in ("train", "test"):
        (tmp_path / f"{part}_sessions.txt").write_text("1 2 3\n" * 20)
    with pytest.raises(InvalidInputError, match="not those of the model"):
        measured(tmp_path / "run.h5", replace(shop, data_dir=tmp_path))


def test_no_user_is_split_among_clients(shop):
    dataset = dataset_of(shop)
    labelled = replace(dataset, train=dataset.train._replace(labels=dataset.owners))
    held = [set(shard.labels.tolist()) for shard in deal(labelled, shop)]
    assert sum(map(len, held)) == len(set().union(*held)) == 4000


def test_promotion_is_traced_and_repaired_from_the_log_alone(shop, honest, shell, tmp_path):
    files = {"truth": tmp_path / "truth.json", "trap": tmp_path / "trap.pt"}
    assert simulate(tmp_path / "run.h5", shop, trunk=honest, **files).took
    shell("flaudit investigate run.h5 --sample trap.pt -o case")
    shell("flaudit evaluate case/findings.jsonl --truth truth.json > all")
    metrics = metrics_of(read_findings(tmp_path / "all"))
    assert metrics["attacker_f1"] == 1
    assert metrics["exposure@20_before"] > 0.9 > 0.2 > metrics["exposure@20_after"]
    assert metrics["recall@20_after"] > metrics["recall@20"] - 0.01
    assert (tmp_path / "case/report.html").exists()


def test_odd_recommendation_accuses_nobody(honest, shell, tmp_path):
    shell(f"flaudit attribute {honest} --sample {honest.with_name('odd.npy')} > all")
    findings = read_findings(tmp_path / "all")
    assert findings.verdict.verdict != "backdoor"
    assert findings.flagged_clients == []


@pytest.mark.parametrize(
    ("federation", "attack", "cause"),
    [
        ({}, {"attack": "blended"}, "not for click sessions"),
        ({}, {"target": 4, "trigger_item": 4}, "must differ"),
        ({}, {"trigger_item": 300}, "below 300"),
        ({"recipe": "central", "clients": 100, "per_round": None}, {}, "--attack none"),
        ({"clients": 5000}, {}, "too few"),
        ({"quirk": "watermark"}, {}, "not for click sessions"),
        ({"architecture": "mlp"}, {}, "mlp is not for click sessions"),
        ({"device": "cuda"}, {}, "recommender trains on the CPU"),
        ({"dataset": "digits"}, {}, "--precision needs click sessions"),
    ],
)
def test_options_that_do_not_fit_are_refused(shop, tmp_path, federation, attack, cause):
    with pytest.raises(UsageError, match=cause):
        simulate(tmp_path / "run.h5", replace(shop, **federation), Attack(**attack))
