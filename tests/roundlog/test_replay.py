"""What the replay must refuse, and what it must let pass, on a small federation with a quadratic loss."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from flaudit.aggregation import Aggregation, ServerOptimizer, combine
from flaudit.errors import RuleError
from flaudit.roundlog import RoundLog, State, create_log
from flaudit.roundlog.replay import Image, check_replay
from flaudit.roundlog.schema import Participant, Tensor
from flaudit.roundlog.writer import Preamble

SIZE, ROUNDS, SITES = 3000, 12, 7
UNKNOWN, MEDIAN = Aggregation(rule="unknown"), Aggregation(rule="median")
MOMENTUM, ADAM = (
    Aggregation(optimizer="momentum", momentum=0.9),
    Aggregation(optimizer="adam", momentum=0.9, learning_rate=0.02),
)
NOISY = Aggregation(noise_std=0.2)


def train(server, attack=1.0, size=SIZE, rounds=ROUNDS):
    """Return the models, and each round's updates. The first two sites multiply theirs by `attack`."""
    rng, optimizer = np.random.default_rng(0), ServerOptimizer(server, size)
    models, sent = [rng.standard_normal(size, np.float32)], []
    goals = models[0] + 0.2 * (rng.standard_normal(size) + rng.standard_normal((SITES, size)))
    rates = 0.5 * rng.random(size) ** 8
    for _ in range(rounds):
        updates = np.float32(rates * (goals - models[-1]) + 0.02 * rng.standard_normal((SITES, size)))
        updates[:2] *= attack
        aggregate = combine(server, updates, [1 / SITES] * SITES, size)
        models.append(models[-1] + optimizer.step(aggregate + server.noise_std * rng.standard_normal(size, np.float32)))
        sent.append(updates)
    return np.array(models), np.array(sent)


@pytest.fixture
def check(tmp_path):
    def checked(declared, models, sent, *, every=1, dtype="float32", is_sketched=False):
        path, size = tmp_path / f"{len(list(tmp_path.iterdir()))}.h5", models.shape[1]
        preamble = Preamble.without_module([Tensor(name="w", shape=(size,), dtype=dtype)], declared, {})
        states = [State(model, np.empty(0, np.int64)) for model in models]
        with create_log(path, preamble) as writer:
            writer.commit(0, states[0])
            for number, updates in enumerate(sent, 1):
                senders = [
                    Participant(client=f"{at}", weight=1 / len(updates), update=writer.put_update(number, at, update))
                    for at, update in enumerate(updates)
                ]
                writer.commit(number, None if number % every else states[number], senders)
        signs, wide = np.random.default_rng(1).choice(np.float32([-1, 1]), size), models.astype(np.float32)
        image = Image(
            lambda number, at: (signs * sent[number - 1, at]).reshape(-1, 1000).sum(0),
            lambda number: (signs * (wide[number] - wide[number - every])).reshape(-1, 1000).sum(0),
            lambda number: float(np.linalg.norm(wide[number])),
        )
        with RoundLog(path) as log:
            if is_sketched == "only":
                log.read = None
            return check_replay(log, image=image if is_sketched else None)

    return checked


@pytest.mark.parametrize("server", [Aggregation(), MEDIAN, Aggregation(rule="trimmed-mean", trim=0.2), ADAM])
def test_one_altered_weight_of_a_large_model_is_seen(check, server):
    models, sent = train(server, size=300_000, rounds=2)
    assert check(server, models, sent, is_sketched=True).caution is None
    models[2, 123_458] += 0.1
    with pytest.raises(RuleError, match=r"round 2.*RL-016"):
        check(server, models, sent, is_sketched=True)


def test_a_linear_rule_is_replayed_on_the_image_alone(check):
    assert len(check(MOMENTUM, *train(MOMENTUM), is_sketched="only").residuals) == ROUNDS


HONEST = {
    "mean": (Aggregation(), 1),
    "median": (MEDIAN, 1),
    "momentum": (MOMENTUM, 1),
    "adam": (ADAM, 1),
    "noise": (NOISY, 1),
    "noise-momentum": (MOMENTUM.model_copy(update={"noise_std": 0.05}), 1),
    "median-beside-enormous-flips": (MEDIAN, -1e6),
    "mean-beside-flips": (Aggregation(), -1),
    "mean-ruled-by-flips": (Aggregation(), -8),
}


