"""Which model types and which fields of their configurations flaudit takes from evidence."""

import re
from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import transformers
from pydantic import ValidationError

from flaudit.errors import InvalidInputError
from flaudit.model.huggingface import UnlistedError
from flaudit.model.huggingface.base import TIMM
from flaudit.roundlog.schema import Head, Lora
from flaudit.support.records import first_problem

TEXT_TYPES = (
    *("albert", "bart", "bert", "bloom", "camembert", "deberta-v2", "distilbert", "electra", "gemma", "gemma2"),
    *("gemma3_text", "gpt2", "gpt_neox", "granite", "llama", "mistral", "modernbert", "mpnet", "mt5", "olmo2", "opt"),
    *("phi", "phi3", "qwen2", "qwen3", "roberta", "smollm3", "t5", "xlm-roberta"),
)
IMAGE_TYPES = ("convnext", "convnextv2", "dinov2", "mobilenet_v2", "resnet", "swin", TIMM, "vit")
CLASSES: dict[Head, Any] = {
    "sequence-classification": transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "image-classification": transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    "causal-lm": transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    "seq2seq-lm": transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
}
# Besides those that a type's own class declares.
_OLDER_FIELDS = {
    *("head_dim", "is_decoder", "is_encoder_decoder", "num_labels", "partial_rotary_factor", "rope_local_base_freq"),
    *("rope_scaling", "rope_theta", "rotary_emb_base", "rotary_pct", "sliding_window_pattern", "tie_word_embeddings"),
    *("global_attn_every_n_layers", "global_rope_theta", "local_rope_theta"),
    *("bos_token_id", "decoder_start_token_id", "eos_token_id", "pad_token_id"),
}
_OLDER_FIELDS |= {  # DeBERTa's layers read these with getattr, and BLOOM's class the last.
    *("attention_head_size", "conv_act", "conv_groups", "conv_kernel_size", "embedding_size", "norm_rel_ebd"),
    *("pooler_hidden_size", "position_buckets", "share_att_key", "n_embed"),
}
_TIMM_ARGUMENTS = {"global_pool", "img_size", "in_chans"}
_MAX_LAYERS, _MAX_NUMBER = 512, 2**24
_LIMITS = {"num_labels": 2**20, "window_size": 32}  # Tables of these sizes are made before any shape is checked.
_LAYER_COUNT = re.compile(r".*layers?|depths|num_hidden_groups|inner_group_num")
# They say only how the adapter was made, or which layers it has, and its tensors' names tell that.
_LORA_PROVENANCE = {
    *("auto_mapping", "base_model_name_or_path", "ensure_weight_tying", "eva_config", "exclude_modules"),
    *("fan_in_fan_out", "inference_mode", "init_lora_weights", "layers_pattern", "layers_to_transform", "lora_dropout"),
    *("megatron_core", "peft_type", "peft_version", "qalora_group_size", "revision", "runtime_config"),
    *("target_modules", "task_type"),
}


def config_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields that shape the model. No other is passed on, so none can name code, a kernel or a file."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in (*TEXT_TYPES, *IMAGE_TYPES):
        raise UnlistedError(f"the model type {kind!r} is not one that flaudit builds from a configuration")
    if config.get("per_layer_config"):
        raise UnlistedError("flaudit builds no model with a per_layer_config")
    if kind == TIMM:
        config = _timm_fields(config)
    own = vars(transformers.CONFIG_MAPPING[kind]()).keys() - vars(transformers.PreTrainedConfig()).keys()
    allowed = {name for name in own if not name.startswith("_")} | _OLDER_FIELDS
    allowed |= transformers.CONFIG_MAPPING[kind].attribute_map.keys()
    fields = {name: value for name, value in config.items() if name in allowed}
    for name, value in fields.items():
        limit = _MAX_LAYERS if _LAYER_COUNT.fullmatch(name) else _LIMITS.get(name, _MAX_NUMBER)
        numbers = [number for number in (value if isinstance(value, list) else [value]) if isinstance(number, int)]
        if "theta" not in name and sum(map(abs, numbers)) > limit:
            raise InvalidInputError(f"the configuration's {name} is above the limit of {limit:,}")
    return {"model_type": kind} | fields


def _timm_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """Only a plain name and a few arguments reach timm: a prefix or another argument could make it fetch a model."""
    name, arguments = config.get("architecture"), config.get("model_args") or {}
    if not (isinstance(name, str) and re.fullmatch(r"\w+(\.\w+)?", name, re.ASCII)):
        raise UnlistedError(f"a timm model needs the plain name of an architecture, not {name!r}")
    if not isinstance(arguments, dict) or arguments.keys() - _TIMM_ARGUMENTS or re.search(r"\d{5}", str(arguments)):
        raise UnlistedError(f"a timm model's model_args may set only {', '.join(sorted(_TIMM_ARGUMENTS))}, up to 9,999")
    if not find_spec("timm"):
        raise UnlistedError(f"the model {name!r} needs the library timm, from pip install timm")
    labels = config.get("num_labels", config.get("num_classes")) or 2  # A base may have no head.
    return {"architecture": name, "model_args": arguments, "num_labels": labels}


def lora_of(config: Mapping[str, Any], *, has_own_base: bool = False) -> Lora:
    """Return what an adapter's configuration says of its arithmetic, or refuse one that does more than LoRA.

    Args:
        config: The fields of an adapter_config.json.
        has_own_base: Whether the base is at hand as it was trained, and not only as it was published.
    """
    if (kind := config.get("peft_type")) != "LORA":
        raise UnlistedError(f"the adapter's peft_type is {kind!r}, and flaudit builds only 'LORA'")
    known = _LORA_PROVENANCE | Lora.model_fields.keys()
    if other := next((name for name, value in config.items() if value and name not in known), None):
        raise UnlistedError(f"flaudit builds no adapter that sets {other!r}")
    start = config.get("init_lora_weights", True)
    if not has_own_base and start not in (True, False, "gaussian", "eva", "orthogonal"):
        raise UnlistedError(f"the adapter's init_lora_weights, {start!r}, changed its base")
    try:
        return Lora.model_validate({name: config[name] for name in Lora.model_fields if config.get(name) is not None})
    except ValidationError as error:
        raise InvalidInputError(f"the adapter's configuration is malformed: {first_problem(error)}") from error
