import numpy as np
import pytest

from flaudit.datasets import load_dataset
from flaudit.roundlog import Layout
from flaudit.roundlog.schema import Tensor
from flaudit.scan import rows as scan
from flaudit.scan import whitening
from flaudit.stages.attribution import attribute
from flaudit.stages.casefile import open_case
from flaudit.stages.settings import Inquiry


@pytest.mark.parametrize("columns", [1024, 40])
def test_new_part_of_a_change_leaves_real_inputs_alone(incident, columns, monkeypatch, tmp_path):
    monkeypatch.setattr(whitening, "_COLUMNS", columns)
    with open_case(incident.log, Inquiry(sample=incident.trap, cache_dir=tmp_path)) as case:
        changes, weights = case.trace.updates.changes, case.log.model(62)
        usual = whitening.Whitening(case.log.layout, map(changes.vector, range(0, 384, 12)), 1)
        noise = 0.05 * np.random.default_rng(0).standard_normal(len(weights), np.float32)
        new = usual.new_part(noise, 0.03)
        alike = noise * np.linalg.norm(new) / np.linalg.norm(noise)
        inputs = load_dataset("digits").test.inputs
        before, *after = (case.probe.network.evaluate(weights + one, inputs) for one in (0, new, alike))
    assert np.linalg.norm(new) > 0.2 * np.linalg.norm(noise)
    assert np.abs(after[0] - before).mean() < np.abs(after[1] - before).mean() / 3
    assert usual.disturbance(weights, weights + new) < usual.disturbance(weights, weights + alike) / 3
    assert usual.disturbance(weights, 1.5 * weights) == pytest.approx(0.5, rel=1e-3)


def test_moments_of_a_large_flat_model_stay_within_their_limit():
    layout = Layout([Tensor(name="weight", shape=(10, 10**6), dtype="float32", role="parameter")])
    widths = [len(block._moments) for block in whitening._blocks(layout)]
    assert sum(widths) == 10**6
    assert sum(width**2 for width in widths) <= whitening.MOMENTS


def test_log_longer_than_its_survey_gives_the_same_attackers(incident, monkeypatch, tmp_path):
    monkeypatch.setattr(scan, "_SURVEY_ROWS", 100)
    findings = attribute(incident.log, Inquiry(sample=incident.trap, cache_dir=tmp_path))
    assert (set(findings.flagged_clients), findings.flagged_rounds) == (incident.attackers, list(incident.rounds))


def test_layer_that_the_reference_never_moves_is_wholly_new():
    layout = Layout([Tensor(name=name, shape=(40, 4), dtype="float32") for name in ("trained", "frozen by most")])
    reference = np.random.default_rng(0).standard_normal((8, 320), np.float32) * (np.arange(320) < 160)
    new = whitening.Whitening(layout, reference, 1).new_part(np.ones(320, np.float32), 0.05)
    assert new[:160].max() < 0.1
    assert (new[160:] == 1).all()
