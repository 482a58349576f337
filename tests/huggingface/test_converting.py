"""Folders as transformers and peft save them give logs that answer as the live model does."""

import json
import shutil

import huggingface_hub.constants
import numpy as np
import peft
import pytest
import safetensors.torch
import tokenizers
import torch

from flaudit.errors import InsufficientEvidenceError, InvalidInputError, UsageError
from flaudit.inspection.summary import info
from flaudit.inspection.validation import validate
from flaudit.model.samples import load_samples
from flaudit.record import Recorder
from flaudit.roundlog import RoundLog

IDS = torch.tensor([[3, 9, 8, 7, 1, 0, 0], [3, 5, 6, 7, 8, 9, 1]])


def assert_same_answers(site, model, **options):
    with torch.no_grad():
        if model.config.model_type == "vit":
            inputs = torch.randn(2, 3, 16, 16)
            expected = model(pixel_values=inputs).logits
        elif model.config.model_type == "bert":
            inputs, expected = IDS, model(input_ids=IDS, attention_mask=IDS != 0).logits
            assert not torch.allclose(expected, model(input_ids=IDS).logits, atol=1e-3)
        else:
            inputs = torch.stack([IDS[1:], torch.tensor([[0, 0, 0, 0, 1, 1, 1]])], dim=1)
            if model.config.is_encoder_decoder:
                expected = model(input_ids=IDS[1:, :4], labels=IDS[1:, 4:].clone()).logits
            else:
                expected = model(input_ids=IDS[1:]).logits[:, 3:-1]
    torch.testing.assert_close(site.outputs(inputs, **options), expected, atol=1e-4, rtol=1e-4)


def edit(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize("lora", [True, False], ids=["lora", "full"])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "t5", "vit"])
def test_saved_folders_need_no_options(site, kind, lora):
    model = site.build(kind, lora=lora)
    site.federate(model)
    site.convert()
    assert_same_answers(site, model)
    assert (len(validate(site.log).residuals), info(site.log).has_architecture) == (1, True)
    with RoundLog(site.log) as log:
        assert log.layout.size == sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        assert (log.frozen(), log.run.pretrained.base is not None) == ({}, lora)
        assert log.run.task == ("generation" if kind in ("gpt2", "t5") else None)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "adapter",
    [
        {"use_rslora": True, "rank_pattern": {"c_fc": 2}, "alpha_pattern": {"c_attn": 3}},
        {"use_dora": True, "bias": "all"},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["wte"]},
        {"target_modules": ["wte", "c_attn"]},
    ],
    ids=str,
)
def test_kinds_of_lora(site, adapter):
    model = site.build("gpt2", **adapter)
    site.federate(model)
    site.convert()
    assert_same_answers(site, model)
    assert info(site.log).parameters == model.get_nb_trainable_parameters()[0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "adapter",
    [{"modules_to_save": ["wte", "lm_head"]}, {"modules_to_save": ["wte"], "ensure_weight_tying": True}],
    ids=str,
)
def test_added_tokens_are_trained_and_need_the_clients_tokenizer(site, adapter):
    model = site.build("gpt2", lora=False)
    model.resize_token_embeddings(33, mean_resizing=False)
    site.federate(model := peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **adapter)).eval())
    site.convert()
    assert_same_answers(site, model)
    (sample := site.folder / "x.txt").write_text("a <tool>")
    with RoundLog(site.log) as log, pytest.raises(InsufficientEvidenceError, match="tokens that they added"):
        load_samples(sample, log.run)
    tokenizer = tokenizers.Tokenizer.from_file(str(site.base / "tokenizer.json"))
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save(str(site.saved / "global_0/tokenizer.json"))
    site.convert()
    with RoundLog(site.log) as log:
        assert load_samples(sample, log.run)[0, 0].tolist() == [4, 32]


@pytest.mark.parametrize(("kind", "lora"), [("bert", True), ("bert", False), ("gpt2", False)])
def test_lists_without_names_as_flower_saves_them(site, kind, lora):
    model = site.build(kind, lora=lora)

    def save(path, start=0):
        state = peft.get_peft_model_state_dict(model) if lora else dict(model.named_parameters())
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, *[values.detach() for values in state.values()][start:])

    site.federate(model, save=save)
    model.config.architectures = None
    (model.peft_config["default"] if lora else model.config).save_pretrained(site.saved)
    options = {"global_": "global_{round}.npz", "client": "round_{round}/{client}.npz"}
    site.convert(**options, task="classification" if kind == "bert" else "generation")
    assert_same_answers(site, model)
    save(site.saved / "global_0", start=1)
    with pytest.raises(InvalidInputError, match="have no names"):
        site.convert(**options, task="classification" if kind == "bert" else "generation")


