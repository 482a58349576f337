import copy

import numpy as np
import pytest
import torch

from flaudit.datasets import Dataset, Examples
from flaudit.model.export import manifest_of
from flaudit.roundlog import Layout
from flaudit.simulation.models import build_model
from flaudit.simulation.models.classifiers import Classifier
from flaudit.simulation.settings import Federation
from flaudit.simulation.training import Client, Replica

LR = 0.05


def client_and_model(architecture, momentum=0.0):
    rng = np.random.default_rng(0)
    data = Examples(rng.random((33, 2, 12, 12), np.float32), rng.integers(4, size=33))
    model = build_model(architecture, Dataset(data, data, tuple("abcd")), 0)
    replica = Replica(model, Layout(manifest_of(model)), torch.device("cpu"))
    return Client(Federation(lr=LR, momentum=momentum, batch_size=16), 1, 0, data, replica.state(), replica), model


@pytest.mark.parametrize("architecture", ["mlp", "cnn", "resnet"])
@pytest.mark.parametrize(("momentum", "proximal"), [(0.0, 0.0), (0.9, 0.0), (0.0, 2.0)])
def test_update_is_that_of_torchs_sgd_on_the_penalised_loss(architecture, momentum, proximal):
    client, start = client_and_model(architecture, momentum)
    batches, model, losses = list(client.batches(1)), copy.deepcopy(start), []
    optimizer = torch.optim.SGD(model.parameters(), LR, momentum)
    for inputs, labels in batches:
        losses.append(torch.nn.functional.cross_entropy(model(torch.from_numpy(inputs)), torch.from_numpy(labels)))
        pairs = zip(model.parameters(), start.parameters(), strict=True)
        optimizer.zero_grad()
        (losses[-1] + proximal / 2 * sum((now - before).square().sum() for now, before in pairs)).backward()
        optimizer.step()
    layout = Layout(manifest_of(model))
    after, before = (layout.pack({k: v.numpy() for k, v in net.state_dict().items()}).values for net in (model, start))
    for _ in range(2):  # Nothing of one training is left in the next.
        update = client.train(batches, proximal=proximal)
        assert np.linalg.norm(update - (after - before)) < 1e-3 * np.linalg.norm(after - before)
        assert client.mean_loss == pytest.approx(np.mean([loss.item() for loss in losses]), rel=1e-4)


def test_mask_holds_parameters_still_and_a_boost_spares_the_buffers():
    client, _ = client_and_model("resnet", momentum=0.9)
    allowed = np.arange(client.parameters.stop) % 3 > 0
    update = client.train(client.batches(1), allowed=allowed.astype(np.float32))
    assert not update[client.parameters][~allowed].any()
    assert np.mean(update[client.parameters][allowed] != 0) > 0.5
    boosted, count = client.scaled(update.copy(), 3), client.parameters.stop
    np.testing.assert_array_equal(boosted, np.concatenate([3 * update[:count], update[count:]]))


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_transposed_wide_layer_trains_as_it_does_in_plain_torch(optimizer):
    from transformers.pytorch_utils import Conv1D

    rng, model = np.random.default_rng(0), Classifier(Conv1D(256, 512))
    data = Examples(rng.standard_normal((8, 512), np.float32), rng.integers(256, size=8))
    replica, before = Replica(model, Layout(manifest_of(model)), torch.device("cpu")), model[0].weight.detach().clone()
    update = Client(Federation(optimizer=optimizer, lr=LR), 1, 0, data, replica.state(), replica).train([data])
    torch.nn.functional.cross_entropy(model(torch.from_numpy(data.inputs)), torch.from_numpy(data.labels)).backward()
    {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[optimizer](model.parameters(), LR).step()
    expected = (model[0].weight.detach() - before).flatten().numpy()
    assert np.linalg.norm(update[: len(expected)] - expected) < 1e-3 * np.linalg.norm(expected)
