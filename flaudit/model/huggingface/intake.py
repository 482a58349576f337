"""Describing a run of a Hugging Face model, and telling its trained tensors from those of its base."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from flaudit.errors import InsufficientEvidenceError, InvalidInputError
from flaudit.model.huggingface.architecture import ADAPTER_PREFIX, HEADS, Architecture, is_replaced, saved_names
from flaudit.model.huggingface.base import ADAPTER_CONFIG, digests_of, read_config, read_weights, require_base
from flaudit.model.huggingface.chat import template_digest
from flaudit.model.huggingface.configs import config_fields
from flaudit.model.huggingface.origin import PROBLEMS, Origin
from flaudit.model.huggingface.photos import image_input, processor_fields
from flaudit.model.huggingface.text import tokenizer_json
from flaudit.model.tensors import to_numpy, to_torch
from flaudit.roundlog import names
from flaudit.roundlog.arrays import AnyArray, describe
from flaudit.roundlog.schema import Base, Pretrained, Tensor
from flaudit.roundlog.tensor_names import by_position, guess_manifest
from flaudit.roundlog.writer import Preamble

_LABELS = re.compile(rf"(?:^|\.)(?:{'|'.join(HEADS)}|fc|head)(?:\.out_proj|\.1)?(?:\.base_layer)?\.weight$")
_WORDS = re.compile(r"(?:wte|embed_(?:tokens|in|out)|(?:word|tok)_embeddings|shared|lm_head)(?:\.base_layer)?\.weight$")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_ROUNDING, _DRIFT = 2.0**-6, 1e-4  # A server may hold the base in 16 bits, and average it with itself.


class PretrainedIntake:
    """One run's model.

    Args:
        origin: Its configuration and its base.
        first: The first global model, under saved or live names.
        facts: The arguments of `Preamble.without_module`.

    Attributes:
        preamble: The run record.
    """

    def __init__(self, origin: Origin, first: Mapping[str, AnyArray], facts: Mapping[str, Any]) -> None:
        self.origin, self._head, lora = origin, origin.head_for(facts["task"]), origin.lora
        first = saved_names(self._with_names(first))
        if (lora is None) == any(".lora_" in name for name in first):
            raise InvalidInputError(
                f"it holds LoRA's tensors, whose scale only their {ADAPTER_CONFIG} gives; put that file beside it"
                if lora is None
                else f"it holds none of LoRA's tensors, though there is an {ADAPTER_CONFIG}"
            )
        # A chat model often ends its turn with a token that its configuration does not name.
        ends = {"eos_token_id": origin.ends} if origin.ends is not None and self._head.endswith("-lm") else {}
        config = config_fields(config_fields(origin.config) | _sizes(first, origin.config) | ends)
        described = Pretrained(head=self._head, config=config, lora=lora)
        self._architecture = architecture = Architecture(described)
        known = architecture.without_prefix(first)
        if stray := next((name for name in first if name not in known), None):
            cause = "" if origin.is_own_config else f", which the base {origin.base_name!r} is; is that the right base?"
            raise InvalidInputError(f"tensor {stray!r} is not part of a {type(architecture.module).__name__}{cause}")
        given = {own: first[name] for name, (_, own) in known.items()}
        if lora is not None:
            architecture.add_adapter(lora, given)
        architecture.check_shapes({own: values.shape for own, values in given.items()})
        prefix, trained = ADAPTER_PREFIX if lora else "", self._trained_among(given)
        self._logged = {own: prefix + rest for rest, own in known.values() if own in trained}
        self._frozen, self._taken = self._sources(given)
        tensors = guess_manifest({name: given[own] for own, name in self._logged.items()})
        arrays = {names.frozen(at): values for at, values in enumerate(self._frozen.values(), len(tensors))}
        for own, values in self._frozen.items():
            value = describe(values)
            tensors.append(Tensor(name=prefix + own, shape=value.shape, dtype=value.dtype, role="frozen", value=value))
        self.preamble = self._preamble(described, tensors, arrays, facts)

    def trained(self, found: Mapping[str, AnyArray], *, is_global: bool) -> dict[str, AnyArray]:
        """Return a state under the log's names, without the tensors of the base.

        Raises:
            InvalidInputError: A global model has changed its base, where a backdoor could hide.
        """
        if is_global and (changed := self.changed_base(found)):
            raise InvalidInputError(f"tensor {changed!r} has changed, but it belongs to the frozen base")
        state, known = self._recognised(found)
        named = {name: values for name, values in state.items() if known.get(name) not in self._architecture.shapes}
        # Of tied copies the last one counts, as in load_state_dict: a client may have changed only that.
        owners = self._architecture.with_ties(self._logged)
        moving = {name: own for name, own in known.items() if own not in self._taken and own not in self._frozen}
        return {owners[own]: state[name] for name, own in moving.items() if own in owners} | named

    def changed_base(self, found: Mapping[str, AnyArray]) -> str | None:
        """Return the first of a state's tensors that is not trained and that differs from the base's."""
        state, known = self._recognised(found)
        for name, own in known.items():
            fixed = to_torch(self._frozen[own]) if own in self._frozen else self._taken.get(own)
            if fixed is not None and not _is_close(state[name], fixed):
                return name
        return None

    def _recognised(self, found: Mapping[str, AnyArray]) -> tuple[dict[str, AnyArray], dict[str, str]]:
        """Return a state under saved names, and the own name for each of those that has one."""
        state = saved_names(self._with_names(found))
        return state, {name: own for name, (_, own) in self._architecture.without_prefix(state).items()}

    @cached_property
    def _live(self) -> dict[str, torch.Tensor]:
        return self._architecture.by_own_name(self.origin.live)

    @cached_property
    def _base(self) -> dict[str, torch.Tensor]:
        if self.origin.base is None and self.origin.live:
            return {}
        folder = self.origin.base or require_base(None, self.origin.base_name)
        if read_config(folder).get("quantization_config"):
            raise InsufficientEvidenceError(
                f"the base in {folder} is quantised, and flaudit runs none of the code for that; "
                "pass as --base the model from which it was made"
            )
        return self._architecture.among(read_weights(folder))

    @cached_property
    def _listings(self) -> list[list[str]]:
        """Without the module, the sizes of a new head are not yet known, so the shapes are checked later."""
        origin = self.origin
        if origin.lora and not origin.targets:
            return []
        return Architecture(Pretrained(head=self._head, config=dict(origin.config))).listings(
            origin.lora, origin.targets
        )

    def _with_names(self, found: Mapping[str, AnyArray]) -> Mapping[str, AnyArray]:
        if (positions := by_position(found)) is None:
            return found
        listed = [found[position] for position in positions]
        orders = [[*order] for order in self.origin.orders if [*order.values()] == [values.shape for values in listed]]
        for order in orders if self.origin.live else self._listings:
            if len(order) == len(listed):
                return dict(zip(order, listed, strict=True))
        raise InvalidInputError(
            f"its {len(found)} arrays have no names, and follow no known state dict of the model; "
            "save them under their names, as save_pretrained does"
        )

    def _trained_among(self, given: Mapping[str, AnyArray]) -> set[str]:
        """Leave out the copies of tied tensors, and the parts of the base that are saved or sent with an adapter."""
        lora, ties = self.origin.lora, self._architecture.ties
        is_whole = self._architecture.with_ties(given).keys() >= self._architecture.shapes.keys()

        def is_trained(own: str) -> bool:
            if ".lora_" in own or own.endswith(_STATISTICS) or is_replaced(lora, own):
                return True
            owner = ties.get(own, "")
            if owner in given and np.array_equal(given[own], given[owner]) and not is_replaced(lora, owner):
                return False
            # Under ensure_weight_tying, the output layer follows the trained copy of the embedding.
            if lora is None or (owner in given and is_replaced(lora, owner)):
                return True
            if is_whole:
                live = self._live.get(own)
                is_thawed = live is not None and (live.requires_grad or not _is_close(given[own], live))
                return is_thawed or (lora.bias != "none" and own.endswith(".bias"))
            return not (_WORDS.search(own) and own in self._base and _is_close(given[own], self._base[own]))

        return set(filter(is_trained, given))

    def _sources(self, given: Mapping[str, AnyArray]) -> tuple[dict[str, AnyArray], dict[str, torch.Tensor]]:
        """Return the untrained tensors that the log must store, and those that the base has."""
        frozen: dict[str, AnyArray] = {}
        taken: dict[str, torch.Tensor] = {}
        architecture, lora = self._architecture, self.origin.lora
        followers = architecture.with_ties({own: own for own in self._logged if not is_replaced(lora, own)})
        for own in sorted(architecture.shapes.keys() - self._logged.keys(), key=lambda own: own in architecture.ties):
            values, live = given.get(own), self._live.get(own)
            is_usable = live is not None and live.shape == architecture.shapes[own]
            if values is None and live is not None and is_usable and live.dtype not in (torch.int8, torch.uint8):
                values = to_numpy(live)
            if own in followers and not self._is_untied(own, followers[own]):
                continue
            if own in self._base and (values is None or _is_close(values, self._base[own])):
                taken[own] = self._base[own]
            elif values is None:
                raise InsufficientEvidenceError(
                    f"tensor {own!r} is neither in the checkpoints nor, with shape {list(architecture.shapes[own])}, "
                    f"in the base {self.origin.base}. If the library drew that layer at random, only modules_to_save "
                    "would have kept it; pass as --base the clients' own first model, as save_pretrained writes it"
                )
            elif own in self._base and not self.origin.live:
                raise InvalidInputError(f"its tensor {own!r} differs from that in {self.origin.base}: a wrong base")
            elif not np.array_equal(values, frozen.get(architecture.ties.get(own, ""), ())):
                frozen[own] = values.copy()
        return dict(sorted(frozen.items())), dict(sorted(taken.items()))

    def _is_untied(self, own: str, owner: str) -> bool:
        """T5's configuration ties its output layer even where the weights differ."""
        state = self._live or (self._base if self.origin.lora else {})
        return own in state and owner in state and not torch.equal(state[own], state[owner])

    def _preamble(
        self, described: Pretrained, tensors: list[Tensor], arrays: Mapping[str, AnyArray], facts: Mapping[str, Any]
    ) -> Preamble:
        origin, config = self.origin, self._architecture.module.config
        folders, more = [*origin.folders, *filter(None, [origin.base])], dict[str, Any]()
        if self._taken and origin.base is not None:
            is_cached = origin.base.parent.name == "snapshots" and origin.base_name != str(origin.base)
            name, revision = (origin.base_name, origin.base.name) if is_cached else (origin.base, None)
            more["base"] = Base(name=str(name), revision=revision, tensors=digests_of(self._taken))
        if described.head == "image-classification":
            more["image_processor"] = processor_fields(folders, config.model_type)
        else:
            published = read_config(origin.base).get("vocab_size") if origin.base else None
            if isinstance(published, int) and config.vocab_size > published:
                folders.pop()  # The clients added tokens, which the base's tokenizer would cut into pieces.
            more |= {"tokenizer": tokenizer_json(folders), "chat_template": template_digest(folders)}
        described = described.model_copy(update=more)
        task, labels = facts["task"], facts["class_names"]
        if described.generates:
            task = "generation"
            if labels:
                raise InvalidInputError("a model that generates has no classes to name")
        else:
            # A base's configuration describes the head only if the adapter left that as it was.
            if origin.is_own_config or (origin.lora and not any(is_replaced(origin.lora, own) for own in self._logged)):
                task = task or PROBLEMS.get(str(origin.config.get("problem_type")))
                labels = labels or _labels(origin.config, config.num_labels)
            if labels and len(labels) not in (config.num_labels, max(2, config.num_labels)):
                raise InvalidInputError(f"there are {len(labels)} class names for {config.num_labels} classes")
        run = Preamble.without_module(tensors, **{**facts, "task": task, "class_names": labels}).run
        return Preamble(run.model_copy(update={"pretrained": described, "input": image_input(described)}), arrays)


