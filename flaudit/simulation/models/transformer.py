"""A Hugging Face model from this machine, tuned in full or with LoRA. It is built as evidence is, and runs no code."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import peft
import torch
from numpy.typing import NDArray
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from transformers.pytorch_utils import Conv1D

from flaudit.datasets import Dataset
from flaudit.datasets.sessions import Indices
from flaudit.errors import InvalidInputError, UsageError
from flaudit.model.huggingface.architecture import HEADS, Architecture
from flaudit.model.huggingface.base import TIMM, read_config, read_weights, require_base
from flaudit.model.huggingface.configs import config_fields
from flaudit.model.huggingface.intake import PretrainedIntake
from flaudit.model.huggingface.origin import Origin
from flaudit.model.huggingface.rows import MASKED, end_tokens
from flaudit.model.tensors import to_numpy
from flaudit.roundlog.schema import Head, Pretrained
from flaudit.roundlog.writer import Preamble
from flaudit.simulation.models.model import Criterion, Model
from flaudit.simulation.settings import Federation


class Transformer(Model):
    """Takes and gives what `PretrainedFunction` does, a whole batch at once."""

    def __init__(self, dataset: Dataset, federation: Federation) -> None:
        super().__init__()
        self._base, folder = federation.base, require_base(federation.base, None)
        self._described = _described(config_fields(read_config(folder)), dataset)
        self._is_coarse = federation.precision == "bfloat16"
        architecture = Architecture(self._described)
        self.module: Any = architecture.module
        self.module.name_or_path = self._base
        self._heads = [name for name, _ in self.module.named_children() if name.endswith(HEADS)]
        if self._described.config["model_type"] == TIMM:
            last = self.module.timm_model.get_classifier()
            self._heads = [name for name, layer in self.module.named_modules() if layer is last]
        self._fill(architecture.among(read_weights(folder)), architecture.keys)
        if federation.lora:
            self._adapt(federation.lora)
        self.eval()

    def _fill(self, weights: Mapping[str, torch.Tensor], keys: Mapping[str, str]) -> None:
        """Take the base's weights, with their ties, and draw those of a new head."""
        state = {keys[own]: tensor for own, tensor in weights.items()}
        made: dict[int, nn.Parameter] = {}
        for key, empty in self.module.named_parameters(remove_duplicate=False):
            if key not in state and not (self._is_head(key) or "pooler" in key):
                raise InvalidInputError(f"the base {self._base} lacks the tensor {key!r}")
            if key in state:
                state[key] = made.setdefault(id(state[key]), nn.Parameter(state[key].float()))
            else:
                state[key] = nn.Parameter(0.02 * torch.randn(empty.shape) * (empty.ndim > 1))
        self.module.load_state_dict(state, strict=False, assign=True)

    def _adapt(self, rank: int) -> None:
        """Put LoRA on every linear or dense convolutional layer but the last. A classifier's head is trained whole."""
        layers = [
            name
            for name, layer in self.module.named_modules()
            if isinstance(layer, nn.Linear | Conv1D | nn.Conv2d) and getattr(layer, "groups", 1) == 1
            if not self._is_head(name) and layer is not self.module.get_output_embeddings()
        ]
        config = peft.LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules=layers, modules_to_save=self._heads or None
        )
        with warnings.catch_warnings(action="ignore"):  # It says that it transposes GPT-2's layers.
            self.module = peft.get_peft_model(self.module, config)

    def _is_head(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{head}.") for head in self._heads)

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode: dropout would draw on the generator that threads share."""
        return super().train(False)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Return the state as the libraries save it."""
        state: dict[str, torch.Tensor] = self.module.state_dict(keep_vars=True)
        if isinstance(self.module, peft.PeftModel):
            return dict(peft.get_peft_model_state_dict(self.module, state, save_embedding_layers=False))
        return state

    def preamble(self, dataset: Dataset, **facts: Any) -> Preamble:
        """Return a run record that holds the configuration, the tokenizer and the base's digests."""
        first = {name: to_numpy(tensor) for name, tensor in self.tensors().items()}
        return PretrainedIntake(Origin.of_module(self.module, self._base), first, facts).preamble

    def lengths(self, inputs: NDArray[Any]) -> Indices | None:
        """Return each text's words. In generation, the last layer's cost dwarfs that of the prompts' padding."""
        is_padded = self._described.reads_text and not self._described.generates
        return np.array([len(text.split()) for text in inputs]) if is_padded else None

    def loss(
        self, inputs: torch.Tensor, labels: torch.Tensor, rng: np.random.Generator, criterion: Criterion
    ) -> torch.Tensor:
        """Return the task's loss, in the federation's precision."""
        with torch.autocast(inputs.device.type, torch.bfloat16, enabled=self._is_coarse):
            return criterion(self(inputs).float(), labels)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return the logits of each input, or of each token of its reply."""
        if not self._described.reads_text:
            return self._logits(pixel_values=inputs)
        if not self._described.generates:
            return self._logits(**self._text(inputs[:, 0]))
        parts = [[ids[(ids != MASKED) & (segments == part)] for ids, segments in inputs] for part in (0, 1)]
        is_causal = self._described.head == "causal-lm"
        prompts = pad_sequence(parts[0], True, MASKED, "left" if is_causal else "right")
        written = pad_sequence(parts[1], True)[:, :-1]
        if is_causal:  # All replies start in one column, so that the costly last layer skips the prompts.
            text = self._text(torch.cat([prompts, written], dim=1))
            positions = (text["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
            return self._logits(**text, position_ids=positions, logits_to_keep=written.shape[1] + 1, use_cache=False)
        config = self.module.config
        start = getattr(config, "decoder_start_token_id", None)
        written = nn.functional.pad(written, (1, 0), value=config.pad_token_id if start is None else start)
        return self._logits(**self._text(prompts), decoder_input_ids=written, use_cache=False)

    def _text(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        mask = ids != MASKED
        return {"input_ids": ids.where(mask, self.module.config.pad_token_id or 0), "attention_mask": mask.long()}

    def _logits(self, **inputs: Any) -> torch.Tensor:
        logits: torch.Tensor = self.module(**inputs).logits
        return logits


def _described(config: dict[str, Any], dataset: Dataset) -> Pretrained:
    if dataset.task == "generation":
        return Pretrained(head="seq2seq-lm" if config.get("is_encoder_decoder") else "causal-lm", config=config)
    if dataset.task == "segmentation" or not (dataset.is_texts or dataset.is_images):
        raise UsageError("is for texts and photos, and gives no masks")
    head: Head = "sequence-classification" if dataset.is_texts else "image-classification"
    if config.get("pad_token_id") is None and (ends := end_tokens(Pretrained(head=head, config=config))):
        config |= {"pad_token_id": ends[0]}  # A decoder finds the end of a text by it.
    return Pretrained(head=head, config=config | {"num_labels": dataset.outputs})
