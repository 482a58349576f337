import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from flaudit.datasets import Dataset, Examples
from flaudit.errors import InsufficientEvidenceError
from flaudit.model.export import manifest_of
from flaudit.roundlog import Layout, RoundLog
from flaudit.simulation.cnn import Block, CnnTrainer
from flaudit.simulation.models import build_model, fastest_trainer
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation
from flaudit.simulation.training import Trainer, batches


def setting(architecture, shape):
    rng = np.random.default_rng(0)
    data = Examples(rng.random((33, *shape), np.float32), rng.integers(4, size=33))
    data.inputs[:, :, : shape[1] // 2] = 0  # A plain background makes pooling tie.
    dataset = Dataset(data, data, tuple("abcd"))
    model = build_model(architecture, dataset, 0)
    return model, Layout(manifest_of(model)), dataset


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 16, 13), (2, 9, 8)], ids=str)
@pytest.mark.parametrize("is_constrained", [False, True])
def test_written_out_gradients_are_autograds(shape, is_constrained):
    model, layout, dataset = setting("cnn", shape)
    start = layout.pack({name: tensor.numpy() for name, tensor in model.state_dict().items()})
    allowed = (np.arange(layout.size) % 3 > 0).astype(np.float32)
    options = {"momentum": 0.9, "pull": 0.5, "allowed": allowed} if is_constrained else {}
    fast, plain = fastest_trainer(model, layout), Trainer(model, layout)
    update, expected = (
        one.train(start, batches(dataset.train, 1, 16, np.random.default_rng(0)), 0.05, **options)
        for one in (fast, plain)
    )
    assert isinstance(fast, CnnTrainer)
    assert fast.mean_loss == pytest.approx(plain.mean_loss, rel=1e-5)
    inputs = np.tile(dataset.test.inputs, (3, 1, 1, 1))
    np.testing.assert_allclose(fast.logits(inputs), plain.logits(inputs), atol=1e-4)
    for span in layout.spans.values():
        assert np.linalg.norm(update[span] - expected[span]) < 1e-3 * np.linalg.norm(expected[span])


def test_a_block_is_torchs_for_any_shape():
    torch.manual_seed(0)
    for channels, height, width in [(1, 1, 1), (5, 2, 7), (1, 3, 2), (8, 14, 14), (3, 33, 5), (2, 4, 47)]:
        layer, inputs = nn.Conv2d(channels, 8, 5, padding=2), torch.randn(3, channels, height, width).requires_grad_()
        tensors, expected = [inputs, *layer.parameters()], nn.MaxPool2d(2, ceil_mode=True)(layer(inputs)).relu()
        block, passed = Block(*(one.detach().numpy() for one in tensors)), torch.randn_like(expected)
        np.testing.assert_allclose(block.outputs, expected.detach(), atol=1e-5)
        gradients = block.backward(passed.numpy(), to_inputs=True)
        for ours, theirs in zip(gradients, torch.autograd.grad(expected, tensors, passed), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)


def test_no_loop_leaves_its_arrays():
    script = """
import numpy as np
from flaudit.simulation.cnn import Block
for channels, height, width in [(1, 1, 1), (2, 3, 2), (1, 4, 6), (3, 2, 5)]:
    shapes = (1, channels, height, width), (4, channels, 5, 5), 4
    block = Block(*(np.random.default_rng(0).random(shape, np.float32) for shape in shapes))
    print(block.backward(block.outputs, to_inputs=True)[0].any())
"""
    checked = os.environ | {"NUMBA_DISABLE_JIT": "1"}  # Without the compiler, NumPy checks every index.
    done = subprocess.run([sys.executable, "-c", script], env=checked, capture_output=True)
    assert done.stdout.split() == [b"True"] * 4, done.stderr


@pytest.mark.parametrize("architecture", ["tiny", "mlp", "resnet"])
def test_other_models_keep_autograd(architecture):
    assert type(fastest_trainer(*setting(architecture, (1, 16, 16))[:2])) is Trainer


def test_divergence_is_an_error_without_warnings(tmp_path, recwarn):
    with pytest.raises(InsufficientEvidenceError, match="diverged"):
        simulate(tmp_path / "run.h5", Federation(architecture="cnn", clients=4, per_round=2, rounds=9, lr=1e30))
    assert not [one for one in recwarn if one.category is RuntimeWarning]


def test_log_does_not_depend_on_threads(tmp_path):
    federation = Federation(architecture="cnn", clients=8, per_round=5, rounds=3, examples=400)
    for threads in (1, 3):
        simulate(tmp_path / f"{threads}.h5", federation, threads=threads)
    assert (tmp_path / "1.h5").read_bytes() == (tmp_path / "3.h5").read_bytes()


def test_a_client_may_have_no_examples(tmp_path, recwarn):
    crowded = Federation(architecture="cnn", quirk="sole-holder", clients=40, per_round=40, examples=41, rounds=1)
    simulate(tmp_path / "run.h5", crowded, Attack(attack="none"))
    with RoundLog(tmp_path / "run.h5") as log:
        assert {"loss": 0.0} in [one.metrics for one in log.rounds[1].participants]
    assert not [one for one in recwarn if one.category is RuntimeWarning]


def test_a_damaged_cache_only_costs_time(tmp_path):
    (tmp_path / "loops.py").write_text(
        "import numba\nfrom flaudit.simulation.kernels import _compiled\n"
        "@_compiled(numba.int64)\ndef twice(number): return 2 * number\n"
    )
    twice = runpy.run_path(str(tmp_path / "loops.py"))["twice"]
    (index,) = Path(twice.stats.cache_path).glob("*twice*.nbi")
    index.write_bytes(b"")
    assert runpy.run_path(str(tmp_path / "loops.py"))["twice"](4) == 8
    assert index.read_bytes()