@pytest.mark.parametrize("is_sketched", [False, True])
@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize(("server", "attack"), HONEST.values(), ids=HONEST)
def test_true_updates_are_never_refused(check, server, attack, every, is_sketched):
    declared = server if server.noise_std else UNKNOWN
    result = check(declared, *train(server, attack), every=every, is_sketched=is_sketched)
    assert (result.residuals, sorted(result.aligned + result.unchecked)) == ([], list(range(1, ROUNDS + 1)))
    if every == 1 or not server.noise_std:
        assert result.unchecked == []
        assert result.caution.startswith("the updates of round 1 and 11 more could not be replayed")


MISTAKES = {
    "reversed": lambda models, sent: (models, -sent),
    "full weights seem declared as deltas": lambda models, sent: (models, sent + models[:-1, None]),
    "deltas seem declared as full weights": lambda models, sent: (models, sent - models[:-1, None]),
    "shifted.*raise": lambda models, sent: (models[:-1], sent[1:]),
    "shifted.*lower": lambda models, sent: (models[1:], sent[:-1]),
}


@pytest.mark.parametrize("cause", MISTAKES)
@pytest.mark.parametrize("server", [Aggregation(), MEDIAN, MOMENTUM, ADAM])
def test_a_wrong_declaration_is_named_under_an_unknown_rule(check, server, cause):
    with pytest.raises(RuleError, match=cause):
        check(UNKNOWN, *MISTAKES[cause](*train(server)), is_sketched=True)


@pytest.mark.parametrize("cause", list(MISTAKES)[:3])
@pytest.mark.parametrize(("server", "every"), [(NOISY, 1), (Aggregation(), 4)], ids=["noise", "sparse"])
def test_a_wrong_payload_is_named_under_noise_and_between_sparse_models(check, server, every, cause):
    with pytest.raises(RuleError, match=cause):
        check(server, *MISTAKES[cause](*train(server)), every=every)


def test_updates_that_say_nothing_of_the_steps_are_left_unchecked(check):
    models, sent = train(Aggregation())
    result = check(UNKNOWN, models, np.random.default_rng(2).permuted(sent, axis=2), is_sketched=True)
    assert (result.aligned, len(result.unchecked)) == ([], ROUNDS)
    assert "neither replayed nor shown" in result.caution


@pytest.mark.parametrize(("sites", "spread"), [(80, 0.05), (20, 1e-4), (80, 1e-4)])
def test_a_sum_in_bfloat16_replays_and_still_shows_one_altered_weight(check, sites, spread):
    rng = np.random.default_rng(0)
    start = (0.1 * rng.standard_normal(SIZE)).astype(bfloat16)
    replies = (start + spread * rng.standard_normal((sites, SIZE))).astype(bfloat16)
    total = np.zeros(SIZE, bfloat16)
    for reply in replies:
        total += reply * bfloat16(3)
    models = np.stack([start, total / bfloat16(3 * sites)])
    sent = (np.float32(replies) - np.float32(start))[None]
    assert len(check(Aggregation(), models, sent, dtype="bfloat16").residuals) == 1
    models[1, 17] += bfloat16(0.2)
    with pytest.raises(RuleError, match="round 1"):
        check(Aggregation(), models, sent, dtype="bfloat16", is_sketched=True)


@pytest.mark.parametrize("server", [Aggregation(), MEDIAN, MOMENTUM, ADAM])
@pytest.mark.parametrize("saved", [np.float16, bfloat16])
def test_16_bit_checkpoints_of_a_float32_model_replay_but_not_reversed(check, server, saved):
    models, sent = train(server)
    replies, models = (sent + models[:-1, None]).astype(saved), models.astype(saved)
    sent = np.float32(replies) - np.float32(models[:-1, None])
    assert len(check(server, models, sent).residuals) == ROUNDS
    with pytest.raises(RuleError, match="RL-016"):
        check(server, models, -sent)


def test_16_bit_updates_replay_beside_float32_models(check):
    models, sent = train(Aggregation())
    sent = (np.float32((sent + models[:-1, None]).astype(bfloat16)) - models[:-1, None]).astype(bfloat16)
    assert len(check(Aggregation(), models, sent, is_sketched=True).residuals) == ROUNDS
