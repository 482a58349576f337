"""Running any weight vector of a log on a batch of inputs."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from flaudit.aggregation import Vector
from flaudit.errors import FlauditError, InsufficientEvidenceError, InvalidInputError, RuleError, UsageError
from flaudit.model.devices import device_named
from flaudit.model.factory import build_module
from flaudit.model.fitting import module_function
from flaudit.model.huggingface import check_installed
from flaudit.model.huggingface.widening import widened
from flaudit.model.interpreter import GraphFunction, Tensors
from flaudit.model.logits import Forward, Source, find_source, logits_from
from flaudit.model.tensors import for_analysis, to_torch
from flaudit.model.workers import keep_freed_memory
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import AnyArray, numpy_type
from flaudit.roundlog.graph import RECURRENT_OPERATORS
from flaudit.roundlog.schema import NO_GRAPH

if TYPE_CHECKING:
    from flaudit.model.huggingface.function import PretrainedFunction
    from flaudit.model.huggingface.text import Tokenizer

_BATCH = 256
_TRIAL_SCALES, _TRIAL_BATCH = (1, 2, 4, 8) * 6, 4


def agrees(found: torch.Tensor, expected: torch.Tensor, tolerance: float = 1e-3) -> bool:
    """Return whether two outputs differ by no more than a share of the largest expected value."""
    if found.shape != expected.shape or not expected.numel():
        return False
    return bool((found - expected).abs().max() <= tolerance * expected.abs().max() + 1e-6)


class Network:
    """A log's architecture, with its frozen tensors, as a function of a weight vector.

    Args:
        log: Gives the graph, unless `factory` is given, and the reference that either must match.
        factory: The operator's `module:factory`, for a log without a graph.
        device: Where the model runs. Weights and inputs may be anywhere, and logits come back to the CPU.
        base: The folder or cached name of a Hugging Face model's base, if it is not where the log says.

    Attributes:
        source: Where the model's logits are. The first run finds out, since a log may not know its inputs' shape.
        supplied: Whether `factory` gave buffers or normalisation layers that the log lacks, as under FedBN.
        unflattened: The log's layout, but with the tensors of `factory` in place of one flat vector.

    Raises:
        InsufficientEvidenceError: There is neither a graph nor a factory.
        InvalidInputError: The architecture does not fit the log's tensors or its reference.
    """

    def __init__(self, log: RoundLog, factory: str | None = None, device: str = "cpu", base: str | None = None) -> None:
        self.layout, self.factory, self.device, self.base = log.layout, factory, device_named(device), base
        self.pretrained, self.parts = log.run.pretrained, log.run.input and log.run.input.parts
        self.supplied, self.unflattened = False, log.layout
        keep_freed_memory()
        self._function: Callable[[Tensors, torch.Tensor], torch.Tensor]
        if self.pretrained is not None:
            check_installed()
            from flaudit.model.huggingface.function import PretrainedFunction  # Deferred: it takes seconds.

            self._function = PretrainedFunction(log.run, self.pretrained, base, factory, self.device)
            is_recurrent = False
        elif base is not None:
            raise UsageError(f"--base does nothing, since {log.path} describes no Hugging Face model")
        elif factory is not None:
            module = build_module(factory)
            self._function, self.supplied, self.unflattened = module_function(module, factory, log, self.device)
            is_recurrent = any(isinstance(layer, torch.nn.RNNBase) for layer in module.modules())
        elif log.run.graph is not None:
            self._function = GraphFunction(log.run.graph, log.constants(), self.device)
            is_recurrent = any(node.op in RECURRENT_OPERATORS for node in log.run.graph.nodes)
        else:
            cause = f" ({log.run.source[NO_GRAPH]})" if NO_GRAPH in log.run.source else ""
            raise InsufficientEvidenceError(f"{log.path} holds no architecture{cause}; pass --model module:factory")
        if is_recurrent and self.device.type != "cpu":
            torch.backends.cudnn.enabled = False  # Its recurrent layers have no gradient in evaluation mode.
        self.source: Source | None = None if self.pretrained is None else "output"
        self._proven_input: torch.Tensor | None = None
        frozen = ((name, to_torch(values).to(self.device)) for name, values in log.frozen().items())
        self._frozen = {name: widened(tensor, is_lazy=self.pretrained is not None) for name, tensor in frozen}
        self._check_reference(log)
        self._use_counters(log.state(log.checkpoints[-1]).counters)

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        """That of a Hugging Face model."""
        if self.pretrained is None:
            raise InsufficientEvidenceError("text needs the log of a Hugging Face model, converted without --model")
        from flaudit.model.huggingface.text import Tokenizer

        return Tokenizer(self.pretrained, self.base)

    def outputs(self, weights: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return the model with these weights as a function whose results are left as they are."""
        named = self._named(weights)
        return lambda inputs: self._forward(named, inputs).cpu()

    def draft(self, weights: torch.Tensor, start: list[int], count: int) -> list[int]:
        """Return a guess at up to so many greedy tokens of a Hugging Face model, which one run can then check."""
        function = cast("PretrainedFunction", self._function)
        return function.draft(self._named(weights), torch.tensor(start, device=self.device), count)

    def logits(self, weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """Return logits of shape (batch, classes), differentiable in the inputs and the parameters.

        A single logit z becomes (0, z), so that binary classifiers need no special case.
        """
        return self._logits(self._named(weights), inputs)

    def bound_to(self, weights: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        """Return `logits` for one vector, which is moved and cut up only once."""
        return partial(self._logits, self._named(weights))

    def evaluate(self, weights: Vector, inputs: AnyArray) -> Vector:
        """Return the logits for any number of inputs, without gradients."""
        logits = self.bound_to(for_analysis(weights))
        with torch.no_grad():
            return torch.cat([logits(batch) for batch in for_analysis(inputs).split(_BATCH)]).numpy()

    def _logits(self, named: Tensors, inputs: torch.Tensor) -> torch.Tensor:
        if self.source is None:
            with torch.no_grad():
                self.source = find_source(self._trials(named, inputs[:_TRIAL_BATCH]))
        output = logits_from(self.source or "output", partial(self._rows, named, inputs)).cpu()
        return torch.cat([torch.zeros_like(output), output], dim=1) if output.shape[1] == 1 else output

    def _forward(self, named: Tensors, inputs: torch.Tensor) -> torch.Tensor:
        if self.factory is not None:  # A module's own code may change what it is given in place.
            named = {name: tensor if name in self._frozen else tensor.clone() for name, tensor in named.items()}
            inputs = inputs.clone()
        try:
            return self._function(named, inputs.to(self.device))
        except RuleError as error:
            if self._proven_input is None:
                raise
            raise self._blame(error, inputs, self._proven_input) from error

    def _blame(self, error: RuleError, inputs: torch.Tensor, proven: torch.Tensor) -> FlauditError:
        """Explain a graph's failure. It is the log's fault only if a batch of reference inputs fails too."""
        with torch.no_grad():
            batch = proven.expand(max(1, len(inputs)), *proven.shape[1:]).contiguous()
            self._function(self._named(torch.ones(self.layout.size)), batch.to(self.device))
        given, taken = (f"{str(each.dtype).removeprefix('torch.')} {list(each.shape[1:])}" for each in (inputs, proven))
        if given != taken:
            return InvalidInputError(f"the model takes inputs of {taken}, not {given}")
        if isinstance(error.__cause__, IndexError):
            return InvalidInputError(f"the model has no entry for a value of this input: {error.message}")
        return FlauditError(f"torch failed on a graph that runs on the log's reference input: {error.message}")

    def _rows(self, named: Tensors, inputs: torch.Tensor) -> torch.Tensor:
        output = self._forward(named, inputs)
        if output.numel() == len(inputs):
            return output.reshape(-1, 1)
        if output.ndim < 2 or len(output) != len(inputs):
            raise InsufficientEvidenceError(
                f"the model gives shape {list(output.shape)} for {len(inputs)} inputs; "
                "flaudit needs one row of logits for each"
            )
        return output.flatten(1)

    def _trials(self, named: Tensors, inputs: torch.Tensor) -> Iterator[Forward]:
        """Yield the run itself, which settles it for most models, then runs with random weights and noisy inputs."""
        yield partial(self._rows, named, inputs)
        generator = torch.Generator().manual_seed(0)
        varied = [tensor.name for tensor in self.layout.tensors if tensor.role in ("parameter", "frozen")]
        for scale in _TRIAL_SCALES:
            drawn = {name: _random_like(named[name], scale, generator) for name in varied}
            noise = (
                torch.randn(inputs.shape, generator=generator) if inputs.is_floating_point() and not self.parts else 0
            )
            yield partial(self._rows, {**named, **drawn}, inputs.cpu() + noise)

    def _named(self, weights: torch.Tensor) -> Tensors:
        # One split has one cheap gradient; slices would each allocate a whole vector for theirs.
        pieces = weights.to(self.device).split(self._sizes)
        named = dict(self._fixed)
        for tensor, piece in zip(self._moving, pieces, strict=True):
            named[tensor.name] = (piece if tensor.role == "parameter" else piece.detach()).view(tensor.shape)
        return named | {alias: named[owner] for alias, owner in self._ties.items()}

    def _use_counters(self, counters: AnyArray) -> None:
        spans, tensors = self.layout.spans, self.layout.tensors
        stored = [tensor for tensor in tensors if tensor.name in spans]
        self._moving = [tensor for role in ("parameter", "buffer") for tensor in stored if tensor.role == role]
        self._sizes = [tensor.size for tensor in self._moving]
        self._ties = {tensor.name: tensor.tied_to for tensor in tensors if tensor.tied_to is not None}
        self._fixed = dict(self._frozen)
        for tensor in stored:
            if tensor.role == "counter":
                values = np.array(counters[spans[tensor.name]], numpy_type(tensor.dtype)).reshape(tensor.shape)
                self._fixed[tensor.name] = for_analysis(values).to(self.device)

    def _check_reference(self, log: RoundLog) -> None:
        if log.run.reference is None:
            return
        inputs, expected = map(for_analysis, log.reference())
        first = log.state(log.checkpoints[0])
        self._use_counters(first.counters)
        with torch.no_grad():
            found = self._forward(self._named(for_analysis(first.values)), inputs)
        if not agrees(found.cpu(), expected, max(1e-3, 8 * self.layout.precision)):
            raise RuleError("RL-018", "the architecture does not give the log's reference output")
        self._proven_input = inputs


def _random_like(tensor: torch.Tensor, scale: float, generator: torch.Generator) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor
    drawn = torch.randn(tensor.shape, generator=generator) * scale / math.sqrt(max(1, tensor.shape[1:].numel()))
    may_be_variance = tensor.ndim == 1 and bool((tensor >= 0).all())  # A log without names cannot tell.
    return (drawn.abs() if may_be_variance else drawn).to(tensor.device)
