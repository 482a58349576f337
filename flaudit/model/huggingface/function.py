"""Running a log's tensors on one copy of its base."""

import copy
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from flaudit.errors import InsufficientEvidenceError, InvalidInputError
from flaudit.model.factory import build_module
from flaudit.model.huggingface.architecture import Architecture
from flaudit.model.huggingface.base import digests_of, read_weights, require_base
from flaudit.model.huggingface.rows import MASKED, as_rows, end_tokens
from flaudit.model.huggingface.widening import widened
from flaudit.model.interpreter import Tensors, check_machine
from flaudit.roundlog.schema import Base, Pretrained, Run

_BATCH_TOKENS = 4096


class PretrainedFunction:
    """A transformer as a function of the log's tensors and a batch of inputs.

    Images are floats. Texts have shape (batch, 2, length): the token ids, with -1 where the attention mask is 0, and
    the segment of each, which is 1 for the second text of a pair and for a reply. A classifier gives one row of logits
    for each input. A model that generates gives, for each input, one for each token of its reply, given those before.

    Args:
        run: The run record.
        described: Its transformer.
        base: A folder or a cached name, in place of the one in the log.
        factory: The operator's `module:factory`, whose module then gives the base's weights.
        device: Where the model runs.
    """

    def __init__(
        self, run: Run, described: Pretrained, base: str | None, factory: str | None, device: torch.device
    ) -> None:
        self._described, self._architecture = described, Architecture(described)
        architecture, shapes = self._architecture, {tensor.name: tensor.shape for tensor in run.tensors}
        self._own = {name: own for name, (_, own) in architecture.without_prefix(shapes).items()}
        if stray := next((name for name in shapes if name not in self._own), None):
            raise InvalidInputError(f"the log's tensor {stray!r} is not part of the model that it describes")
        if described.lora is not None:
            architecture.add_adapter(described.lora, self._own.values())
        architecture.check_shapes({own: shapes[name] for name, own in self._own.items()})
        fixed = {} if described.base is None else self._checked_base(described.base, base, factory)
        sources = architecture.with_ties(dict.fromkeys(fixed) | {own: name for name, own in self._own.items()})
        if lacking := architecture.shapes.keys() - sources.keys():
            raise InvalidInputError(f"neither the log nor its base has the model's tensor {min(lacking)!r}")
        self._sources = {architecture.keys[own]: name for own, name in sources.items() if name is not None}
        distinct = {id(tensor): tensor for tensor in fixed.values()}
        placed = {key: widened(tensor.to(device)) for key, tensor in distinct.items()}
        self._base = {architecture.keys[own]: placed[id(one)] for own, one in architecture.with_ties(fixed).items()}
        self._module = architecture.module.requires_grad_(False)
        for buffer in self._module.buffers():
            buffer.data = buffer.to(device)
        self._own_thread = threading.local()

    def __call__(self, tensors: Tensors, inputs: torch.Tensor) -> torch.Tensor:
        """Return the logits."""
        named = self._named(tensors)
        if not self._described.reads_text:
            return self._logits(named, pixel_values=inputs)
        rows = as_rows(inputs, self._described)
        if self._described.head == "sequence-classification":
            return torch.cat(list(self._classified(named, rows)))
        replies = [self._replied(named, *row[:, row[0] != MASKED]) for row in rows]
        return replies[0][None] if len(replies) == 1 else torch.nn.utils.rnn.pad_sequence(replies, batch_first=True)

    def draft(self, tensors: Tensors, start: torch.Tensor, count: int) -> list[int]:
        """Return a guess at a decoder's next greedy tokens. Kept keys and values make it quick, but round otherwise."""
        named, given, cache, tokens = self._named(tensors), start[None], None, list[int]()
        for _ in range(count if self._described.head == "causal-lm" else 0):
            output = self._run(named, input_ids=given, cache=cache, use_cache=True, logits_to_keep=1)
            given, cache = output.logits[:, -1:].argmax(dim=2), output.cache
            tokens.append(int(given))
            if tokens[-1] in end_tokens(self._described):
                break
        return tokens

    def _named(self, tensors: Tensors) -> Tensors:
        return self._base | {key: tensors[name] for key, name in self._sources.items()}

    def _classified(self, named: Tensors, rows: torch.Tensor) -> Iterator[torch.Tensor]:
        config = self._module.config
        padding = getattr(config, "pad_token_id", None)
        # A decoder finds the end of a text by the padding token, so without one it takes each text alone.
        for batch in rows.split(1 if padding is None else max(1, _BATCH_TOKENS // rows.shape[2])):
            length = int((batch[:, 0] != MASKED).any(dim=0).nonzero().max()) + 1
            ids, segments = batch[:, :, :length].unbind(1)
            mask = ids != MASKED
            pairs = {"token_type_ids": segments} if getattr(config, "type_vocab_size", 0) > 1 else {}
            if not pairs and segments.any():
                raise InvalidInputError("the input has token types other than 0, and the model takes none")
            yield self._logits(named, input_ids=ids.where(mask, padding or 0), attention_mask=mask.long(), **pairs)

    def _replied(self, named: Tensors, ids: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
        prompt, reply = ids[segments == 0], ids[segments == 1]
        if self._described.head == "causal-lm":
            given = torch.cat([prompt, reply[:-1]])[None]
            mask, kept = torch.ones_like(given), max(1, len(reply))
            output = self._logits(named, input_ids=given, attention_mask=mask, logits_to_keep=kept, use_cache=False)
            return output[0, -kept:]
        config = self._module.config
        start = getattr(config, "decoder_start_token_id", None)
        written = torch.cat([ids.new_tensor([config.pad_token_id if start is None else start]), reply[:-1]])[None]
        mask = torch.ones_like(prompt[None])
        return self._logits(
            named, input_ids=prompt[None], attention_mask=mask, decoder_input_ids=written, use_cache=False
        )[0]

    def _logits(self, named: Tensors, **inputs: Any) -> torch.Tensor:
        logits: torch.Tensor = self._run(named, **inputs).logits
        return logits

    def _run(self, named: Tensors, **inputs: Any) -> Any:
        # A functional call swaps the module's tensors while it runs. The module has no weights, so a copy is small.
        if not hasattr(self._own_thread, "module"):
            self._own_thread.module = copy.deepcopy(self._module)
        try:
            return torch.func.functional_call(self._own_thread.module, dict(named), (), inputs, tie_weights=False)
        except Exception as error:  # A configuration that builds may still fail in any way.
            check_machine(error)
            name = f"the log's {type(self._module).__name__}"
            if isinstance(error, AttributeError | TypeError):  # No input causes these.
                raise InsufficientEvidenceError(
                    f"the installed transformers and peft cannot run {name} ({error}); "
                    "convert it with --model and --example, beside the versions that trained it"
                ) from error
            raise InvalidInputError(f"{name} fails on the input: {error}") from error

    def _checked_base(self, base: Base, given: str | None, factory: str | None) -> Mapping[str, torch.Tensor]:
        if factory is not None and given is None:
            where = f"--model {factory!r}"
            weights = self._architecture.by_own_name(build_module(factory).cpu().state_dict())
        else:
            folder = require_base(given, base.name, base.revision)
            where, weights = str(folder), read_weights(folder)
        held = self._architecture.among(weights)
        wanted = {self._architecture.own_name(name) or name: digest for name, digest in base.tensors.items()}
        taken = {own: held[own] for own in wanted if own in held}
        digests = digests_of(taken)
        if other := next((own for own in wanted if digests.get(own) != wanted[own]), None):
            revision = f" at revision {base.revision!r}" if base.revision else ""
            problem = "does not match its SHA-256 digest" if other in taken else "is missing, or has another shape"
            raise InvalidInputError(
                f"{where} is not the base that the log was made with: its tensor {other!r} {problem}; "
                f"pass as --base a copy of {base.name!r}{revision}"
            )
        return taken
