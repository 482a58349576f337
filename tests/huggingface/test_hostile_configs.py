"""Each field by which a configuration can import or download code. The fixture `_offline` watches the network."""

import builtins
import json

import pytest
import torch

from flaudit.errors import InsufficientEvidenceError, InvalidInputError
from flaudit.inspection.summary import info
from flaudit.model.huggingface.architecture import Architecture
from flaudit.roundlog import RoundLog
from flaudit.roundlog.schema import Pretrained

IDS = torch.tensor([[5, 6, 7]])
CODE = {"AutoConfig": "planted.Config", "AutoModelForCausalLM": "planted.Model", "AutoTokenizer": ["planted.T", None]}
IGNORED = {
    "auto_map": CODE,
    "custom_pipelines": {"x": {"impl": "planted.Pipeline"}},
    "attn_implementation": "kernels-community/flash-attn2",
    "_attn_implementation": "flash_attention_2",
    "_attn_implementation_internal": "kernels-community/flash-attn2",
    "experts_implementation": "deepgemm",
    "quantization_config": {"quant_method": "eetq"},
    "transformers_weights": "planted.py",
    "fusion_config": {"x": True},
    "_name_or_path": "maker/planted",
    "__class__": "planted",
}


def edit(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


@pytest.fixture(autouse=True)
def _nothing_planted_runs(site, monkeypatch):
    marker = site.folder / "ran"
    for folder in (site.saved / "global_0", site.saved / "global_0/custom_generate"):
        folder.mkdir(parents=True)
        for name in ("planted.py", "generate.py", "megatron.py"):
            (folder / name).write_text(f"open({str(marker)!r}, 'w')")
    monkeypatch.syspath_prepend(site.saved / "global_0")
    monkeypatch.setattr(builtins, "input", lambda *_: marker.touch())
    yield
    assert not marker.exists()


def test_fields_that_name_code_reach_neither_the_log_nor_the_library(site):
    model = site.build("gpt2", lora=False)
    site.federate(model)
    edit(site.saved / "global_0/config.json", **IGNORED)
    edit(site.saved / "global_0/tokenizer_config.json", auto_map=CODE, chat_template="{{ 1 / 0 }}")
    site.convert()
    torch.testing.assert_close(site.outputs(IDS)[0, 0], model(IDS).logits[0, -1].detach(), atol=1e-4, rtol=1e-4)
    with RoundLog(site.log) as log:
        described = log.run.pretrained
    assert described.config.keys().isdisjoint(IGNORED)
    built = Architecture(Pretrained(head="causal-lm", config=described.config | IGNORED)).module.config
    assert built._attn_implementation == "eager"
    assert vars(built).keys().isdisjoint({"auto_map", "custom_pipelines", "quantization_config", "fusion_config"})


@pytest.mark.parametrize("kind", ["rwkv", "mra", "yoso", ["gpt2"]], ids=str)
def test_model_types_that_fetch_kernels_are_not_built(kind):
    with pytest.raises(InsufficientEvidenceError, match="model type"):
        Architecture(Pretrained(head="causal-lm", config={"model_type": kind}))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"architecture": "hf-hub:maker/planted"}, "plain name"),
        ({"architecture": "resnet18", "model_args": {"checkpoint_path": "planted.pt"}}, "model_args"),
    ],
)
def test_timm_gets_nothing_that_names_a_file(fields, cause):
    with pytest.raises(InsufficientEvidenceError, match=cause):
        Architecture(Pretrained(head="image-classification", config={"model_type": "timm_wrapper"} | fields))


@pytest.mark.parametrize("field", ["n_layer", "num_hidden_layers", "num_labels", "n_positions"])
def test_enormous_sizes_are_refused(field):
    with pytest.raises(InvalidInputError, match="above the limit"):
        Architecture(Pretrained(head="causal-lm", config={"model_type": "gpt2", field: 10**9}))


def test_adapter_fields(site):
    site.federate(site.build("gpt2"))
    path = site.saved / "global_0/adapter_config.json"
    usual = path.read_text()
    mapping = {"parent_library": "planted", "base_model_class": "Model"}
    edit(path, auto_mapping=mapping, megatron_core="planted", target_modules="(.*)*(.*)*x")
    site.convert()
    assert site.outputs(IDS).shape == (1, 1, 32)
    for fields, cause in [
        ({"megatron_config": {"x": 1}, "megatron_core": "megatron"}, "megatron_config"),
        ({"peft_type": "PROMPT_TUNING", "tokenizer_name_or_path": "maker/planted"}, "PROMPT_TUNING"),
        ({"init_lora_weights": "pissa"}, "changed its base"),
    ]:
        path.write_text(json.dumps(json.loads(usual) | fields))
        site.convert()
        assert cause in info(site.log).why_no_architecture
        with pytest.raises(InsufficientEvidenceError, match=cause):
            site.convert(base=str(site.base))
    for fields, cause in [
        ({"alpha_pattern": {"(.*)*(.*)*x": 2}}, "malformed"),
        ({"base_model_name_or_path": "x; planted"}, "pass the base's folder"),
    ]:
        path.write_text(json.dumps(json.loads(usual) | fields))
        with pytest.raises((InvalidInputError, InsufficientEvidenceError), match=cause):
            site.convert()
    path.write_text(usual)
    edit(site.base / "config.json", quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(InsufficientEvidenceError, match="quantised"):
        site.convert()


def test_pickle_in_a_base_is_not_run(site):
    class Planted:
        def __reduce__(self):
            return open, (str(site.folder / "ran"), "w")

    site.federate(site.build("gpt2"))
    (site.base / "model.safetensors").unlink()
    torch.save({"wte.weight": Planted()}, site.base / "pytorch_model.bin")
    with pytest.raises(InvalidInputError, match="never runs a pickle"):
        site.convert()
