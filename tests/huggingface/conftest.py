"""Tiny random transformers, and federations that save them as the libraries do."""

import socket

import peft
import pytest
import tokenizers
import torch
import transformers

WORDS = ["<pad>", "</s>", "<unk>", "<s>", *"abcdefghijklmnopqrstuvwxyz", "user", "assistant"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 3, "initializer_range": 0.3}
MODELS = {
    "bert": ("BertForSequenceClassification", SIZES | TEXT | {"max_position_embeddings": 24}, ["query", "value"]),
    "gpt2": (
        "GPT2LMHeadModel",
        TEXT | {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 96},
        ["c_attn", "c_fc"],
    ),
    "t5": ("T5ForConditionalGeneration", {"vocab_size": len(WORDS), "d_model": 16, "d_kv": 8, "d_ff": 32}, ["q", "v"]),
    "vit": ("ViTForImageClassification", SIZES | {"image_size": 16, "patch_size": 8}, ["q_proj", "v_proj"]),
}
MODELS["t5"][1].update(num_layers=1, num_heads=2, decoder_start_token_id=4)
PEFT_TASKS = {"bert": "SEQ_CLS", "gpt2": "CAUSAL_LM", "t5": "SEQ_2_SEQ_LM", "vit": None}


class Site:
    """A folder with a base, in which a federation is saved."""

    def __init__(self, folder):
        self.folder, self.base, self.saved, self.log = folder, folder / "base", folder / "saved", folder / "log.h5"

    def build(self, kind, *, lora=True, seed=0, config=(), **adapter):
        """Save a base, and return the model that clients train."""
        torch.manual_seed(seed)
        name, sizes, targets = MODELS[kind]
        model_class = getattr(transformers, name)
        labels = {"num_labels": 4} if "Classification" in name else {}
        model = model_class(model_class.config_class(**sizes | labels | dict(config))).eval()
        (model.bert if kind == "bert" else model).save_pretrained(self.base)
        model.name_or_path = model.config.name_or_path = str(self.base)
        if kind == "vit":
            transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(self.base)
        else:
            tokenizer = tokenizers.Tokenizer(
                tokenizers.models.WordLevel({w: at for at, w in enumerate(WORDS)}, "<unk>")
            )
            tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
            tokenizer.add_special_tokens(WORDS[:4])
            tokenizer.enable_truncation(4)  # Published files often hold such settings, which transformers ignores.
            if kind == "bert":
                tokenizer.post_processor = tokenizers.processors.BertProcessing(("</s>", 1), ("<s>", 3))
            tokenizer.save(str(self.base / "tokenizer.json"))
        if not lora:
            return model
        adapter = {"target_modules": targets, "r": 4, "lora_alpha": 12, "fan_in_fan_out": kind == "gpt2"} | adapter
        adapter |= {"modules_to_save": ["classifier"]} if kind == "vit" else {}
        return peft.get_peft_model(model, peft.LoraConfig(task_type=PEFT_TASKS[kind], **adapter)).eval()

    def federate(self, model, *, rounds=1, clients="ab", train=None, save=None):
        """Save each client's model and their mean, which the model is left with."""
        save = save or (lambda path: model.save_pretrained(path))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        start = torch.nn.utils.parameters_to_vector(trained).detach()
        save(self.saved / "global_0")
        for number in range(1, rounds + 1):
            sent = []
            for client in clients:
                torch.nn.utils.vector_to_parameters(start + (0 if train else 0.1 * torch.randn_like(start)), trained)
                train and train(client, number)
                sent.append(torch.nn.utils.parameters_to_vector(trained).detach())
                save(self.saved / f"round_{number}" / client)
            start = torch.stack(sent).mean(dim=0)
            torch.nn.utils.vector_to_parameters(start.clone(), trained)
            save(self.saved / f"global_{number}")

    def convert(self, **options):
        from flaudit.convert.run import convert
        from flaudit.convert.settings import Conversion

        layout = {"global_": "global_{round}", "client": "round_{round}/{client}", "payload": "weights"}
        convert(self.saved, self.log, Conversion(**layout | options), force=True)

    def outputs(self, inputs, **options):
        """Return what the log's last model gives."""
        from flaudit.model.network import Network
        from flaudit.roundlog import RoundLog

        with RoundLog(self.log) as log, torch.no_grad():
            return Network(log, **options).outputs(torch.tensor(log.model(log.checkpoints[-1])))(inputs)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    """No socket can be opened, and a test fails if anything tried."""
    tried = []

    def refuse(*args, **_):
        tried.append(args)
        raise OSError("no network")

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    transformers.logging.disable_progress_bar()
    yield
    assert tried == []
