import numpy as np
import pytest

from flaudit.aggregation import Aggregation, ServerOptimizer, combine, krum_scores

UPDATES = np.float32([[1], [100], [2], [7], [0], [4]])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (Aggregation(), 25.5),
        (Aggregation(rule="median"), 3),
        (Aggregation(rule="trimmed-mean", trim=0.2), 3.5),
    ],
)
def test_rules(settings, expected):
    assert combine(settings, iter(UPDATES), [0.5, 0.25, 0, 0, 0, 0], 1).tolist() == [expected]
    assert combine(settings, [], [], 1).tolist() == [0]


@pytest.mark.parametrize("optimizer", ["sgd", "momentum"])
def test_lasting_gain_is_what_the_optimizer_applies(optimizer):
    settings = Aggregation(optimizer=optimizer, momentum=0.9, learning_rate=0.5)
    server = ServerOptimizer(settings, 1)
    applied = np.cumsum([server.step(np.float32([aggregate])) for aggregate in (1, 0, 0, 0)])
    assert applied == pytest.approx([settings.lasting_gain(later) for later in range(4)])


def test_adam_has_no_bias_correction():
    settings = Aggregation(optimizer="adam", momentum=0.5, second_momentum=0.75, epsilon=1)
    assert ServerOptimizer(settings, 1).step(np.float32([4])) == pytest.approx([2 / 3])


def test_krum_sums_the_nearest_squared_distances():
    assert krum_scores(np.float64(UPDATES @ UPDATES.T), 2).tolist() == [2, 93**2 + 96**2, 5, 34, 5, 13]


@pytest.mark.parametrize("count", [*range(1, 20), 33, 64, 65])
def test_order_statistics_match_a_plain_sort_also_beside_nan(count):
    updates = np.random.default_rng(count).standard_normal((count, 5000), np.float32)
    updates[0, ::3] = np.nan
    expected = np.sort(updates, axis=0)[count // 4 : count - count // 4].mean(axis=0)
    found = combine(Aggregation(rule="trimmed-mean", trim=0.25), updates, [1] * count, 5000)
    np.testing.assert_array_equal(found, expected)
