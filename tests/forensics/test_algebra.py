import numpy as np
import pytest
import torch
from scipy.spatial import distance
from scipy.stats import hypergeom

from flaudit.forensics.changes import group_quantiles
from flaudit.forensics.cooccurrence import attendance
from flaudit.forensics.similarity import compare_outputs
from flaudit.forensics.sketch import BUCKETS, CountSketch
from flaudit.roundlog import RoundLog

DIGEST = "sha256:" + "ab" * 32


def test_group_quantiles_match_numpy_and_are_nan_for_an_empty_group():
    rng = np.random.default_rng(0)
    values, groups = rng.normal(size=200), rng.integers(12, size=200)
    among = (rng.random(200) < 0.5) & (groups != 4)
    for share in (0.25, 0.5):
        found = group_quantiles(values, groups, among, share)
        expected = [
            np.quantile(values[among & (groups == one)], share, method="midpoint") for one in groups[groups != 4]
        ]
        np.testing.assert_allclose(found[groups != 4], expected)
        assert np.isnan(found[groups == 4]).all()


def test_sketch_is_exact_for_a_small_model_and_close_for_a_large_one():
    rng = np.random.default_rng(0)
    for count, tolerance in ((1000, 1e-5), (5 * BUCKETS + 17, 0.1), (1000 * BUCKETS + 17, 0.1)):
        first, noise = rng.uniform(0, 1, (2, count)).astype(np.float32)  # All positive: the signs must cancel that.
        second, sketch = noise - 0.3, CountSketch(count, DIGEST)
        left, right = (
            sum(sketch.of_piece(at, one[span]) for at, span in enumerate(sketch.spans)) for one in (first, second)
        )
        error = (left @ right - first @ second) / np.linalg.norm(first) / np.linalg.norm(second)
        assert abs(error) < tolerance


def test_similarity_measures_match_scipy():
    first, second = torch.randn(2, 1, 10, generator=torch.Generator().manual_seed(0))
    logs = first[0].log_softmax(0), second[0].log_softmax(0)
    expected = (
        1 - distance.cosine(*logs),
        distance.euclidean(*logs),
        distance.jensenshannon(first[0].softmax(0), second[0].softmax(0)) ** 2,
    )
    assert compare_outputs(first, second) == pytest.approx(expected, rel=1e-5)


def test_attendance_is_fishers_test_times_the_number_of_clients(incident):
    with RoundLog(incident.log) as log:
        results = attendance(log, 62, incident.rounds)
    for result in results.values():
        chance = hypergeom.sf(len(result.hits) - 1, 62, 5, result.rounds)
        assert result.p_value == pytest.approx(min(1, chance * len(results)))
    assert set(sorted(results, key=lambda client: results[client].p_value)[:3]) == incident.attackers
