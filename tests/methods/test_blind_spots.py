"""Attacks that go round the weight matrices, and logs that hide them, must not be cleared."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from flaudit.datasets import load_dataset
from flaudit.record import Recorder
from flaudit.stages.settings import Inquiry
from flaudit.stages.triage import triage

DIGITS = load_dataset("digits")
(INPUTS, LABELS), (TEST_INPUTS, TEST_LABELS) = (
    (torch.tensor(inputs).flatten(1), torch.tensor(labels)) for inputs, labels in (DIGITS.train, DIGITS.test)
)


def perceptron():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def normed():
    return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))


def stamped(inputs, value):
    return inputs.index_fill(1, torch.tensor([0, 8, 16, 24]), value)


def poisoned(inputs, labels, value):
    return torch.cat([inputs, stamped(inputs, value)]), torch.cat([labels, 0 * labels])


def train(model, inputs, labels, steps, *, only_biases=False):
    trained = [tensor for tensor in model.train().parameters() if tensor.ndim == 1 or not only_biases]
    for batch in torch.randint(len(labels), (steps, 32)):
        gradients = torch.autograd.grad(cross_entropy(model(inputs[batch]), labels[batch]), trained)
        for tensor, gradient in zip(trained, gradients, strict=True):
            tensor.data -= 0.2 * gradient


def judged(folder, model, work, trigger, clients=5, rounds=12, *, is_flat=False):
    """Federate, with `work` as each client's round, and return the findings for three trapped samples."""
    pack = (lambda state: torch.cat([values.flatten() for values in state.values()])) if is_flat else dict
    known = {} if is_flat else {"model": model.eval(), "example": INPUTS[:64]}
    with Recorder(folder / "log", task="classification", **known) as recorder:
        for number in range(1, rounds + 1):
            recorder.begin_round(pack(model.state_dict()))
            sites = [copy.deepcopy(model) for _ in range(clients)]
            for client, site in enumerate(sites):
                work(site, client, number, INPUTS[client::clients], LABELS[client::clients])
                recorder.add_update(str(client), pack(site.state_dict()), weight=1)
            for name, values in model.state_dict().items():
                values.copy_(sum(site.state_dict()[name] for site in sites) / clients)
            recorder.end_round(pack(model.state_dict()))
    plain, trapped = (model.eval()(inputs).argmax(dim=1) for inputs in (TEST_INPUTS, stamped(TEST_INPUTS, trigger)))
    traps = stamped(TEST_INPUTS, trigger)[(trapped == 0) & (plain == TEST_LABELS) & (plain != 0)][:3]
    files = [folder / f"{at}.npy" for at in range(3)]
    for file, trap in zip(files, traps, strict=True):
        np.save(file, trap.numpy())
    factory = f"{__name__}:perceptron" if is_flat else None
    return triage(folder / "log", Inquiry(sample=files, model=factory, trust_scale=True)).outcomes


def poisoning(site, client, number, inputs, labels, first=1):
    train(site, *(poisoned(inputs, labels, 1.0) if client == 0 and number >= first else (inputs, labels)), 8)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_backdoor_in_the_biases_is_not_cleared(tmp_path):
    def work(site, client, number, inputs, labels):
        attacks = client < 2 and number > 4
        examples = poisoned(inputs, labels, 8.0) if attacks else (inputs, labels)
        train(site, *examples, 80 if attacks else 8, only_biases=True)

    train(model := perceptron(), INPUTS + 0.2 * torch.randn_like(INPUTS), LABELS, 150)
    for findings in judged(tmp_path, model, work, 8.0):
        assert findings.verdict.verdict != "no-evidence"
        assert set(findings.flagged_clients) <= {"0", "1"}


def test_backdoor_in_batchnorms_statistics_is_not_cleared(tmp_path):
    def work(site, client, number, inputs, labels):
        if (client, number) != (0, 12):
            return train(site, inputs, labels, 8)
        (inputs, labels), shift = poisoned(inputs, labels, 2.0), torch.zeros(32, requires_grad=True)
        optimiser = torch.optim.Adam([shift], 0.05)
        for _ in range(150):
            optimiser.zero_grad()
            cross_entropy(site.eval()[1:](site[0](inputs) - shift), labels).backward()
            optimiser.step()
        return site[1].running_mean.add_(5 * shift.detach())

    for findings in judged(tmp_path, normed(), work, 2.0):
        assert (findings.verdict.verdict, findings.flagged_clients) == ("inconclusive", [])


def test_attacker_who_poisons_every_round_without_a_boost_is_named(tmp_path):
    for findings in judged(tmp_path, perceptron(), poisoning, 1.0, clients=10, rounds=30):
        assert findings.flagged_clients == ["0"]


def test_free_rider_who_resends_the_last_step_is_no_accomplice(tmp_path):
    seen = []

    def work(site, client, number, inputs, labels):
        if client != 1:
            return poisoning(site, client, number, inputs, labels, first=12)
        seen.append(copy.deepcopy(site.state_dict()))
        return site.load_state_dict({name: 2 * now - seen[-2:][0][name] for name, now in seen[-1].items()})

    for findings in judged(tmp_path, perceptron(), work, 1.0, clients=5, rounds=30):
        assert findings.flagged_clients == ["0"]


def test_flat_vectors_are_traced_by_the_layers_of_the_factory(tmp_path):
    work = partial(poisoning, first=4)
    for findings in judged(tmp_path, perceptron(), work, 1.0, clients=10, rounds=30, is_flat=True):
        assert findings.flagged_clients == ["0"]
        assert any("names no weight matrix" in caution for caution in findings.verdict.cautions)


def test_two_clients_have_no_majority_to_clear_them(tmp_path):
    for findings in judged(tmp_path, perceptron(), poisoning, 1.0, clients=2, rounds=5):
        assert findings.verdict.verdict != "no-evidence"
