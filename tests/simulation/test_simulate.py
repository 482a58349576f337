from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from flaudit.errors import InsufficientEvidenceError, UsageError
from flaudit.inspection.validation import validate
from flaudit.roundlog import RoundLog
from flaudit.simulation.attacks.untargeted import CHEATS
from flaudit.simulation.catalogue import ATTACKS
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation, Quirk, Server

SMALL = Federation(clients=24, per_round=5, rounds=12, examples=480, epochs=1)


@pytest.mark.parametrize("kind", [kind for kind in ATTACKS if kind not in CHEATS])
def test_each_attack_gives_a_valid_log_that_matches_its_truth(tmp_path, kind):
    truth = simulate(tmp_path / "run.h5", SMALL, Attack(attack=kind, attack_epochs=None if kind == "none" else 1)).truth
    assert len(validate(tmp_path / "run.h5").residuals) == SMALL.rounds
    assert bool(truth.attackers) == bool(truth.rounds) == (kind != "none")
    with RoundLog(tmp_path / "run.h5") as log:
        for number in truth.rounds:
            assert {participant.client for participant in log.rounds[number].participants} & set(truth.attackers)


@pytest.mark.parametrize(
    "settings",
    [
        {"aggregator": "median"},
        {"aggregator": "trimmed-mean"},
        {"aggregator": "multi-krum"},
        {"weighting": "size"},
        {"server_optimizer": "momentum"},
        {"server_optimizer": "adam"},
        {"clip": 0.05},
    ],
    ids=str,
)
def test_each_server_rule_replays(tmp_path, settings):
    simulate(tmp_path / "run.h5", SMALL, server=Server(**settings))
    assert len(validate(tmp_path / "run.h5").residuals) == SMALL.rounds


def test_resnet_trains_on_a_last_batch_of_one_example_whose_map_is_one_pixel(tmp_path):
    federation = Federation(architecture="resnet", clients=1, examples=5, batch_size=4, rounds=2)
    simulate(tmp_path / "run.h5", federation, Attack(attack="none"))
    assert len(validate(tmp_path / "run.h5").residuals) == 2


def test_noisy_server_is_valid_but_cannot_be_replayed(tmp_path):
    simulate(tmp_path / "run.h5", SMALL, server=Server(central_noise=0.001))
    assert validate(tmp_path / "run.h5").residuals == []


@pytest.mark.parametrize(
    "settings",
    [
        *({"architecture": name} for name in ("cnn", "tiny", "resnet")),
        *({"quirk": name} for name in get_args(Quirk)[1:]),
        {"dataset": "table"},
        {"dropout": 0.9},
        {"fedprox": 0.1, "local_noise": 0.01},
    ],
    ids=str,
)
def test_each_federation_gives_a_valid_log(tmp_path, settings):
    simulate(tmp_path / "log", replace(SMALL, rounds=3, **settings))
    result = validate(tmp_path / "log")
    assert (result.rounds, result.sealed, result.has_architecture) == (3, True, True)


@pytest.mark.parametrize(
    ("server", "checkpoints"), [(Server(secure=True), range(13)), (Server(checkpoint_every=5), [0, 5, 10, 12])]
)
def test_sparing_server_logs_no_update(tmp_path, server, checkpoints):
    simulate(tmp_path / "run.h5", SMALL, server=server)
    assert validate(tmp_path / "run.h5").rounds == SMALL.rounds
    with RoundLog(tmp_path / "run.h5") as log:
        assert list(log.checkpoints) == list(checkpoints)
        assert not any(record.updates for record in log.rounds.values())


def test_log_depends_on_the_seed_but_not_on_threads_or_a_trunk(tmp_path):
    def log_bytes(name, *settings, **options):
        simulate(tmp_path / name, *settings, **options)
        return (tmp_path / name).read_bytes()

    expected = log_bytes("one.h5", SMALL, threads=1)
    assert log_bytes("four.h5", SMALL, threads=4) == expected
    assert log_bytes("seed.h5", replace(SMALL, seed=1)) != expected
    assert log_bytes("trunk.h5", SMALL, Attack(attack="none")) != expected
    assert log_bytes("branch.h5", SMALL, trunk=tmp_path / "trunk.h5") == expected


