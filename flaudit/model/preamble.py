"""Building a log's run record from a live torch module."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

import numpy as np
import torch
from pydantic import JsonValue
from torch import nn

from flaudit.aggregation import Aggregation
from flaudit.errors import InvalidInputError, RuleError
from flaudit.model.export import UnsupportedModelError, analysis_copy, export_graph, manifest_of
from flaudit.model.inputs import describe_input
from flaudit.model.interpreter import GraphFunction, check_machine
from flaudit.model.logits import logits_among
from flaudit.model.network import agrees
from flaudit.model.parts import Example, batch_of, joined
from flaudit.model.tensors import for_analysis, to_numpy
from flaudit.roundlog import names
from flaudit.roundlog.arrays import AnyArray, describe
from flaudit.roundlog.schema import FORMAT, VERSION, Input, Preprocessing, Reference, Run, Task, Tensor
from flaudit.roundlog.writer import Preamble

_TRIAL_BATCH = 3  # Neither the reference's size, nor the size at which the graph is traced.


def preamble_of(
    module: nn.Module,
    example: Example,
    aggregation: Aggregation,
    *,
    with_graph: bool = True,
    preprocessing: Preprocessing | None = None,
    class_names: Sequence[str] | None = None,
    source: dict[str, JsonValue] | None = None,
    tensors: Sequence[Tensor] | None = None,
    task: Task | None = None,
) -> Preamble:
    """Describe a run whose first stored model is the module's present state.

    Args:
        module: The model, which is left unchanged.
        example: A batch of inputs, by name if there are several. Its values are not stored: logs are passed around.
        aggregation: The server's rule.
        with_graph: Whether to store the architecture.
        preprocessing: How an image file becomes an input, if the inputs are images.
        class_names: The name of each logit.
        source: Free-form provenance.
        tensors: The manifest, if more is frozen than the module says.
        task: What the model's outputs mean.

    Raises:
        InvalidInputError: The example is not a batch of the module's inputs.
        UnsupportedModelError: The architecture was asked for, and cannot be stored.
    """
    named = example if isinstance(example, Mapping) else {}
    example, parts = batch_of(example)
    if example.ndim < 2 or not example.size:
        raise InvalidInputError(f"the example has shape {list(example.shape)}, but must be a batch of inputs")
    tensors = tensors or manifest_of(module)
    arrays = frozen_arrays(module, tensors)
    evaluated = analysis_copy(module, parts)
    tables = [layer for layer in evaluated.modules() if isinstance(layer, nn.Embedding)]
    is_pixels = example.dtype == np.uint8 and (example.ndim > 2 or not tables)
    is_tokens = example.dtype.kind in "iu" and not is_pixels

    def made_up(count: int) -> AnyArray:
        drawn = {
            name: _made_up_input(values, count, is_tokens=values.dtype.kind in "biu") for name, values in named.items()
        }
        return joined(drawn, parts, "the example") if parts else _made_up_input(example, count, is_tokens=is_tokens)

    probe = made_up(1)
    try:
        output, words = _run(evaluated, for_analysis(probe), tables)
    except Exception as error:  # The module's own code may raise anything.
        check_machine(error)
        raise InvalidInputError(
            f"the model fails on the example, a batch of shape {list(example.shape)}: {error}"
        ) from error
    classes = max(2, output.shape[1] if output.ndim > 2 else output.numel())  # A map has its classes first.
    if class_names and len(class_names) != classes:
        raise InvalidInputError(f"there are {len(class_names)} class names for {classes} classes")
    arrays |= {names.REFERENCE_INPUT: probe, names.REFERENCE_OUTPUT: to_numpy(output)}
    graph = None
    if with_graph:
        graph, constants = export_graph(evaluated, probe)
        arrays |= {names.constant(at): values for at, values in enumerate(constants)}
        batches = [probe, made_up(_TRIAL_BATCH)]
        batches += [4 * batches[1] - 2] if is_pixels else [example[:_TRIAL_BATCH].astype(probe.dtype)]
        _prove(GraphFunction(graph, constants), evaluated, tensors, batches)
    several = parts and Input(shape=example.shape[1:], parts=parts)
    run = Run(
        format=FORMAT,
        version=VERSION,
        tensors=tensors,
        aggregation=aggregation,
        input=several or describe_input(example, words, preprocessing, is_tokens=is_tokens),
        class_names=class_names,
        task=task,
        graph=graph,
        reference=Reference(input=describe(probe), output=describe(to_numpy(output))),
        source=source or {},
    )
    return Preamble(run, arrays)


def frozen_arrays(module: nn.Module, tensors: Sequence[Tensor]) -> dict[str, AnyArray]:
    """Return the values that are stored once, by their names in the container."""
    state = module.state_dict()
    return {names.frozen(at): to_numpy(state[tensor.name]) for at, tensor in enumerate(tensors) if tensor.value}


@torch.no_grad()
def _prove(graph: GraphFunction, module: nn.Module, tensors: Sequence[Tensor], batches: Sequence[AnyArray]) -> None:
    """Refuse a graph that differs from the module. Zeros in initial weights hide much, so each batch moves them."""
    generator = torch.Generator().manual_seed(0)
    for batch in map(for_analysis, batches):
        state = module.state_dict()
        try:
            traced = graph(state, batch).clone()
        except RuleError as error:
            raise UnsupportedModelError(error.message) from error
        try:
            expected = logits_among(module(batch.clone()))
        except Exception as error:  # The module's own code may raise anything.
            check_machine(error)
            raise UnsupportedModelError(f"the module fails where its traced graph does not: {error}") from error
        if not agrees(traced.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0)):
            raise UnsupportedModelError("its traced graph gives other outputs than the module")
        for values in (state[tensor.name] for tensor in tensors if tensor.role in ("parameter", "buffer")):
            noise = 0.2 * torch.randn(values.shape, generator=generator) / max(1, values.shape[1:].numel()) ** 0.5
            values.add_(noise.abs() if values.any() and (values >= 0).all() else noise)  # It may be a variance.


def _run(
    module: nn.Module, inputs: torch.Tensor, tables: Sequence[nn.Embedding]
) -> tuple[torch.Tensor, nn.Embedding | None]:
    """Return the module's output, and the embedding in which it looks up the whole input, if any."""
    given: list[nn.Embedding] = []

    def note(table: nn.Embedding, args: tuple[torch.Tensor, ...]) -> None:
        if args and args[0].numel() == inputs.numel() and torch.equal(args[0].flatten(), inputs.flatten()):
            given.append(table)

    with ExitStack() as hooks, torch.no_grad():
        for table in tables:
            hooks.enter_context(table.register_forward_pre_hook(note))
        return logits_among(module(inputs.clone())).clone(), next(iter(given), None)


def _made_up_input(example: AnyArray, count: int, *, is_tokens: bool) -> AnyArray:
    rng, shape = np.random.default_rng(0), (count, *example.shape[1:])
    if is_tokens:
        return rng.integers(int(example.min()), int(example.max()), shape, endpoint=True, dtype=np.int64)
    return rng.random(shape, np.float32)
