"""A transformer without weights, and the names under which its tensors are saved."""

import math
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import peft
import torch
import transformers
from accelerate import init_empty_weights
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from flaudit.errors import FlauditError, InvalidInputError
from flaudit.model.huggingface import UnlistedError
from flaudit.model.huggingface.configs import CLASSES, config_fields
from flaudit.model.interpreter import check_machine
from flaudit.roundlog.schema import Lora, Pretrained
from flaudit.roundlog.tensor_names import ADAPTER_NAME

Values = TypeVar("Values")
ADAPTER_PREFIX = "base_model.model."
HEADS = ("classifier", "score", "classification_head")
# peft's copies of a layer that it replaced, which it never loads, and tables that newer versions compute.
_UNUSED = re.compile(
    r"\.original_module\.|\.modules_to_save\.(?:weight|bias)$"
    r"|(?:position_ids|\.attn\.bias|\.attention\.bias|masked_bias|inv_freq)$"
)


def saved_names(found: Mapping[str, Values]) -> dict[str, Values]:
    """Return a state under the names that peft saves, which lack the adapter's own."""
    saved: dict[str, Values] = {}
    for name, values in found.items():
        if not _UNUSED.search(name) and saved.setdefault(ADAPTER_NAME.sub("", name), values) is not values:
            raise InvalidInputError(f"tensor {name!r} belongs to a second adapter; save only the one that is trained")
    return saved