@pytest.mark.parametrize("rounds", [1, 2, 5])
def test_attack_fits_a_short_run(tmp_path, rounds):
    shots = simulate(tmp_path / "run.h5", replace(SMALL, rounds=rounds)).truth.rounds
    assert 1 <= min(shots) <= max(shots) <= rounds


def test_default_attack_is_the_papers(incident):
    assert (len(incident.attackers), incident.rounds) == (3, [40, 44, 48, 52, 56])


@pytest.mark.parametrize(
    ("attack", "error", "cause"),
    [
        (Attack(first_round=13), UsageError, "--rounds"),
        (Attack(attackers=25), UsageError, "--clients"),
        (Attack(target=10), UsageError, "--target"),
        (Attack(boost=1e30), InsufficientEvidenceError, "diverged"),
    ],
)
def test_impossible_attack_leaves_no_file(tmp_path, attack, error, cause):
    with pytest.raises(error, match=cause):
        simulate(tmp_path / "run.h5", SMALL, attack, truth=tmp_path / "truth.json")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("architecture", ["cnn", "resnet"])
def test_convolutions_do_not_depend_on_threads(tmp_path, architecture):
    federation = Federation(architecture=architecture, clients=8, per_round=5, rounds=2, examples=200)
    for threads in (1, 3):
        simulate(tmp_path / f"{threads}.h5", federation, Attack(attack="optimised", attack_epochs=1), threads=threads)
    assert (tmp_path / "1.h5").read_bytes() == (tmp_path / "3.h5").read_bytes()


def test_a_client_may_have_no_examples(tmp_path):
    crowded = Federation(quirk="sole-holder", clients=40, per_round=40, examples=41, rounds=1)
    simulate(tmp_path / "run.h5", crowded, Attack(attack="none"))
    with RoundLog(tmp_path / "run.h5") as log:
        assert {"loss": 0.0} in [participant.metrics for participant in log.rounds[1].participants]


def test_attack_on_a_class_that_the_test_data_lacks_has_no_success(tmp_path):
    rows = np.random.default_rng(0).random((60, 9))
    np.savez(tmp_path / "own.npz", x_train=rows, y_train=np.arange(60) % 3, x_test=rows, y_test=np.arange(60) % 2)
    federation = Federation(dataset=str(tmp_path / "own.npz"), clients=3, rounds=2)
    run = simulate(tmp_path / "run.h5", federation, Attack(attack="edge-case", source=2, target=0))
    assert (run.truth.attack_success, run.traps.shape, run.took) == (None, (0, 9), False)


def test_a_seed_keeps_its_attackers_and_its_sampling(tmp_path):
    truth = simulate(tmp_path / "run.h5", SMALL).truth
    with RoundLog(tmp_path / "run.h5") as log:
        sampled = [(participant.client, participant.claimed_weight) for participant in log.rounds[1].participants]
    assert (truth.attackers, truth.rounds, sampled) == (
        ("1", "2", "13"),
        (7, 8, 9, 10, 11),
        [("2", 33), ("8", 24), ("11", 29), ("19", 19), ("23", 29)],
    )


def test_missing_gpu_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(UsageError, match="--device cuda is not available"):
        simulate(tmp_path / "run.h5", replace(SMALL, device="cuda"))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["optimised", "neurotoxin", "constrain"])
def test_gpu_gives_the_cpus_model_up_to_rounding(tmp_path, kind):
    models = []
    for device in ("cpu", "cuda"):
        simulate(tmp_path / device, replace(SMALL, rounds=1, device=device), Attack(attack=kind))
        with RoundLog(tmp_path / device) as log:
            models.append(log.model(1))
    np.testing.assert_allclose(*models, atol=1e-2)