def _sizes(first: Mapping[str, AnyArray], config: Mapping[str, Any]) -> dict[str, int]:
    """A base's configuration knows nothing of a new head or of added tokens, so their tensors' shapes say."""
    sizes = {"num_labels": len(config["id2label"])} if isinstance(config.get("id2label"), dict) else {}
    patterns = {"num_labels": _LABELS, "vocab_size": _WORDS}
    rows = {name: len(values) for name, values in first.items() if values.ndim == 2}
    return sizes | {field: rows[name] for field, pattern in patterns.items() for name in filter(pattern.search, rows)}


def _labels(config: Mapping[str, Any], count: int) -> list[str] | None:
    listed = config.get("label_names")  # As timm has them.
    named = {str(at): name for at, name in enumerate(listed)} if isinstance(listed, list) else config.get("id2label")
    labels = [str(named.get(str(at), f"LABEL_{at}")) for at in range(count)] if isinstance(named, dict) else []
    return labels if any(label != f"LABEL_{at}" for at, label in enumerate(labels)) else None


def _is_close(values: AnyArray, fixed: torch.Tensor) -> bool:
    if values.shape != fixed.shape:
        return False
    now, before = to_torch(values), fixed.detach().cpu()
    if torch.equal(now, before):
        return True
    now, before = now.float(), before.float()
    # Told by its values, since a base that was loaded in 16 bits is often sent in 32.
    is_coarse = any(torch.equal(now, now.to(kind).float()) for kind in (torch.bfloat16, torch.float16))
    return torch.allclose(now, before, _ROUNDING if is_coarse else _DRIFT, 1e-7)
