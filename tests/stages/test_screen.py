"""Screening a log without a sample."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from flaudit.datasets import load_dataset
from flaudit.errors import InsufficientEvidenceError, RuleError, UsageError
from flaudit.findings import read_findings
from flaudit.findings.omissions import omissions_of
from flaudit.findings.schema import Alert, Caution, Repair, Skipped, Verdict
from flaudit.methods.removal import accusation
from flaudit.methods.screening import history, traits
from flaudit.methods.screening.alerts import is_untargeted
from flaudit.methods.screening.history import History
from flaudit.methods.screening.judge import trained_judge
from flaudit.methods.screening.originality import structure_of
from flaudit.methods.screening.rivals import RIVALS
from flaudit.methods.screening.settings import Screening
from flaudit.roundlog import RoundLog, create_log
from flaudit.roundlog.writer import Preamble
from flaudit.scan.profiles import _Profiler, profiles_of
from flaudit.scan.rows import parts_of, stretches_of
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation, Server
from flaudit.stages.attribution import attribute
from flaudit.stages.repair import repair
from flaudit.stages.screen import screen
from flaudit.stages.settings import Inquiry, Judgement

SILO = {"clients": 10, "rounds": 10, "dirichlet": 1.0}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Return a log of ten clients in a folder, and its attackers."""

    @cache
    def simulated(attack):
        folder = tmp_path_factory.mktemp(attack)
        settings = Federation(**SILO), Attack(attack=attack), Server(weighting="size")
        simulate(folder / "log", *settings, truth=folder / "truth.json", trap=folder / "trap.pt", threads=1)
        return folder / "log", set(map(str, json.loads((folder / "truth.json").read_text())["attackers"]))

    return simulated


def named(findings):
    return {(alert.client, alert.kind) for alert in findings.of(Alert)}


@pytest.mark.parametrize(
    ("attack", "kind"),
    [
        *[(name, "harmful") for name in ("sign-flip", "scaling", "noise", "ipm", "min-max", "flipped-labels")],
        *[(f"free-rider-{name}", "free-rider") for name in ("zero", "noise", "replay")],
        ("mimic", "collusion"),
        ("inflated-weight", "inflated-weight"),
    ],
)
def test_names_the_cheats_and_nobody_else(run, attack, kind):
    log, attackers = run(attack)
    findings = screen(log)
    assert named(findings) == {(client, kind) for client in attackers}
    assert all(alert.rounds and alert.reason and alert.p_value <= 0.01 for alert in findings.of(Alert))


def test_suspects_the_backdoor_in_its_rounds(incident):
    with RoundLog(incident.log) as log:
        assert not is_untargeted(log, dict.fromkeys(map(str, incident.attackers), incident.rounds))
    alerts = [alert for alert in screen(incident.log).of(Alert) if alert.kind == "backdoor"]
    assert {alert.client for alert in alerts} == set(map(str, incident.attackers))
    assert all(set(alert.rounds) <= set(incident.rounds) for alert in alerts)


def test_recovered_trigger_leads_the_tracing_to_the_attackers(incident, clean, tmp_path):
    sample = tmp_path / "candidate.npy"
    alerts = screen(incident.log, trigger_out=sample).of(Alert)
    target = json.loads(incident.truth.read_text())["backdoor"]["target"]
    assert {alert.evidence["target"] for alert in alerts if alert.kind == "backdoor"} == {target}
    assert set(attribute(incident.log, Inquiry(sample=[sample])).flagged_clients) == set(map(str, incident.attackers))
    with pytest.raises(UsageError, match="exists"):
        screen(clean.log, trigger_out=sample)
    screen(clean.log, trigger_out=sample, force=True)
    assert not sample.exists()


def test_documented_gate_stops_a_release_only_on_alerts(run, shell, tmp_path):
    page = (Path(__file__).parents[2] / "docs/screening.md").read_text()
    (gate,) = re.findall(r"```sh\n(status=0.*?)```", page, re.DOTALL)
    shutil.copytree(run("ipm")[0], tmp_path / "log")
    shell(gate, status=10)
    assert "computed from the other clients" in (tmp_path / "screen.md").read_text()
    shell(f"flaudit screen {run('none')[0]} --fail-on-findings --plot screen.svg")
    assert (tmp_path / "screen.svg").read_text().count("<svg") == 1


