"""Describing a real run, from the operator's module and the first global model as a server has it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from flaudit.model.export import UnsupportedModelError, copy_of, manifest_of
from flaudit.model.fitting import left_to, locally_trained, unwrapped
from flaudit.model.parts import Example
from flaudit.model.preamble import frozen_arrays, preamble_of
from flaudit.model.tensors import to_numpy, to_torch
from flaudit.roundlog.arrays import AnyArray, describe
from flaudit.roundlog.intake import under_own_names
from flaudit.roundlog.schema import LOCAL_TENSORS, NO_GRAPH, Tensor
from flaudit.roundlog.writer import Preamble


def preamble_at(
    module: nn.Module, first: Mapping[str, AnyArray], example: Example | None, *, may_thaw: bool = False, **facts: Any
) -> Preamble:
    """Describe a run that starts at `first`. If the architecture cannot be stored, the run's source says why.

    Args:
        module: The model, which is left unchanged. It supplies what `first` may leave out.
        first: The first global model.
        example: A batch of inputs; without it there is no architecture and no reference.
        may_thaw: Whether to count every parameter in `first` as trained, since it may be unfrozen later.
        **facts: The remaining arguments of `preamble_of`.

    Raises:
        InvalidInputError: The state or the example does not fit the module.
    """
    module = copy_of(unwrapped(module))
    tensors = manifest_of(module)
    named = under_own_names(first, tensors)
    absent = left_to(module, tensors, named)
    module.load_state_dict({name: to_torch(values) for name, values in named.items()}, strict=False)
    for name, parameter in module.named_parameters():
        if may_thaw and name in named and parameter.is_floating_point():
            parameter.requires_grad_()
    if local := locally_trained(tensors, absent):
        facts["source"] = facts["source"] | {LOCAL_TENSORS: [*local]}
    tensors = [_frozen(tensor, module) if tensor.name in absent else tensor for tensor in manifest_of(module)]
    if example is None:
        return Preamble(Preamble.without_module(tensors, **facts).run, frozen_arrays(module, tensors))
    with torch.random.fork_rng(devices=[]):  # A module may draw numbers even in evaluation mode.
        try:
            return preamble_of(module, example, tensors=tensors, **facts)
        except UnsupportedModelError as error:
            facts["source"] = facts["source"] | {NO_GRAPH: str(error)}
            return preamble_of(module, example, tensors=tensors, with_graph=False, **facts)


def _frozen(tensor: Tensor, module: nn.Module) -> Tensor:
    if tensor.role == "frozen":
        return tensor
    value = None if tensor.tied_to else describe(to_numpy(module.state_dict()[tensor.name]))
    return tensor.model_copy(update={"role": "frozen", "value": value})
