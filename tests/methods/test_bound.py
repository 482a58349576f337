"""Theorem 1, on made-up logs. The healthy model is computed here from equation 10 alone."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from flaudit.aggregation import Aggregation
from flaudit.cli.summary import summarise
from flaudit.findings.schema import Repair
from flaudit.methods.bound import subtraction_bound
from flaudit.methods.unlearning import subtract
from flaudit.roundlog import RoundLog, State, create_log
from flaudit.roundlog.schema import FORMAT, VERSION, Participant, Run, Tensor
from flaudit.roundlog.writer import Preamble
from flaudit.stages.repair import repair
from flaudit.stages.settings import Inquiry, Judgement, Remedy

ROUNDS, CLIENTS, SIZE = 5, 4, 3
VALUES = st.floats(-4, 4, width=32)


@contextmanager
def log_of(start, updates, rule="mean"):
    tensors = [Tensor(name="w", shape=(SIZE,), dtype="float32")]
    run = Run(format=FORMAT, version=VERSION, tensors=tensors, aggregation=Aggregation(rule=rule))
    models = np.cumsum([start, *updates.mean(axis=1)], axis=0, dtype=np.float32)
    with tempfile.TemporaryDirectory() as folder:
        with create_log(Path(folder) / "log.h5", Preamble(run, {})) as writer:
            for number, model in enumerate(models):
                senders = [
                    Participant(client=str(at), weight=1 / CLIENTS, update=writer.put_update(number, at, update))
                    for at, update in enumerate(updates[number - 1] if number else ())
                ]
                writer.commit(number, State(model, np.empty(0, np.int64)), senders or None)
        with RoundLog(Path(folder) / "log.h5") as log:
            yield log


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    start=arrays(np.float32, SIZE, elements=VALUES),
    updates=arrays(np.float32, (ROUNDS, CLIENTS, SIZE), elements=VALUES, fill=st.nothing()),
    attackers=st.integers(1, CLIENTS - 1),
    rounds=st.sets(st.integers(1, ROUNDS)),
    rho=st.floats(0.1, 5),
)
def test_theorem_holds_as_stated_for_rho_1_and_as_corrected_for_any(start, updates, attackers, rounds, rho):
    means = [sent[attackers if number in rounds else 0 :].mean(axis=0) for number, sent in enumerate(updates, 1)]
    healthy = start + np.sum(means, axis=0)
    stated = len(rounds) * max((np.linalg.norm(means[number - 1]) for number in rounds), default=0)
    with log_of(start, updates) as log:
        for factor in (1.0, rho):
            arguments = log, ROUNDS, set(map(str, range(attackers))), rounds, factor
            distance, bound = np.linalg.norm(healthy - subtract(*arguments)), subtraction_bound(*arguments)
            assert (bound.distance, bound.theorem) == pytest.approx((distance, stated), abs=1e-4)
            assert distance <= bound.corrected + 1e-4
            assert factor != 1 or bound.corrected == bound.theorem


def test_theorem_as_stated_fails_for_the_rho_that_its_proof_suggests():
    """It starts from 0, as the proof assumes. Two attackers of four give rho = 2, which doubles the quiet rounds."""
    with log_of(np.zeros(SIZE, np.float32), np.ones((ROUNDS, CLIENTS, SIZE), np.float32)) as log:
        bound = subtraction_bound(log, ROUNDS, {"0", "1"}, {3}, 2.0)
    assert bound.distance == pytest.approx(4 * bound.theorem)
    assert bound.distance <= bound.corrected


def test_no_bound_is_given_for_a_rule_that_does_not_sum_updates():
    with log_of(np.zeros(SIZE, np.float32), np.ones((ROUNDS, CLIENTS, SIZE), np.float32), "median") as log:
        assert subtraction_bound(log, ROUNDS, {"0"}, {3}, 1.0) is None


def test_repair_reports_the_bound(incident, tmp_path):
    known = Judgement(rounds=incident.rounds, clients=sorted(incident.attackers))
    remedy = Remedy(method="subtract", rho=1.2)
    findings = repair(incident.log, tmp_path / "m.pt", Inquiry(sample=incident.trap), known, remedy)
    bound = findings.of(Repair)[0].evidence["bound"]
    assert 0 < bound["distance"] <= bound["corrected"]
    assert 0 < bound["theorem"] < bound["corrected"]
    assert str(bound["corrected"]) in " ".join(summarise(findings))
