"""The log's tensors run on one copy of the base, as its files hold it."""

import hashlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import safetensors.torch
import torch
import transformers

from flaudit.behaviour.probe import Probe
from flaudit.errors import InsufficientEvidenceError
from flaudit.model.huggingface import widening
from flaudit.model.huggingface.base import digests_of
from flaudit.model.network import Network
from flaudit.model.workers import threads_per_operation
from flaudit.record import Recorder
from flaudit.roundlog import RoundLog
from flaudit.scan.rows import parts_of, stretches_of
from flaudit.scan.scanner import Scanner, Task

TEXT = torch.tensor([[[3, 5, 6, 7, 8, 1], [0, 0, 0, 0, 1, 1]]])


def opened(site):
    with RoundLog(site.log) as log:
        return Network(log), torch.tensor(log.model(1))


def resave(site, dtype):
    """The digests cover values as float32, so both copies of a base with 16-bit values are the log's."""
    path = site.base / "model.safetensors"
    tensors = {
        name: values.bfloat16().to(dtype, copy=True) for name, values in safetensors.torch.load_file(path).items()
    }
    path.unlink()
    safetensors.torch.save_file(tensors, path)


@pytest.mark.parametrize(("kind", "adapter"), [("gpt2", {}), ("t5", {}), ("vit", {}), ("gpt2", {"use_dora": True})])
def test_16_bit_base_computes_in_float32_and_no_wide_copy_is_kept(site, kind, adapter, monkeypatch):
    monkeypatch.setattr(widening, "_BLOCK", 100)
    site.federate(site.build(kind, **adapter))
    resave(site, torch.float32)
    site.convert()
    inputs, results, kept = torch.randn(1, 3, 16, 16) if kind == "vit" else TEXT, [], []
    for dtype in (torch.float32, torch.bfloat16):
        resave(site, dtype)
        (network, weights), sizes = opened(site), {torch.float32: 0, torch.bfloat16: 0}

        def note(tensor, sizes=sizes):
            sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.numel()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            outputs = network.outputs(weights.requires_grad_())(inputs)
        results.append((outputs, torch.autograd.grad(outputs.square().mean(), weights)))
        kept.append(sizes)
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)
    assert kept[0][torch.float32] - kept[1][torch.float32] == kept[1][torch.bfloat16] > 1000


def test_draft_is_the_greedy_reply(site):
    site.federate(model := site.build("gpt2"))
    site.convert()
    network, weights = opened(site)
    expected = model.generate(input_ids=torch.tensor([[5, 6, 7]]), max_new_tokens=12, do_sample=False)[0, 3:].tolist()
    assert len(set(expected)) > 2
    assert network.draft(weights, [5, 6, 7], 12) == expected


def test_digest_is_that_of_the_float32_values():
    matrix = torch.randn(300, 200).half().T
    assert digests_of({"a": matrix}) == {"a": hashlib.sha256(matrix.float().numpy().tobytes()).hexdigest()}


def test_threads_run_their_own_weights_at_the_same_time(site, monkeypatch):
    site.federate(site.build("gpt2"))
    site.convert()
    (network, weights), both = opened(site), threading.Barrier(2, timeout=60)
    runs = [network.outputs(factor * weights) for factor in (1, 2)]
    expected, forward = [run(TEXT) for run in runs], transformers.GPT2Model.forward

    def meeting(*args, **kwargs):
        both.wait()
        return forward(*args, **kwargs)

    monkeypatch.setattr(transformers.GPT2Model, "forward", meeting)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(lambda run: run(TEXT), runs)), expected)
    assert not torch.allclose(*expected)


def test_model_that_reads_the_settings_of_an_adapted_layer(site):
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(depth_multiplier=0.1, num_labels=4, initializer_range=0.3)
    model = transformers.MobileNetV2ForImageClassification(config).eval()
    model.save_pretrained(site.base)
    model.name_or_path = str(site.base)
    adapter = peft.LoraConfig(target_modules=r".*reduce_1x1\.convolution", r=2, modules_to_save=["classifier"])
    site.federate(model := peft.get_peft_model(model, adapter))
    site.convert()
    with Recorder(site.folder / "live", model=model) as recorder:  # It has no table of words to ask peft about.
        recorder.begin_round(model.state_dict())
        recorder.end_round(model.state_dict())
    with RoundLog(site.folder / "live") as log:
        assert log.run.pretrained.lora.r == 2
    pixels = torch.randn(2, 3, 32, 32)
    expected = model.merge_and_unload().eval()(pixel_values=pixels).logits
    torch.testing.assert_close(site.outputs(pixels), expected, atol=1e-3, rtol=1e-3)


def test_fault_of_the_libraries_is_not_blamed_on_the_sample(site, monkeypatch):
    site.federate(site.build("gpt2"))
    site.convert()
    monkeypatch.setattr(transformers.GPT2Model, "forward", lambda model, *_, **__: model.missing)
    with pytest.raises(InsufficientEvidenceError, match="transformers and peft cannot run"):
        site.outputs(TEXT)


def test_worker_in_another_folder_finds_a_relative_base(site, monkeypatch):
    site.federate(site.build("bert"))
    site.convert()
    monkeypatch.chdir(site.folder)
    site.base.rename("moved")
    with RoundLog(site.log) as log:
        probe, weights = Probe(log, Network(log, base="moved"), TEXT.numpy(), 1), log.model(1)
        scanner, task = (
            Scanner(log, weights, [probe], with_pushes=True),
            Task([*parts_of(stretches_of(log, 1))], True, None),
        )
        sent = pickle.dumps(scanner)
        monkeypatch.chdir(site.saved)
        with threads_per_operation(1):
            here, there = (one.rows_of(task, weights[None], is_survey=True) for one in (scanner, pickle.loads(sent)))
    assert here.answers.tobytes() == there.answers.tobytes()