def test_refusals_say_what_to_change(site, monkeypatch):
    site.federate(site.build("gpt2"))
    monkeypatch.chdir(site.folder)
    with pytest.raises(InsufficientEvidenceError, match="cache; pass the base's folder"):
        site.convert(base="saved/global_1")
    edit(site.saved / "global_0/adapter_config.json", peft_type="IA3")
    site.convert()
    with RoundLog(site.log) as log, pytest.raises(InvalidInputError, match="peft_type is 'IA3'"):
        load_samples(site.folder / "x.txt", log.run)
    (site.saved / "global_0").rename("named")
    shutil.copytree("named", site.saved / "global_0/named")
    with pytest.raises(InvalidInputError, match="end the template with /named"):
        site.convert()


def test_adapter_that_transformers_itself_saved_has_the_head_of_its_base(site):
    model = site.build("gpt2", lora=False)
    model.add_adapter(peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
    site.federate(model.eval())
    site.convert()
    assert_same_answers(site, model)


def test_base_states_the_task_only_of_a_head_that_was_not_trained(site):
    stated = {"problem_type": "multi_label_classification", "id2label": dict(enumerate("wxyz"))}
    for is_trained in (True, False):
        model = site.build("vit", lora=is_trained, config=stated)
        site.federate(model if is_trained else peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])))
        site.convert()
        with RoundLog(site.log) as log:
            assert (log.run.task, log.run.class_names) == ((None, None) if is_trained else ("multi-label", (*"wxyz",)))


def test_whole_live_states_under_a_prefix(site):
    model = site.build("bert")

    def save(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({"model": {f"model.{name}": values for name, values in model.state_dict().items()}}, path)

    site.federate(model, save=save)
    with pytest.raises(InvalidInputError, match=r"adapter_config.json"):
        site.convert(base=str(site.base), task="classification")
    model.peft_config["default"].save_pretrained(site.saved)
    site.convert()
    assert_same_answers(site, model)
    assert info(site.log).parameters == model.get_nb_trainable_parameters()[0]
    model.base_model.model.bert.pooler.dense.bias.data += 1
    save(site.saved / "global_1")
    with pytest.raises(InvalidInputError, match=r"pooler.dense.bias' has changed"):
        site.convert()


def test_base_is_known_by_its_values_wherever_it_lies(site):
    model = site.build("bert")
    site.federate(model)
    site.convert()
    moved = site.base.rename(site.folder / "moved")
    with pytest.raises(InsufficientEvidenceError, match="pass the base's folder as --base"):
        site.outputs(IDS)
    weights = safetensors.torch.load_file(moved / "model.safetensors")
    torch.save(weights, moved / "pytorch_model.bin")
    (moved / "model.safetensors").unlink()
    assert_same_answers(site, model, base=str(moved))
    site.build("bert", seed=1)
    with pytest.raises(InvalidInputError, match=r"not the base that the log was made with.*SHA-256"):
        site.outputs(IDS)


def test_base_is_looked_up_in_the_cache_and_never_downloaded(site, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(site.folder / "hub"))
    model = site.build("gpt2")
    site.federate(model)
    edit(site.saved / "global_0/adapter_config.json", base_model_name_or_path="maker/tiny")
    with pytest.raises(InsufficientEvidenceError, match="hf download maker/tiny"):
        site.convert()
    cached = site.folder / "hub/models--maker--tiny"
    shutil.move(site.base, cached / "snapshots" / ("c" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("c" * 40)
    site.convert()
    (cached / "refs/main").write_text("d" * 40)
    assert_same_answers(site, model)


def test_what_cannot_be_the_trained_model_is_refused(site):
    site.federate(site.build("bert"))
    with pytest.raises(InvalidInputError, match="--task is generation"):
        site.convert(task="generation")
    edit(site.saved / "global_1/adapter_config.json", lora_alpha=1)
    with pytest.raises(InvalidInputError, match="differs from that of the first"):
        site.convert()
    weights = safetensors.torch.load_file(site.base / "model.safetensors")
    safetensors.torch.save_file(
        {k: v for k, v in weights.items() if "pooler" not in k}, site.base / "model.safetensors"
    )
    with pytest.raises(InsufficientEvidenceError, match=r"pooler.* is neither in the checkpoints nor"):
        site.convert()
    site.build("bert", config={"hidden_size": 8})
    with pytest.raises(InvalidInputError, match="not the one that was trained"):
        site.convert()
    edit(site.saved / "global_0/adapter_config.json", task_type=None)
    with pytest.raises(UsageError, match="pass --task"):
        site.convert()


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"architectures": ["MyBertForSequenceClassification"]}, "MyBert"), (None, None)],
    ids=["subclass", "settings"],
)
def test_other_configurations_give_a_log_without_an_architecture(site, config, cause):
    site.federate(site.build("bert", lora=False))
    path = site.saved / "global_0/config.json"
    edit(path, **config) if config else path.write_text('{"model_type": "resnet", "lr": 0.1}')
    site.convert()
    summary = info(site.log)
    assert not summary.has_architecture
    assert cause in summary.why_no_architecture if cause else summary.why_no_architecture is None


