"""Where a run's model came from: a folder that the libraries saved, or the live module."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, Self

import peft
import torch
import transformers

from flaudit.errors import InvalidInputError, UsageError
from flaudit.model.huggingface import UnlistedError
from flaudit.model.huggingface.base import (
    ADAPTER_CONFIG,
    TIMM,
    find_base,
    first_with,
    model_config,
    read_config,
    read_json,
    require_base,
)
from flaudit.model.huggingface.configs import CLASSES, IMAGE_TYPES, config_fields, lora_of
from flaudit.roundlog.schema import Head, Lora, Task

PROBLEMS: dict[str, Task] = {
    "regression": "regression",
    "single_label_classification": "classification",
    "multi_label_classification": "multi-label",
}
PEFT_HEADS: dict[str, Head] = {
    "SEQ_CLS": "sequence-classification",
    "CAUSAL_LM": "causal-lm",
    "SEQ_2_SEQ_LM": "seq2seq-lm",
}


@dataclass(frozen=True)
class Origin:
    """What is known of a model before its tensors are looked at.

    Attributes:
        config: The whole configuration, as yet unchecked.
        is_own_config: Whether it is the trained model's, so that its labels are too.
        head: What is on top, if anything says.
        lora: The adapter, if there is one.
        folders: Where its tokenizer or image processor may lie, the nearest first.
        base_name: What the evidence calls the base.
        base: Its folder, if it is here.
        targets: The layers that the adapter names, unless it gives a pattern for them.
        live: The whole state, if the module is at hand.
        orders: The names and shapes of each state dict of that module, which a server may list without names.
        ends: The tokens that end a reply by its settings for generating, as yet unchecked.
    """

    config: Mapping[str, Any]
    is_own_config: bool
    head: Head | None
    lora: Lora | None
    folders: Sequence[Path]
    base_name: str | None
    base: Path | None
    targets: Sequence[str] = ()
    live: Mapping[str, torch.Tensor] = field(default_factory=dict)
    orders: Sequence[Mapping[str, tuple[int, ...]]] = ()
    ends: object = None

    @classmethod
    def of_folders(cls, folders: Sequence[Path], given: str | None) -> Self:
        """Read the configuration that lies with a checkpoint, or else that of the base that the operator gave."""
        path, own = first_with(ADAPTER_CONFIG, folders), model_config(folders)
        adapter = read_json(path) if path else {}
        lora = lora_of(adapter) if path else None
        name = _text(adapter.get("base_model_name_or_path") or own.get("_name_or_path"))
        base = require_base(given, name, _text(adapter.get("revision"))) if given or lora else find_base(name or "")
        config = own or read_config(base or require_base(given, name))
        mapping = adapter.get("auto_mapping")
        classes = [mapping.get("base_model_class")] if isinstance(mapping, dict) else own.get("architectures")
        head = PEFT_HEADS.get(str(adapter.get("task_type")))
        if head is None and isinstance(classes, list) and classes and config.get("model_type") != TIMM:
            head = _head_of(config, str(classes[0]))
        if head is None and adapter.get("task_type"):
            raise UnlistedError(f"flaudit builds no adapter for the task_type {adapter['task_type']!r}")
        targets = [*map(str, listed)] if isinstance(listed := adapter.get("target_modules"), list) else []
        settings = first_with("generation_config.json", [*folders, base])
        ends = read_json(settings).get("eos_token_id") if settings else None
        return cls(config, bool(own), head, lora, folders, given or name, base, targets, ends=ends)

    @classmethod
    def of_module(cls, module: Any, given: str | None) -> Self:
        """Describe a transformer, or a peft model around one."""
        inner: Any = module.get_base_model() if isinstance(module, peft.PeftModel) else module
        config = json.loads(inner.config.to_json_string(use_diff=False))
        head = _head_of(config, type(inner).__name__)
        if not type(inner).__module__.startswith("transformers.models."):
            raise UnlistedError(f"the model's {type(inner).__name__} is not the one in transformers")
        adapters = [settings.to_dict() for settings in getattr(module, "peft_config", {}).values()]
        if len(adapters) > 1:
            raise UnlistedError("the model has more than one adapter")
        lora = lora_of(adapters[0], has_own_base=True) if adapters else None
        name = given or inner.name_or_path
        base = require_base(given, None) if given else find_base(name, getattr(inner.config, "_commit_hash", None))
        live = module.state_dict(keep_vars=True)
        states = [live, {key: tensor for key, tensor in module.named_parameters() if tensor.requires_grad}]
        tables = (False,) if head == "image-classification" else (False, True)
        for adapter, with_tables in product(getattr(module, "peft_config", {}), tables):
            # Left to decide on the embeddings, peft asks the Hub about the base.
            states.append(peft.get_peft_model_state_dict(module, None, adapter, save_embedding_layers=with_tables))
        orders = [{key: tuple(tensor.shape) for key, tensor in state.items()} for state in states]
        ends = inner.generation_config.eos_token_id if inner.can_generate() else None
        return cls(config, True, head, lora, [], name, base, live=live, orders=orders, ends=ends)

    def head_for(self, task: Task | None) -> Head:
        """Return the head, from the task if the files do not say."""
        is_image = self.config.get("model_type") in IMAGE_TYPES
        if task is None and self.head is None and not is_image:
            with suppress(UnlistedError, LookupError, TypeError):  # An adapter with no head of its own uses the base's.
                if self.lora and not self.lora.modules_to_save:
                    return _head_of(self.config, self.config["architectures"][0])
            raise UsageError("the checkpoints do not say what the model does; pass --task")
        writer: Head = "seq2seq-lm" if self.config.get("is_encoder_decoder") else "causal-lm"
        reader: Head = "image-classification" if is_image else "sequence-classification"
        head = self.head or (writer if task == "generation" else reader)
        if task == "segmentation" or (task and (task == "generation") != head.endswith("-lm")):
            raise InvalidInputError(f"--task is {task}, but the model has a {head} head")
        return head

    def check_same_adapter(self, folder: Path) -> None:
        """Refuse a later checkpoint whose adapter is scaled differently: its tensors would mean something else."""
        if (folder / ADAPTER_CONFIG).is_file() and self.lora is not None:
            other, unordered = lora_of(read_json(folder / ADAPTER_CONFIG)), {"modules_to_save"}
            if other.model_dump(exclude=unordered) != self.lora.model_dump(exclude=unordered):
                raise InvalidInputError(f"its {ADAPTER_CONFIG} differs from that of the first global model")


def _head_of(config: Mapping[str, Any], class_name: str) -> Head:
    """Only the library's own class will do: a subclass may compute something else from the same tensors."""
    kind = transformers.CONFIG_MAPPING[config_fields(config)["model_type"]]
    for head, classes in CLASSES.items():
        if kind in classes and classes[kind].__name__ == class_name:
            return head
    raise UnlistedError(f"flaudit does not build a {class_name!r} from a configuration")


def _text(value: object) -> str | None:
    return value if isinstance(value, str) else None