def test_quiet_screen_gives_no_verdict_and_says_what_it_cannot_see(clean):
    findings = screen(clean.log)
    assert (findings.of(Alert), findings.of(Verdict)) == ([], [])
    assert ["cannot see" in caution.text for caution in findings.of(Caution)] == [True]


def test_growing_log_is_read_once_and_gives_fresh_findings(run, tmp_path, monkeypatch):
    source, log, read, update = run("ipm")[0], tmp_path / "log", [], RoundLog.update
    shutil.copytree(source, log, ignore=shutil.ignore_patterns("seal.json", "000009", "000010"))
    assert "not sealed" in screen(log).of(Caution)[-1].text
    shutil.copytree(source / "rounds/000009", log / "rounds/000009")
    monkeypatch.setattr(RoundLog, "update", lambda self, number, at: read.append(number) or update(self, number, at))
    nightly = screen(log)
    assert read == [9] * 10
    assert nightly == screen(log, Screening(cache_dir=tmp_path / "fresh", threads=3))
    with (log / "rounds/000002/update-1.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"evil")
    with pytest.raises(RuleError, match="altered"):
        screen(log)


def test_large_round_is_cut_up_and_its_cheats_are_still_found(run, monkeypatch):
    log, attackers = run("free-rider-replay")
    monkeypatch.setattr(history, "_MAX_PEERS", 9)
    with RoundLog(log) as opened:
        assert History(profiles_of(opened, None, 1, None)).groups[:2] == [slice(0, 5), slice(5, 10)]
    assert named(screen(log)) == {(client, "free-rider") for client in attackers}


def test_copy_for_a_worker_gives_the_same_rows(run):
    with RoundLog(run("none")[0]) as log:
        profiler, part = _Profiler(log), next(parts_of(stretches_of(log, 10)[3:]))
        assert pickle.loads(pickle.dumps(profiler)).rows_of(part).tobytes() == profiler.rows_of(part).tobytes()


def rewritten(source, target, change):
    """Copy a log, with each update as `change` returns it for its round and position."""
    with (
        RoundLog(source) as log,
        create_log(target, Preamble.without_module(log.run.tensors, log.run.aggregation, {})) as writer,
    ):
        for number, record in log.rounds.items():
            senders = [
                entry.model_copy(
                    update={"update": writer.put_update(number, at, change(number, at, log.update(number, at)))}
                )
                for at, entry in record.updates
            ]
            writer.commit(number, log.state(number), senders or None)
    return target


def test_log_without_any_training_is_screened(run, tmp_path):
    log = rewritten(run("none")[0], tmp_path / "log", lambda number, at, sent: 0 * sent)
    assert not screen(log).of(Alert)


def test_update_that_is_not_finite_is_an_alert(run, tmp_path):
    log = rewritten(
        run("none")[0], tmp_path / "log", lambda number, at, sent: sent * (np.nan if (number, at) == (4, 2) else 1)
    )
    findings = screen(log)
    (alert,) = findings.of(Alert)
    assert (alert.client, alert.kind, alert.rounds, alert.evidence["length_ratio"]) == ("2", "harmful", (4,), None)
    assert not findings.of(Skipped)


def test_zero_update_has_no_length(run):
    assert {alert.evidence["length_ratio"] for alert in screen(run("free-rider-zero")[0]).of(Alert)} == {0}


def test_run_that_diverged_does_not_pass_the_gate(run, shell, tmp_path):
    rewritten(run("none")[0], tmp_path / "log", lambda number, at, sent: sent * (np.nan if number > 8 else 1))
    shell("flaudit screen log --fail-on-findings > screen.jsonl", status=4)
    shell("flaudit compliance-report screen.jsonl -o screen.md --fail-on-findings", status=4)
    (omission,) = omissions_of(read_findings(tmp_path / "screen.jsonl"))
    assert (omission.reason, omission.rounds, omission.count) == ("non-finite-update", {9, 10}, 20)


@pytest.mark.parametrize(
    ("attack", "expected"), [("noise", True), ("sign-flip", True), ("flipped-labels", True), ("scaling", False)]
)
def test_tells_untargeted_damage_from_what_may_be_a_backdoor(run, attack, expected):
    path, attackers = run(attack)
    with RoundLog(path) as log:
        assert is_untargeted(log, dict.fromkeys(attackers, range(6, 11))) == expected


def test_untargeted_damage_is_mended_from_the_others_updates(run, tmp_path, monkeypatch):
    (log, attackers), (inputs, labels) = run("noise"), load_dataset("digits").test
    np.save(tmp_path / "sample.npy", inputs[:1])
    np.savez(tmp_path / "clean.npz", x=inputs, y=labels)
    asked = Inquiry(sample=[tmp_path / "sample.npy"], reference=tmp_path / "clean.npz"), Judgement(clients=[*attackers])
    (mended,) = repair(log, tmp_path / "mended.pt", *asked).of(Repair)
    assert (mended.status, mended.evidence["accuracy_lost"] < -0.02) == ("verified", True)
    monkeypatch.setattr(accusation.History, "read", lambda self, change: np.nan * self.released.numpy())
    (unchanged,) = repair(log, tmp_path / "unchanged.pt", *asked).of(Repair)
    assert (unchanged.status, unchanged.path) == ("failed", None)


@pytest.mark.parametrize("keep", [lambda labels: np.arange(len(labels)) < 20, lambda labels: labels < 5])
def test_few_or_one_sided_labels_neither_teach_nor_verify_a_restored_model(run, tmp_path, keep):
    (log, attackers), (inputs, labels) = run("noise"), load_dataset("digits").test
    np.save(tmp_path / "sample.npy", inputs[:1])
    np.savez(tmp_path / "clean.npz", x=inputs[keep(labels)], y=labels[keep(labels)])
    inquiry, named = Inquiry(sample=[tmp_path / "sample.npy"]), Judgement(clients=[*attackers])
    blind = repair(log, tmp_path / "blind.safetensors", inquiry, named)
    seen = repair(log, tmp_path / "seen.safetensors", replace(inquiry, reference=tmp_path / "clean.npz"), named)
    assert [(one.status, one.sha256) for one in seen.of(Repair)] == [("unverified", blind.of(Repair)[0].sha256)]
    assert "shows untargeted damage" in blind.verdict.reason


@pytest.mark.parametrize("attack", ["sign-flip", "ipm", "flipped-labels"])
def test_error_of_a_damaged_model_is_not_called_ordinary(run, attack):
    log = run(attack)[0]
    verdict = attribute(log, Inquiry(sample=log.with_name("trap.pt"))).verdict
    assert (verdict.verdict, "untargeted damage" in verdict.reason) == ("inconclusive", True)


def test_long_log_is_compared_era_by_era(run, monkeypatch):
    log, attackers = run("sign-flip")
    monkeypatch.setattr(traits, "_ERA", 50)
    assert named(screen(log)) == {(client, "harmful") for client in attackers}


def test_judge_was_trained_on_the_traits_that_are_measured(run):
    with RoundLog(run("none")[0]) as log:
        names, _ = traits.traits_of(History(profiles_of(log, None, 1, None)), np.ones(100, bool))
    assert names == list(trained_judge().scales)


@pytest.mark.parametrize("method", RIVALS)
def test_each_rival_names_as_many_as_it_is_told(run, method):
    log, attackers = run("min-max" if method == "foolsgold" else "noise")
    findings = screen(log, Screening(method=method, attackers=3))
    assert named(findings) == {(client, "outlier") for client in attackers}
    assert all("among the 3 oddest" in alert.reason for alert in findings.of(Alert))


def test_structure_is_blind_to_noise_of_any_variances():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(200, 24, 32)) * rng.lognormal(0, 0.5, size=(24, 32))
    product = rng.normal(size=(200, 24, 1)) * rng.normal(size=(200, 1, 32))
    (of_noise, doubt), (of_product, _) = (structure_of(grid.reshape(200, -1), [(24, 32)]) for grid in (noise, product))
    assert abs(np.mean(of_noise / doubt)) < 0.3
    assert 0.4 < np.std(of_noise / doubt) < 1
    assert of_product == pytest.approx(1, abs=1e-3)


def test_refuses_what_it_cannot_judge(run, tmp_path):
    simulate(tmp_path / "secure.h5", Federation(clients=4, rounds=2), Attack(attack="none"), Server(secure=True))
    with pytest.raises(InsufficientEvidenceError, match="0 clients"):
        screen(tmp_path / "secure.h5")
    with pytest.raises(UsageError, match="at least 1/"):
        screen(run("none")[0], Screening(alpha=1e-4))


def test_needs_no_torch(run):
    code = (
        f"import sys, flaudit.stages.screen as s; s.screen({str(run('none')[0])!r}); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
