from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

from flaudit.datasets import Examples
from flaudit.simulation.models.niser import Niser
from flaudit.simulation.recipes import Recipe


def model_of(items, negatives=1.0, precision=torch.float32):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return Niser(items, 16, Recipe(item_dropout=0.0, negatives=negatives), precision)


def examples(items, count=64):
    rng = np.random.default_rng(0)
    inputs = rng.integers(1, items + 1, (count, 10)) * (np.arange(10) >= rng.integers(10, size=(count, 1)))
    return Examples(inputs, rng.integers(items, size=count))


def by_the_book(model, clicks):
    """Score one session on a graph with one node for each distinct item."""
    nodes = sorted(set(clicks))
    edges = torch.zeros(len(nodes), len(nodes))
    for source, target in pairwise(clicks):
        edges[nodes.index(source), nodes.index(target)] = 1
    table = normalize(model.items.weight, dim=1)
    inward, outward = (normalize(side, p=1, dim=1) for side in (edges.T, edges))
    messages = torch.cat([inward @ model.incoming(table[nodes]), outward @ model.outgoing(table[nodes])], dim=1)
    heard, own = model.message_gates, model.state_gates
    hidden = torch.gru_cell(messages, table[nodes], heard.weight, own.weight, heard.bias, own.bias)
    states = hidden[[nodes.index(click) for click in clicks]] + model.positions.weight[: len(clicks)].flip(0)
    overall = (model.attention(torch.sigmoid(model.query(states[-1]) + model.key(states))) * states).sum(dim=0)
    return 16 * table[1:] @ normalize(model.readout(torch.cat([overall, states[-1]])), dim=0)


def test_model_follows_the_formulas_wherever_the_padding_is():
    model, inputs = model_of(5), np.random.default_rng(0).integers(6, size=(40, 10))
    inputs[0] = [0, 0, 0, 3, 0, 0, 0, 0, 0, 0]
    expected = torch.stack([by_the_book(model, [click for click in row if click]) for row in inputs.tolist()])
    torch.testing.assert_close(model(torch.from_numpy(inputs)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("precision", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_sample_of_everything_gives_the_full_softmax_and_its_gradient(precision, tolerance):
    model, batch = model_of(12, precision=precision), examples(12)
    found = model.loss(*map(torch.from_numpy, batch), np.random.default_rng(0))
    expected = cross_entropy(model(torch.from_numpy(batch.inputs)), torch.from_numpy(batch.labels))
    assert found.item() == pytest.approx(expected.item(), rel=tolerance)
    ours, theirs = (
        torch.cat([part.to_dense().flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])
        for loss in (found, expected)
    )
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_sampled_softmax_points_the_same_way_and_touches_few_rows():
    batch, rng = examples(4000), np.random.default_rng(0)

    def gradient(share):
        model = model_of(4000, share)
        loss = model.loss(*map(torch.from_numpy, batch), rng)
        return torch.autograd.grad(loss, model.items.weight)[0].to_dense()

    draws = torch.stack([gradient(0.25) for _ in range(30)])
    assert draws[0].any(dim=1).sum() < 1500
    assert torch.cosine_similarity(draws.mean(dim=0).flatten(), gradient(1.0).flatten(), dim=0) > 0.95


def test_batches_hold_each_example_once_and_little_padding():
    data = examples(9, 1000)._replace(labels=np.arange(1000))
    batches = list(map(data.take, model_of(9).epoch(data, 64, np.random.default_rng(0))))
    assert sorted(np.concatenate([batch.labels for batch in batches])) == list(range(1000))
    assert max(len(batch.labels) for batch in batches) <= 64
    assert max(np.ptp(np.count_nonzero(batch.inputs, axis=1)) for batch in batches) == 1
