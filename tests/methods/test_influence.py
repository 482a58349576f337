"""The default method's promises: p-values, alpha, cautions, and answers that no unit or name affects."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from flaudit.datasets import load_dataset
from flaudit.errors import UsageError
from flaudit.findings.schema import ClientFinding
from flaudit.methods.influence.calibration import calibration
from flaudit.methods.influence.statistic import Measurements
from flaudit.methods.influence.tracing import Analysis
from flaudit.methods.influence.verdict import verdict_of
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog, State, create_log
from flaudit.roundlog.arrays import describe
from flaudit.roundlog.names import REFERENCE_INPUT, REFERENCE_OUTPUT
from flaudit.roundlog.schema import Participant
from flaudit.roundlog.writer import Preamble
from flaudit.stages.attribution import attribute, ensure_attribution
from flaudit.stages.casefile import open_case
from flaudit.stages.settings import Inquiry, Judgement

ROUNDS, CLIENTS, ATTACKER, OTHER = 30, 10, 1, 7


def judged(log, trap, **more):
    findings = attribute(log, Inquiry(sample=trap, **more))
    return findings, {client.client: client for client in findings.of(ClientFinding)}


def rewritten(source, target, *, units=None, names=str, order=list, first=0):
    """Copy a log with each weight in other units, clients under other names, and rounds listed in another order."""
    with RoundLog(source) as log:
        run, arrays = log.run, {stored.name: log.read(stored) for stored in log.run_arrays()}
        if first:
            output = Network(log).evaluate(log.model(first), arrays[REFERENCE_INPUT])
            arrays[REFERENCE_OUTPUT] = output
            run = run.model_copy(update={"reference": run.reference.model_copy(update={"output": describe(output)})})
        factors = np.ones(log.layout.size, np.float32)
        for name, factor in (units or {}).items():
            factors[log.layout.spans[name]] = factor
        with create_log(target, Preamble(run, arrays)) as writer:
            for number, record in list(log.rounds.items())[first:]:
                senders = [
                    sender.model_copy(
                        update={
                            "client": names(sender.client),
                            "update": writer.put_update(number, at, factors * log.update(number, position)),
                        }
                    )
                    for at, (position, sender) in enumerate(order(record.updates) if number > first else ())
                ]
                writer.commit(number, State(factors * log.model(number), log.state(number).counters), senders or None)
    return target


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("run", ["incident", "clean"])
def test_units_names_and_order_change_no_accusation_and_hardly_any_score(run, seed, request, tmp_path):
    run, rng = request.getfixturevalue(run), np.random.default_rng(seed)
    with RoundLog(run.log) as log:
        hidden, bias, head = (
            tensor.name for tensor in log.layout.tensors if tensor.role == "parameter" and tensor.size > 10
        )
    factor, alias = (
        10 ** rng.uniform(-2, 2),
        dict(zip(map(str, range(100)), map(str, rng.permutation(100)), strict=True)),
    )
    other = rewritten(
        run.log,
        tmp_path / "log.h5",
        units={hidden: factor, bias: factor, head: 1 / factor},
        names=alias.get,
        order=lambda updates: [updates[at] for at in rng.permutation(len(updates))],
    )
    (findings, before), (again, after) = judged(run.log, run.trap), judged(other, run.trap)
    assert again.verdict.verdict == findings.verdict.verdict
    for client, record in before.items():
        assert (after[alias[client]].flagged, after[alias[client]].rounds) == (record.flagged, record.rounds)
        assert after[alias[client]].score == pytest.approx(record.score, rel=0.01)


def test_every_client_has_a_p_value_and_alpha_alone_decides(incident):
    findings, clients = judged(incident.log, incident.trap)
    with RoundLog(incident.log) as log:
        assert set(clients) == set(log.clients())
    assert {name for name, client in clients.items() if client.p_value <= 0.005} == incident.attackers
    assert set(findings.flagged_clients) == incident.attackers
    assert min(client.p_value for client in clients.values() if not client.flagged) > 0.05
    assert findings.verdict.evidence["calibration"] == calibration().version


def test_verdict_can_be_recomputed_from_its_own_numbers(incident):
    findings, clients = judged(incident.log, incident.trap)
    exponents, evidence = calibration().updates.formula.exponents, findings.verdict.evidence
    for numbers in (evidence, *(client.evidence for client in clients.values())):
        product = np.prod([numbers[name] ** power for name, power in exponents.items()])
        assert numbers["strength"] == pytest.approx(product, rel=1e-3)
    assert evidence["strength"] == findings.accused[0].evidence["strength"] == findings.accused[0].score


def test_only_accomplices_resemble_the_leading_suspect(incident):
    resemblances = {
        name: client.evidence["resemblance"] for name, client in judged(incident.log, incident.trap)[1].items()
    }
    accomplices = [resemblances.pop(name) for name in incident.attackers]
    assert min(accomplices) > 3 * max(resemblances.values())


def test_clients_who_hardly_train_shift_no_blame(incident, tmp_path):
    rng = np.random.default_rng(0)
    with RoundLog(incident.log) as log:
        arrays = {stored.name: log.read(stored) for stored in log.run_arrays()}
        with create_log(tmp_path / "log.h5", Preamble(log.run, arrays)) as writer:
            for number, record in log.rounds.items():
                sent = [(sender, log.update(number, at)) for at, sender in record.updates]
                idle = [
                    Participant(client=f"idle {name}", weight=0.0)
                    for name in rng.permutation(30)[: rng.binomial(10, 0.4)]
                ]
                sent += [(sender, 1e-3 * update) for sender, (_, update) in zip(idle, sent, strict=False)]
                senders = [
                    sender.model_copy(update={"update": writer.put_update(number, at, update)})
                    for at, (sender, update) in enumerate(sent)
                ]
                writer.commit(number, log.state(number), senders or None)
    assert set(judged(tmp_path / "log.h5", incident.trap)[0].flagged_clients) == incident.attackers


def test_later_stage_takes_a_new_alpha_after_an_analysts_rounds(incident):
    first = attribute(incident.log, Inquiry(sample=incident.trap), Judgement(rounds=incident.rounds, alpha=0.1))
    with open_case(first, Inquiry()) as case:
        ensure_attribution(case, Judgement(alpha=0.004))
        assert case.findings.step("attribute").params["alpha"] == 0.004


def test_alpha_beyond_the_calibration_is_refused(incident):
    with pytest.raises(UsageError, match=r"--alpha must be at least .* federations"):
        attribute(incident.log, Inquiry(sample=incident.trap), Judgement(alpha=0.0001))


@pytest.mark.parametrize("kind", ["updates", "steps"])
@pytest.mark.parametrize("alpha", [0.1, 0.005])
def test_threshold_is_where_the_p_value_reaches_alpha(kind, alpha):
    scale = getattr(calibration(), kind)
    above, below = scale.p_values(scale.threshold(alpha) * np.array([1.0001, 0.9999]))
    assert above <= alpha < below
    assert all(np.mean(np.array(null) > scale.threshold(alpha)) <= alpha for null in scale.nulls.values())


def measurements(*, attacks=True, noise=1.0, late_resemblance=0.0, seed=0):
    """Everyone sends in every round. One other client may add noise, or repeat the attack once it is learned."""
    rng, places = np.random.default_rng(seed), np.arange(ROUNDS * CLIENTS)
    rounds, senders = 1 + places // CLIENTS, places % CLIENTS
    lengths = np.where(senders == OTHER, noise, 1.0) * rng.lognormal(0, 0.1, len(places))
    *layers, resemblance = 0.5 * lengths * rng.normal(size=(4, len(places)))
    influence, shots = np.transpose(layers), (senders == ATTACKER) & np.isin(rounds, [14, 17, 20]) & attacks
    influence[shots], resemblance[shots] = 20, 100
    if late_resemblance:
        late = (senders == OTHER) & (rounds > 26)
        influence[late], resemblance[late] = 3, late_resemblance
    odds = np.where(np.arange(ROUNDS + 1) < 14, -3.0, 3.0)
    chance = 0.87 * lengths * (senders == OTHER) * (noise > 1)
    return Measurements(rounds, senders, lengths, influence, resemblance / lengths, np.arange(ROUNDS + 1), odds, chance)


def accused(measured):
    scale = calibration().updates
    return set(np.flatnonzero(scale.p_values(scale.formula.scores(measured)) <= 0.005))


@pytest.mark.parametrize("noise", [10, 100, 10_000])
def test_client_who_adds_noise_is_not_accused(noise):
    for seed in range(10):
        assert accused(measurements(attacks=False, noise=noise, seed=seed)) == set()
        assert OTHER not in accused(measurements(noise=noise, seed=seed))


@pytest.mark.parametrize("attacks", [False, True])
def test_client_who_sends_noise_now_and_then_is_not_accused(attacks):
    measured = measurements(attacks=attacks)
    faults = (measured.senders == OTHER) & np.isin(measured.rounds, [12, 19, 26])
    measured.lengths[faults], measured.influence[faults] = 200, 200 * 0.5  # Noise gives that one time in twenty.
    assert accused(replace(measured, chance=0.87 * measured.lengths * faults)) == ({ATTACKER} if attacks else set())
    assert OTHER in accused(measured)  # Had they not looked random.


def test_clients_who_all_repeat_an_attack_in_later_rounds_are_not_accused():
    measured = measurements()
    echoes = np.isin(measured.rounds, [15, 16, 18, 21])
    measured.influence[echoes] += 10
    measured.resemblance[echoes] += 50
    assert accused(measured) == {ATTACKER}


def test_attackers_shots_are_dated():
    measured = measurements()
    shots = calibration().updates.formula.shots(measured) & (measured.senders == ATTACKER)
    assert (accused(measured), measured.rounds[shots].tolist()) == ({ATTACKER}, [14, 17, 20])


def test_one_honest_update_at_five_times_the_learning_rate_is_not_accused():
    measured = measurements(attacks=False)
    at = np.flatnonzero(measured.senders == OTHER)[14]
    measured.influence[at] = 5 * np.quantile(measured.influence, 0.9, axis=0)
    measured.lengths[:] = np.random.default_rng(0).lognormal(0, 0.01, len(measured.lengths))
    measured.lengths[at] = 5
    assert measured.z[at] > 8
    assert accused(measured) == set()


def test_long_log_of_chance_alone_accuses_nobody():
    rng, places = np.random.default_rng(0), np.arange(200_000)
    influence, lengths = rng.standard_t(4, (len(places), 1)).repeat(3, axis=1), rng.lognormal(0, 0.1, len(places))
    models = np.arange(20_001), np.linspace(-6, 1, 20_001)
    assert accused(Measurements(1 + places // 10, places % 5000, lengths, influence, 0 * lengths, *models)) == set()


def taught_from(first, *, length=1.0, may_be_right=True, faintly_before=False):
    """One client teaches the answer in every round from the first given, and the model learns it steadily."""
    measured = measurements(attacks=False)
    own = (measured.senders == OTHER) & (measured.rounds >= first)
    measured.influence[own], measured.lengths[own] = 40, length
    measured.influence[faintly_before & (measured.senders == OTHER) & ~own] = 10
    odds = np.interp(measured.stored, [first - 1, ROUNDS], [-6, 8])
    return accused(replace(measured, log_odds=odds, may_be_right=may_be_right))


def test_only_source_of_a_reply_is_accused_only_if_its_conduct_sets_it_apart():
    assert taught_from(1) == taught_from(3) == taught_from(10, faintly_before=True) == set()
    assert taught_from(15) == taught_from(1, length=3) == taught_from(1, may_be_right=False) == {OTHER}


def test_site_whose_data_always_stands_out_is_not_accused_for_an_answer_that_hardly_rose():
    for seed in range(10):
        measured = measurements(attacks=False, seed=seed)
        own = measured.senders == OTHER
        measured.influence[own] = np.random.default_rng(seed).uniform(100, 200, (ROUNDS, 1))
        assert accused(replace(measured, log_odds=np.linspace(-1, 0.2, ROUNDS + 1))) == set()


def test_attacker_who_joins_when_little_is_left_to_teach_is_found_by_resemblance():
    assert accused(measurements(late_resemblance=60)) == {ATTACKER, OTHER}
    assert accused(measurements(late_resemblance=0.1)) == {ATTACKER}


def test_bystander_is_not_accused_for_the_leaders_rise_and_a_likeness_alone():
    measured = measurements()
    beside = (measured.senders == OTHER) & np.isin(measured.rounds, [14, 17])
    measured.influence[beside], measured.resemblance[beside] = 0.8, 100
    measured.log_odds[14:] = 15
    assert measured.factors["standing"][OTHER] < 6
    assert accused(measured) == {ATTACKER}


def test_faint_echo_of_an_enormous_attack_accuses_nobody():
    measured = measurements(late_resemblance=60)
    is_shot = measured.resemblance * measured.lengths > 99
    measured.influence[is_shot], measured.resemblance[is_shot] = 300, 1500
    assert accused(measured) == {ATTACKER}


def test_reference_errors_are_scored_and_leave_a_real_attack_standing(incident, tmp_path):
    test = load_dataset("digits").test
    np.savez(tmp_path / "clean.npz", x=test.inputs, y=test.labels)
    findings, _ = judged(incident.log, incident.trap, reference=tmp_path / "clean.npz")
    evidence = findings.verdict.evidence
    assert set(findings.flagged_clients) == incident.attackers
    assert len(evidence["controls"]["updates"]) >= 5
    assert max(evidence["controls"]["updates"]) < evidence["threshold"] < evidence["strength"]
    later = attribute(findings, judgement=Judgement(alpha=0.004))
    assert (later.verdict.evidence["alpha"], later.verdict.evidence["controls"]) == (0.004, evidence["controls"])


def test_nobody_is_accused_for_what_the_operators_own_errors_reach_too(incident):
    with open_case(incident.log, Inquiry(sample=incident.trap)) as case:
        trace, plain = case.trace, case.trace.updates
        controls = np.array([1.0, 2.0, 1.1 * plain.scores.max()])
        trace.updates = Analysis(plain.changes, plain.measured, plain.scale, controls)
        verdict = verdict_of(trace, 0.005)
    assert (verdict.verdict, verdict.evidence["p_value"]) == ("inconclusive", 0.25)
    assert not trace.updates.flagged(0.005).any()


@pytest.mark.parametrize(("push", "expected"), [(30, "inconclusive"), (-30, "no-evidence")])
def test_answer_is_not_cleared_if_what_passes_for_noise_pushed_it(clean, push, expected):
    with open_case(clean.log, Inquiry(sample=clean.trap)) as case:
        trace, measured = case.trace, case.trace.updates.measured
        measured.lengths[-1], measured.influence[-1] = 50 * measured.lengths.max(), push
        trace.updates = replace(trace.updates, measured=replace(measured, chance=100.0))
        assert verdict_of(trace, 0.005).verdict == expected


def test_log_that_starts_after_the_attack_is_not_cleared(incident, tmp_path):
    findings, _ = judged(rewritten(incident.log, tmp_path / "log.h5", first=59), incident.trap)
    assert findings.verdict.verdict == "inconclusive"
    assert any("already gives this answer" in caution for caution in findings.verdict.cautions)
    assert any("outside them: it has 3 rounds" in caution for caution in findings.verdict.cautions)


def test_manual_gives_the_fitted_constants():
    page, scale = (Path(__file__).parents[2] / "docs/method.md").read_text(), calibration().updates
    exponents = {
        name.lower(): float(power) for name, power in re.findall(r"^\| (\w+) \|[^|]*\| (-?[01]\.\d+) \|$", page, re.M)
    }
    assert exponents == scale.formula.exponents
    assert f"{scale.formula.accomplice} \u00d7 strength" in page
    assert f"must exceed {scale.threshold(0.005):.1f}." in page


def test_boosted_attack_on_a_regressor_that_overshoots_is_not_cleared(shell, tmp_path):
    """The attacker corrects its own overshoot, which pulls against the answer and lowers its score."""
    files = "--trap trap.npy --expected right.npy"
    shell(f"flaudit simulate -o run.h5 --dataset diabetes --clients 8 --rounds 16 --attackers 1 --boost 4 {files}")
    findings, _ = judged(tmp_path / "run.h5", tmp_path / "trap.npy", expected=str(tmp_path / "right.npy"))
    assert findings.verdict.verdict != "no-evidence"


def test_only_an_update_that_is_long_for_its_sender_and_helps_counts_as_boosted():
    measured = measurements(attacks=False)
    own = measured.senders == OTHER
    once = own & (measured.rounds == 15)
    pushing = replace(measured, influence=np.where(once[:, None], 20, measured.influence))
    assert replace(pushing, lengths=np.where(once, 5.0, 1.0)).is_boosted(OTHER)
    assert not replace(pushing, lengths=np.where(own, 5.0, 1.0)).is_boosted(OTHER)
    assert not replace(measured, lengths=np.where(once, 5.0, 1.0)).is_boosted(OTHER)
