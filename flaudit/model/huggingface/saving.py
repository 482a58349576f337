"""Writing a log's model as a folder that `from_pretrained` loads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers.pytorch_utils import Conv1D

from flaudit.model.arrayfiles import save_arrays
from flaudit.model.huggingface.architecture import ADAPTER_PREFIX, Architecture, adapted_layers, is_replaced
from flaudit.model.huggingface.base import ADAPTER_CONFIG, CONFIG, TIMM, read_weights, require_base
from flaudit.model.huggingface.origin import PEFT_HEADS, PROBLEMS
from flaudit.model.huggingface.photos import TIMM_PROCESSOR
from flaudit.model.tensors import to_numpy
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Pretrained, Run


def save_folder(
    folder: Path, run: Run, described: Pretrained, state: Mapping[str, AnyArray], base: str | None = None
) -> Path:
    """Write the adapter alone, or else the whole model with its tokenizer, and return the file of weights."""
    architecture, logged = Architecture(described), described.base
    named = {own: state[name] for name, (_, own) in architecture.without_prefix(state).items()}
    files: dict[str, Any] = {}
    # A timm model is saved without the wrapper that transformers runs it in, unless the clients trained it so.
    wrapper = f"{architecture.module.base_model_prefix}." if described.config["model_type"] == TIMM else ""
    wrapper = "" if any(wrapper in name for name in state) else wrapper
    if (lora := described.lora) is not None:
        layers = adapted_layers(named)
        # peft looks for an adapted layer's own tensors inside it.
        for layer in layers:
            for own in {f"{layer}.weight", f"{layer}.bias"} & named.keys():
                named[own.replace(layer, f"{layer}.base_layer", 1)] = named.pop(own)
        replaced = {own.partition(".")[0] for own in named if is_replaced(lora, own.partition(".")[0] + ".")}
        files[ADAPTER_CONFIG] = lora.model_dump(include=set(type(lora).model_fields)) | {
            "peft_type": "LORA",
            "task_type": next((task for task, head in PEFT_HEADS.items() if head == described.head), None),
            "base_model_name_or_path": logged and logged.name,
            "revision": logged and logged.revision,
            "target_modules": [layer.removeprefix(wrapper) for layer in layers],
            "fan_in_fan_out": any(isinstance(architecture.module.get_submodule(layer), Conv1D) for layer in layers),
            "modules_to_save": sorted({*lora.modules_to_save, *replaced}) or None,
        }
        weights, prefix = "adapter_model.safetensors", ADAPTER_PREFIX
    else:
        if logged is not None:
            held = architecture.among(read_weights(require_base(base, logged.name, logged.revision)))
            named |= {own: to_numpy(held[own]) for own in filter(None, map(architecture.own_name, logged.tensors))}
        problem = next((problem for problem, task in PROBLEMS.items() if task == run.task), None)
        config = architecture.module.config
        labels = run.names_for(config.num_labels)
        config.update({"architectures": [type(architecture.module).__name__]})
        config.update({"problem_type": problem} if config.num_labels > 1 else {})
        config.update({"id2label": dict(enumerate(labels)), "label2id": None} if labels else {})
        weights, prefix, files[CONFIG] = "model.safetensors", "", json.loads(config.to_json_string())
        processor = dict(described.image_processor or {})
        if processor.get("image_processor_type") == TIMM_PROCESSOR:
            files[CONFIG]["pretrained_cfg"] = {name: processor[name] for name in processor if "processor" not in name}
        elif processor:
            files["preprocessor_config.json"] = processor
        files |= {"tokenizer.json": json.loads(described.tokenizer)} if described.tokenizer else {}
    folder.mkdir(exist_ok=True)
    for name, fields in files.items():
        (folder / name).write_text(json.dumps(fields, indent=2) + "\n")
    save_arrays(folder / weights, {prefix + own.removeprefix(wrapper): values for own, values in named.items()})
    return folder / weights


def under_logged_names(saved: Mapping[str, AnyArray], run: Run, described: Pretrained) -> dict[str, AnyArray]:
    """Return the log's tensors from such a file of weights."""
    architecture = Architecture(described)
    named = {own: saved[name] for name, (_, own) in architecture.without_prefix(saved).items()}
    logged = architecture.without_prefix([tensor.name for tensor in run.tensors])
    return {name: named[own] for name, (_, own) in logged.items() if own in named}