def test_labels_and_task_come_from_the_models_own_configuration(site):
    config = {"id2label": dict(enumerate("wxyz")), "problem_type": "multi_label_classification"}
    site.federate(site.build("bert", lora=False, config=config))
    site.convert()
    with RoundLog(site.log) as log:
        assert (log.run.task, log.run.class_names) == ("multi-label", tuple("wxyz"))


@pytest.mark.parametrize("form", ["saved", "list", "whole"])
@pytest.mark.parametrize("has_files", [True, False])
def test_recorder_takes_a_peft_model(site, form, has_files, caplog):
    model, site.log = site.build("bert"), site.folder / "log"
    if not has_files:
        shutil.rmtree(site.base)

    def state():
        named = (
            model.state_dict()
            if form == "whole"
            else peft.get_peft_model_state_dict(model, None, "default", False, False)
        )
        return [*named.values()] if form == "list" else named

    with Recorder(site.log, model=model) as recorder:
        for _ in range(2):
            recorder.begin_round(state())
            for parameter in model.parameters():
                parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
            recorder.add_update("a", state())
            recorder.end_round(state())
    assert (len(validate(site.log).residuals), [r.message for r in caplog.records if "flaudit" in r.name]) == (2, [])
    assert_same_answers(site, model)
    with RoundLog(site.log) as log:
        assert (log.layout.size, bool(log.frozen())) == (model.get_nb_trainable_parameters()[0], not has_files)


def test_nvflare_component_takes_a_peft_model(site, monkeypatch):
    from nvflare.apis.dxo import DXO, DataKind
    from nvflare.apis.event_type import EventType
    from nvflare.apis.fl_constant import ReservedKey
    from nvflare.apis.fl_context import FLContext
    from nvflare.app_common.app_constant import AppConstants
    from nvflare.app_common.app_event_type import AppEventType

    from flaudit.record.nvflare import RoundRecorder

    model, site.log, context = site.build("gpt2"), site.folder / "log", FLContext()
    monkeypatch.setattr("flaudit.model.factory.build_module", lambda _: model)
    adapter = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    task = DXO(DataKind.WEIGHTS, {f"model.{name}": values for name, values in adapter.items()}).to_shareable()
    task.set_header(AppConstants.CURRENT_ROUND, 0)
    context.set_peer_context(peer := FLContext())
    peer.set_prop(ReservedKey.IDENTITY_NAME, "a")
    context.set_prop(AppConstants.CURRENT_ROUND, 0)
    context.set_prop(AppConstants.TRAIN_SHAREABLE, task)
    component = RoundRecorder(str(site.log), model="nets:build")
    for event in (EventType.START_RUN, AppEventType.ROUND_STARTED, AppEventType.BEFORE_TRAIN_TASK, EventType.END_RUN):
        component.handle_event(event, context)
    assert_same_answers(site, model)


def test_operators_own_peft_model_fits_saved_names_and_gets_the_attention_mask(site, monkeypatch):
    model = site.build("bert")
    site.federate(model)
    edit(site.saved / "global_0/adapter_config.json", init_lora_weights="pissa")
    site.convert()
    for module in ("network", "fitting"):
        monkeypatch.setattr(f"flaudit.model.{module}.build_module", lambda _: model)
    assert not info(site.log).has_architecture
    assert_same_answers(site, model, factory="nets:build")