class Architecture:
    """The module that a log describes, with its parameters on the meta device.

    Tensors go by their *own names*: those of the installed transformers, and for LoRA those that peft saves.

    Attributes:
        module: The transformer, in evaluation mode.
        keys: For each own name, the key in the module's state.
        shapes: For each own name, the shape.
        ties: For each tensor that shares another's values, the own name of that one.
    """

    def __init__(self, described: Pretrained) -> None:
        fields: dict[str, Any] = config_fields(described.config) | {"attn_implementation": "eager"}
        kind, classes = transformers.CONFIG_MAPPING[fields.pop("model_type")], CLASSES[described.head]
        if kind not in classes:
            raise UnlistedError(f"the model type {kind.model_type!r} has no {described.head} head")
        with _building(), init_empty_weights(include_buffers=False):
            self.module: Any = classes[kind](kind(**fields)).float().eval()
        self.ties: dict[str, str] = dict(self.module.all_tied_weights_keys)
        steps = get_model_conversion_mapping(self.module)
        self._renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self._list_tensors()

    def add_adapter(self, lora: Lora, own_names: Iterable[str]) -> None:
        """Put LoRA on the layers that have its tensors. The evidence's own pattern for them is never run."""
        config = peft.LoraConfig(
            **lora.model_dump(include=Lora.model_fields.keys() - {"modules_to_save", "bias"}),
            target_modules=adapted_layers(own_names),
            init_lora_weights=False,
        )
        with _building(), torch.random.fork_rng(devices=[]):
            peft.inject_adapter_in_model(config, self.module, low_cpu_mem_usage=True).eval()
        for adapted in (layer for layer in self.module.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)):
            # A model may read its layer's settings, as MobileNetV2 does a stride, and peft's wrapper hides them.
            for name in getattr(inner := adapted.get_base_layer(), "__constants__", ()):
                vars(adapted).setdefault(name, getattr(inner, name))
        self._list_tensors()

    def own_name(self, saved: str) -> str | None:
        """Return the own name of a tensor that this or an earlier version saved, with or without a head."""
        layer, lora, factor = saved.replace(".base_layer.", ".").partition(".lora_")
        key = f"{layer}.weight" if lora else layer
        for name in (key, f"{self.module.base_model_prefix}.{key}"):
            for step in () if name in self.keys else self._renamings:
                name = step.rename_source_key(name)[0]
            if name in self.keys:
                return name.removesuffix(".weight") + lora + factor if lora else name
        return None

    def without_prefix(self, saved: Collection[str]) -> dict[str, tuple[str, str]]:
        """Return, for each name that is the model's, what is left of it without any wrapper's, and its own name."""
        starts = {".".join([*name.split(".")[:depth], ""]) for name in [*saved][:8] for depth in range(6)}
        best: dict[str, tuple[str, str]] = {}
        for prefix in sorted(starts, key=lambda prefix: (len(prefix), prefix)):
            rests = {name: name.removeprefix(prefix) for name in saved if name.startswith(prefix)}
            if len(rests) > len(best):
                known = {name: (rest, own) for name, rest in rests.items() if (own := self.own_name(rest))}
                best = max(best, known, key=len)
        return best

    def by_own_name(self, live: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return a live module's state by own name."""
        state = saved_names(live)
        return {own: state[name] for name, (_, own) in self.without_prefix(state).items()}

    def among(self, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return those of a base's tensors that fit the module, by own name and with the names that are tied."""
        named = self.with_ties({own: tensor for name, tensor in weights.items() if (own := self.own_name(name))})
        return {own: tensor for own, tensor in named.items() if tensor.shape == self.shapes.get(own)}

    def with_ties(self, named: Mapping[str, Values]) -> dict[str, Values]:
        """Return entries by own name, and the same entries under the missing names that are tied to theirs."""
        named = {owner: named[alias] for alias, owner in self.ties.items() if alias in named} | dict(named)
        return named | {alias: named[owner] for alias, owner in self.ties.items() if owner in named} | named

    def check_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuse tensors, by own name, that the configuration does not describe."""
        for own, shape in shapes.items():
            if shape != self.shapes.get(own):
                wanted = f"gives it {list(self.shapes[own])}" if own in self.shapes else "has no such tensor"
                raise InvalidInputError(
                    f"tensor {own!r} has shape {list(shape)}, but the model's configuration {wanted}; "
                    "the base, or the adapter's rank, is not the one that was trained"
                )

    def listings(self, lora: Lora | None, targets: Collection[str]) -> list[list[str]]:
        """Return own names in the orders in which a server lists them. For an adapter, this also adds it."""
        if lora is None:
            return [[*self.keys], [own for own in self.keys if own not in self.ties]]
        endings, heads = (
            tuple(f".{target}.weight" for target in targets),
            [*filter(partial(is_replaced, lora), self.keys)],
        )
        layers = (own for own in self.keys if f".{own}".endswith(endings) and own not in heads)
        self.add_adapter(lora, [own.removesuffix("weight") + "lora_" for own in layers])
        return [[own for own in self.keys if ".lora_" in own] + heads]  # As get_peft_model_state_dict gives them.

    def _list_tensors(self) -> None:
        state = self.module.state_dict()
        self.keys: dict[str, str] = {ADAPTER_NAME.sub("", key).replace(".base_layer.", "."): key for key in state}
        self.shapes = {own: tuple(state[key].shape) for own, key in self.keys.items()}
        if sum(map(math.prod, self.shapes.values())) > 2**40:
            raise InvalidInputError("the model's configuration declares more than 2^40 values")


def adapted_layers(names: Iterable[str]) -> list[str]:
    """Return the layers that have LoRA's tensors."""
    return sorted({name.partition(".lora_")[0] for name in names if ".lora_" in name})


def is_replaced(lora: Lora | None, own: str) -> bool:
    """Return whether peft trains a copy of the tensor's layer, which is then tied to no other."""
    layers = own.split(".")[:-1]
    paths = (".".join(layers[: depth + 1]) for depth in range(len(layers)))
    return lora is not None and any(path.endswith((*lora.modules_to_save, *HEADS)) for path in paths)


@contextmanager
def _building() -> Iterator[None]:
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except FlauditError:
        raise
    except Exception as error:  # The libraries raise many kinds for a field that they do not like.
        check_machine(error)
        raise InvalidInputError(f"no model can be built from the configuration: {error}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
