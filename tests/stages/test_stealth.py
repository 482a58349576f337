import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import ttest_ind

from flaudit.cli.stealth import summarise
from flaudit.errors import UsageError
from flaudit.methods.fedcav import check_losses
from flaudit.methods.hflens import Features, map_models
from flaudit.methods.likeness import likeness_of
from flaudit.roundlog import RoundLog
from flaudit.roundlog.schema import Participant
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation, Server
from flaudit.stages import stealth as stage
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry, Judgement, Stealth
from flaudit.stages.stealth import stealth

SMALL = Federation(clients=12, per_round=5, rounds=12)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A run with one model replacement, which wrecks the model for a round."""
    folder = tmp_path_factory.mktemp("small")
    attack = Attack(attack="replacement", first_round=9, boost=20)
    run = simulate(folder / "run.h5", SMALL, attack, trap=folder / "trap.npy", threads=1)
    return SimpleNamespace(log=folder / "run.h5", trap=folder / "trap.npy", attacker=run.truth.attackers[0])


@pytest.fixture(scope="module")
def seen(small):
    return stealth(small.log, Stealth(rounds=[9], clients=[small.attacker]))


def test_table_1_is_the_papers_two_formulas(small):
    groups = {True: [], False: []}
    with RoundLog(small.log) as log:
        for number in range(1, 13):
            start = log.model(number - 1).astype(float)
            for at, one in log.rounds[number].updates:
                local = start + log.update(number, at)
                cosine = local @ start / np.linalg.norm(local) / np.linalg.norm(start)
                groups[one.client == small.attacker].append((cosine, 1 / np.linalg.norm(local - start)))
    rows = [one for one in stealth(small.log, Stealth(clients=[small.attacker])).likeness if one.peers == "all"]
    for row, suspects, others in zip(rows, np.transpose(groups[True]), np.transpose(groups[False]), strict=True):
        expected = others.mean(), suspects.mean(), ttest_ind(others, suspects, equal_var=False).pvalue
        assert (row.others, row.suspects, row.p_value) == pytest.approx(expected, rel=1e-3)


def test_one_suspect_update_has_a_mean_but_no_p_value(seen):
    assert seen.suspect_updates == 1
    assert all(one.suspects < one.others and one.p_value is None for one in seen.likeness)


@pytest.mark.parametrize("value", [0.0, np.nan, np.inf])
def test_unusable_update_has_no_likeness(value):
    assert likeness_of(np.ones(3, np.float32), np.full(3, value, np.float32)) is None


def test_fedcav_marks_the_round_of_a_model_replacement(seen):
    assert [one.round for one in seen.losses if one.abnormal] == [9]
    assert "FedCav" in next(line for line in summarise(seen) if line.rstrip().endswith(": 9"))


def test_fedcav_needs_half_the_reports_above_all_of_the_round_before():
    reports = {1: [1, 2], 2: [2, 2, 3], 3: [4, 4, 0, 0], 4: [], 5: [9]}
    rounds = {
        number: SimpleNamespace(participants=[Participant(client="a", metrics={"x": one}) for one in losses])
        for number, losses in reports.items()
    }
    checks = check_losses(SimpleNamespace(rounds=rounds), 5, "x")
    assert {one.round: one.abnormal for one in checks} == {0: None, 1: False, 2: True, 4: None}


def test_maps_hold_every_model_and_mark_the_suspects(seen, small):
    assert (len(seen.global_models.points), len(seen.local_models.points)) == (12, 60)
    assert [(one.round, one.client) for one in seen.local_models.points if one.is_suspect] == [(9, small.attacker)]
    assert [one.round for one in seen.global_models.points if one.is_suspect] == [9]
    assert {"accuracy", "loss", "weights", "gradient", "claimed_weight"} <= set(seen.local_models.features)


def test_map_sets_unlike_models_apart():
    rng = np.random.default_rng(0)
    models = [Features(at, str(at), at < 10, {}, *rng.normal(5 if at < 10 else -5, 1, (2, 20))) for at in range(30)]
    found = map_models(models)
    places = np.array([(one.x, one.y) for one in found.points])
    distances = np.linalg.norm(places - places[0], axis=1)
    assert distances[:10].max() < distances[10:].min()
    assert (found.togetherness, found.chance) == pytest.approx((1, 9 / 29), rel=1e-3)


def test_suspects_are_not_called_alike_for_resembling_only_their_own_updates():
    rng = np.random.default_rng(0)
    own = rng.normal(size=(4, 2, 20))
    own[2:] = own[:2] + 0.1  # Each of the two suspects has an honest client for its next of kin.
    models = [Features(number, str(at), at < 2, {}, *own[at]) for number in range(3) for at in range(4)]
    assert map_models(models).togetherness == 0


def test_large_log_is_sampled_but_keeps_its_suspects(small, monkeypatch):
    monkeypatch.setattr(stage, "MAX_MODELS", 8)
    sampled = stealth(small.log, Stealth(rounds=[9], clients=[small.attacker]))
    for models in (sampled.global_models, sampled.local_models):
        assert (len(models.points), sum(one.is_suspect for one in models.points)) == (8, 1)
    assert any("at most 8" in note for note in sampled.notes)


def test_suspects_come_from_the_findings(small, seen):
    findings = attribute(small.log, Inquiry(sample=small.trap), Judgement(rounds=[9], clients=[small.attacker]))
    assert stealth(findings) == seen


def test_log_without_updates_gives_what_it_can_and_says_what_it_cannot(tmp_path):
    simulate(tmp_path / "run.h5", SMALL, Attack(attack="none"), Server(secure=True), threads=1)
    seen = stealth(tmp_path / "run.h5")
    assert (seen.likeness, seen.losses, seen.local_models, len(seen.global_models.points)) == ([], [], None, 12)
    assert [note.split()[0] for note in seen.notes] == ["The", "FedCav"]


@pytest.mark.parametrize("named", [{"rounds": [13]}, {"clients": ["nobody"]}])
def test_unknown_suspect_is_refused(small, named):
    with pytest.raises(UsageError, match="names"):
        stealth(small.log, Stealth(**named))


def test_command_writes_json_and_a_plot(small, shell, tmp_path):
    result = json.loads(shell(f"flaudit stealth {small.log} --rounds 9 --loss-name lost --plot s.svg").stdout)
    assert result["suspect_rounds"] == [9]
    assert any("accuracy, inference_loss, loss" in note for note in result["notes"])
    assert "map of the local models" in (tmp_path / "s.svg").read_text()
