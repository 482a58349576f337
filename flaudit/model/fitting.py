"""Running the operator's own module on a log's tensors, in place of a graph."""

import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext

import torch
from torch import nn

from flaudit.errors import InvalidInputError
from flaudit.model.export import analysis_copy, manifest_of
from flaudit.model.factory import build_module
from flaudit.model.interpreter import Tensors, check_machine
from flaudit.model.logits import logits_among
from flaudit.roundlog import Layout, RoundLog
from flaudit.roundlog.schema import Tensor
from flaudit.roundlog.tensor_names import match_tensors


def module_function(
    built: nn.Module, factory: str, log: RoundLog, device: torch.device
) -> tuple[Callable[[Tensors, torch.Tensor], torch.Tensor], bool, Layout]:
    """Return the module that `factory` built as a function of the log's tensors and a batch of inputs.

    Also return whether it supplies tensors that training changes and that the log lacks, and the log's layout with
    the module's tensors in place of one flat vector.
    """
    built = unwrapped(built)
    module, tensors = analysis_copy(built, log.run.input.parts if log.run.input else None), manifest_of(built)
    try:
        match = match_tensors({tensor.name: tensor.shape for tensor in log.run.tensors}, tensors)
        logged = [tensor for held in match.values() for tensor in held]
        absent = left_to(built, tensors, {tensor.tied_to or tensor.name for tensor in logged})
        check_repeatable(built, factory, absent)
    except InvalidInputError as error:
        raise InvalidInputError(f"--model {factory!r} does not fit the log: {error}") from error
    module.to(device)
    buffers = dict(module.named_buffers(remove_duplicate=False))  # A log without names calls them parameters.
    ties = {tensor.name: tensor.tied_to for tensor in tensors if tensor.tied_to}
    in_use = threading.Lock()  # A functional call swaps the module's tensors while it runs.

    def forward(given: Tensors, inputs: torch.Tensor) -> torch.Tensor:
        named = {}
        for name, held in match.items():
            # One split has one cheap gradient; slices would each allocate a whole vector for theirs.
            for own, piece in zip(held, given[name].flatten().split([own.size for own in held]), strict=True):
                values = piece.detach().to(buffers[own.name].dtype) if own.name in buffers else piece
                named[own.tied_to or own.name] = values.view(own.shape)
        named |= {alias: named[owner] for alias, owner in ties.items() if owner in named}
        with in_use, nullcontext() if device.type == "cpu" else device:  # For what it makes, such as a mask.
            try:
                output = torch.func.functional_call(module, named, (inputs,), tie_weights=False)
            except (RuntimeError, ValueError, IndexError) as error:
                check_machine(error)
                shape = list(inputs.shape[1:])
                raise InvalidInputError(f"--model {factory!r} fails on an input of shape {shape}: {error}") from error
        return logits_among(output)

    parts = [Tensor(name=tensor.name, shape=tensor.shape, dtype="float32") for tensor in logged]
    return forward, bool(locally_trained(tensors, absent)), log.layout if log.run.tensors[1:] else Layout(parts)


def locally_trained(tensors: Sequence[Tensor], absent: Collection[str]) -> list[str]:
    """Return those of the absent tensors that each site trains for itself, and that are no part of a frozen base."""
    bases = {tensor.name.rpartition(".")[0] for tensor in tensors if tensor.role == "frozen"}
    moving = (tensor.name for tensor in tensors if tensor.role != "counter")
    return [name for name in moving if name in absent and name.rpartition(".")[0] not in bases]


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the model inside DataParallel or torch.compile, which can be neither traced nor given other weights."""
    is_wrapper = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = dict(module.named_children()).get("module" if is_wrapper else "_orig_mod")
    return module if inner is None else unwrapped(inner)


def left_to(module: nn.Module, tensors: Sequence[Tensor], given: Collection[str]) -> set[str]:
    """Return the tensors that the module must supply. A trained one must normalise: FedBN never shares such layers."""
    absent = {tensor.name for tensor in tensors if (tensor.tied_to or tensor.name) not in given}
    for name, parameter in module.named_parameters():
        layer = type(module.get_submodule(name.rpartition(".")[0]))
        if name in absent and parameter.requires_grad and "Norm" not in layer.__name__:
            raise InvalidInputError(
                f"tensor {name!r} is missing; if the server never held it, "
                "have the model load its real values and set requires_grad to False"
            )
    return absent


def check_repeatable(module: nn.Module, factory: str, absent: Collection[str]) -> None:
    """Refuse to take tensors from a module if its factory gives other values each time."""
    first, again = module.state_dict(), unwrapped(build_module(factory)).state_dict() if absent else {}
    for name in sorted(absent):
        if not torch.equal(first[name].cpu(), again[name].cpu()):
            raise InvalidInputError(
                f"it lacks the frozen tensor {name!r}, which --model sets at random; "
                "the factory must load the base model that the clients used"
            )
