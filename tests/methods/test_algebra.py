import numpy as np
import pytest
import torch
from scipy.spatial import distance
from scipy.stats import hypergeom

from flaudit.behaviour.classification import compare_logits
from flaudit.methods.influence.attendance import attendance_p_values
from flaudit.methods.influence.statistic import quantile_by, standardised, strongest_sums
from flaudit.roundlog import RoundLog
from flaudit.roundlog.attendance import Attendance, attendance_of
from flaudit.scan.sketch import BUCKETS, CountSketch

DIGEST = "sha256:" + "ab" * 32


def test_quantiles_by_group_match_numpy():
    rng = np.random.default_rng(0)
    values, groups = rng.normal(size=200), np.append(rng.integers(12, size=199), 12)
    for share in (0.25, 1.0):
        expected = [np.quantile(values[groups == group], share) for group in range(13)]
        np.testing.assert_allclose(quantile_by(values, groups, share), expected)


def test_a_senders_sum_takes_as_many_of_its_highest_values_as_help_up_to_four():
    values, senders = np.array([9, 1, 4, 4, 4, 4, 4, -2, 3, 3.0]), np.array([0, 0, 1, 1, 1, 1, 1, 2, 3, 3])
    np.testing.assert_allclose(strongest_sums(values, senders), [9, 8, 0, 6 / 2**0.5])


def test_scale_comes_from_the_lower_tail_whatever_attackers_add():
    values = 3 + 2 * np.random.default_rng(0).normal(size=20_000)
    attacked = np.where(values > 3.5, 1000, values)
    assert standardised(np.array([7.0]), attacked) == pytest.approx(2, abs=0.05)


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
    assert compare_logits(first, second)[:, 0].tolist() == pytest.approx(expected, rel=1e-5)


def test_attendance_is_fishers_test_times_the_number_of_clients(incident):
    with RoundLog(incident.log) as log:
        attendance = attendance_of(log)
    p_values = attendance_p_values(attendance, incident.rounds, range(63))
    for client, rounds in attendance.aggregated.items():
        active = range(rounds[0], rounds[-1] + 1)
        hits, shots = (len(set(among) & set(incident.rounds)) for among in (rounds, active))
        chance = hypergeom.sf(hits - 1, len(active), shots, len(rounds))
        assert p_values.get(client, 1) == pytest.approx(min(1, chance * len(attendance.aggregated)))
    assert set(sorted(p_values, key=p_values.get)[:3]) == incident.attackers


def test_attendance_counts_an_interval_once_and_spares_a_client_who_joined_for_a_while():
    attack, aggregated = range(36, 51), {"guest": list(range(36, 51)), "regular": [1, *range(36, 51), 60]}
    p_values = attendance_p_values(
        Attendance(aggregated=aggregated, rounds=list(range(1, 61))), attack, range(0, 61, 5)
    )
    assert p_values == pytest.approx({"guest": 1, "regular": 2 * hypergeom.sf(2, 12, 3, 5)})
