"""Describing a live torch module as data. This runs in the operator's own, trusted process."""

import copy
import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from pydantic import JsonValue
from torch import fx, nn
from torch.export.graph_signature import OutputKind

from flaudit.errors import InsufficientEvidenceError
from flaudit.model.interpreter import check_machine
from flaudit.model.logits import logits_among
from flaudit.model.parts import take_rows
from flaudit.model.tensors import for_analysis, to_numpy
from flaudit.roundlog.arrays import AnyArray, describe
from flaudit.roundlog.graph import INPUT, OPERATORS
from flaudit.roundlog.schema import Graph, Node, Part, Tensor

_ATEN = torch.ops.aten
_DROPOUTS = {f"aten.{kind}dropout.default" for kind in ("", "feature_", "alpha_", "feature_alpha_")}
_SYNONYMS = {
    "aten._to_copy.default": "aten.to.dtype_layout",
    "aten._unsafe_view.default": "aten.reshape.default",
    "aten.empty.memory_format": "aten.zeros.default",
    "aten.empty_like.default": "aten.zeros_like.default",
    "aten.fill.Scalar": "aten.full_like.default",
    "aten.lift_fresh_copy.default": "aten.alias.default",
    "aten.view.default": "aten.reshape.default",  # A view needs a memory layout, which the graph does not keep.
    "aten.zero.default": "aten.zeros_like.default",
}
_PLACEMENT_ARGUMENTS = {"device", "layout", "memory_format", "pin_memory"}  # They never change a value.


class UnsupportedModelError(InsufficientEvidenceError):
    """The module cannot be written as a graph of allowed operators."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the architecture cannot be stored in the log: {cause}")


def manifest_of(module: nn.Module) -> list[Tensor]:
    """Return the module's state in order, with roles and ties."""
    owners: dict[int, str] = {}
    tensors = []
    for name, tensor in module.state_dict(keep_vars=True).items():
        owner = owners.setdefault(id(tensor), name)
        if isinstance(tensor, nn.Parameter):
            role = "parameter" if tensor.requires_grad else "frozen"
        else:
            role = "buffer" if tensor.is_floating_point() else "counter"
        tensors.append(
            Tensor(
                name=name,
                shape=tuple(tensor.shape),
                dtype=_type_name(tensor.dtype),
                role=role,
                tied_to=None if owner == name else owner,
                value=describe(to_numpy(tensor)) if role == "frozen" and owner == name else None,
            )
        )
    return tensors


def copy_of(module: nn.Module) -> nn.Module:
    """Return a copy on the CPU."""
    # weight_norm and pruning keep a computed weight on the layer, which deepcopy refuses.
    kept = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, torch.Tensor))
    return copy.deepcopy(module, {id(tensor): tensor.detach().clone() for tensor in kept if not tensor.is_leaf}).cpu()


def analysis_copy(module: nn.Module, parts: Sequence[Part] | None = None) -> nn.Module:
    """Return a float32 copy on the CPU in evaluation mode, leaving the module as it is."""
    copied = copy_of(module).float().eval()
    if parts:
        take_rows(copied, parts)
    elif (
        getattr(copied, "main_input_name", None) == "input_ids"
        and getattr(copied.config, "pad_token_id", None) is not None
    ):
        copied.register_forward_pre_hook(_with_attention_mask, with_kwargs=True)
    for layer in copied.modules():
        if isinstance(layer, nn.TransformerEncoder | nn.TransformerDecoder):
            layer.register_forward_pre_hook(_without_causal_guess, with_kwargs=True)
        if isinstance(layer, nn.TransformerEncoder):
            layer.use_nested_tensor = False  # That path zeroes padded places, but only without gradients.
    return copied


def _with_attention_mask(layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    # Given only token ids, a Hugging Face model attends to their padding.
    return args, {"attention_mask": (args[0] != layer.config.pad_token_id).long()} | kwargs


def _without_causal_guess(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    # Left to guess whether a mask is causal, torch looks at its values, which cannot be traced.
    hint, position = ("is_causal", 3) if isinstance(layer, nn.TransformerEncoder) else ("tgt_is_causal", 6)
    return args, kwargs if len(args) > position else kwargs | {hint: bool(kwargs.get(hint))}


def export_graph(module: nn.Module, example: AnyArray) -> tuple[Graph, list[AnyArray]]:
    """Return the module's graph, for any batch size, and the constants that it refers to.

    Args:
        module: A result of `analysis_copy`.
        example: A batch of inputs.

    Raises:
        UnsupportedModelError: The module cannot be traced, or uses an operator outside the allow-list.
    """
    program = _traced(module, for_analysis(np.stack([example[0]] * 2)))  # A batch of 1 would be fixed into the graph.
    state_names = set(module.state_dict())
    constants: list[AnyArray] = []
    known: dict[str, JsonValue] = {}
    for spec in program.graph_signature.input_specs:
        if spec.target is None:
            known[spec.arg.name] = {"node": INPUT}
        elif spec.target in state_names:
            known[spec.arg.name] = {"tensor": spec.target}
        else:
            known[spec.arg.name] = {"constant": len(constants)}
            constants.append(to_numpy(program.constants[spec.target]).copy())
    calls, result = _needed(program)
    nodes = [node for call in calls if (node := _translate(call, known)) is not None]
    match known[result.name]:
        case {"node": str(output)}:
            return Graph(nodes=nodes, output=output, constants=list(map(describe, constants))), constants
    raise UnsupportedModelError("its output does not depend on its input")


def _traced(module: nn.Module, batch: torch.Tensor) -> torch.export.ExportedProgram:
    """Return the module's logits as a program that changes nothing in place."""
    logging.getLogger("torch.export").setLevel(logging.ERROR)
    picking = module.register_forward_hook(lambda _module, _inputs, output: logits_among(output))
    try:
        with picking, warnings.catch_warnings(action="ignore"):  # Of torch's own recurrent layers.
            program = torch.export.export(module, (batch,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
            # Each further pass takes as long as the first.
            # Torch rewrites each change, and every view that sees it. Its pure copy has no derivative.
            overwriting = dict.fromkeys([_ATEN.copy.default, _ATEN.fill.Tensor], _overwritten)
            if not all(map(_is_pure, program.graph.nodes)):
                program = program.run_decompositions(overwriting)
            if any(hasattr(call.target, "_schema") and not _is_known(call.target) for call in _needed(program)[0]):
                # Torch can write most of its operators in simpler ones, which keeps the allow-list short.
                simpler = {op: rule for op, rule in torch.export.default_decompositions().items() if not _is_known(op)}
                program = program.run_decompositions(simpler | overwriting | {_ATEN.embedding_bag.padding_idx: _bags})
            return program
    except Exception as error:  # Tracing runs the module's own code, which may raise anything.
        check_machine(error)
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise UnsupportedModelError(f"torch could not trace it: {cause}") from error


def _needed(program: torch.export.ExportedProgram) -> tuple[list[fx.Node], fx.Node]:
    """Return the calls on which the result depends, and that result."""
    outputs: Any = program.graph.output_node().args[0]
    results = zip(program.graph_signature.output_specs, outputs, strict=True)
    (result,) = (node for spec, node in results if spec.kind == OutputKind.USER_OUTPUT)
    needed = {result}
    for call in reversed(program.graph.nodes):
        needed.update(call.all_input_nodes if call in needed else ())
    return [call for call in program.graph.nodes if call in needed and call.op == "call_function"], result


def _is_known(op: object) -> bool:
    """Return whether `_translate` takes an operator as it is."""
    name = _SYNONYMS.get(str(op), str(op))
    return name in OPERATORS or name in _DROPOUTS or name.startswith(("aten.to.", "aten._native_batch_norm_legit"))


def _is_pure(call: fx.Node) -> bool:
    """Return whether a call changes nothing, and is not a block such as `torch.no_grad`, which may."""
    return call.op != "get_attr" and not (hasattr(call.target, "_schema") and call.target._schema.is_mutable)


def _overwritten(target: torch.Tensor, source: torch.Tensor, *_: object) -> torch.Tensor:
    return source.to(target.dtype).expand_as(target).clone()


def _bags(
    table: Any, ids: Any, starts: Any, _scale: Any, mode: int, _sparse: Any, factors: Any, _last: Any, padding: Any
) -> tuple[torch.Tensor, ...]:
    """An EmbeddingBag's sum or mean, for bags of one length. Any other use fails the graph's proof."""
    ids = ids.reshape(starts.shape[0], -1, 1)
    counts = ids != (-1 if padding is None else padding)
    sums = (table[ids[..., 0]] * (counts if factors is None else counts * factors.reshape(ids.shape))).sum(dim=1)
    return sums / counts.sum(dim=1).clamp(min=1) if mode else sums, starts, starts, starts


def _translate(call: fx.Node, known: dict[str, JsonValue]) -> Node | None:
    is_aten = hasattr(call.target, "_schema")
    op, args = str(call.target) if is_aten else f"python.{getattr(call.target, '__name__', call.target)}", call.args
    is_normalised = op == "python.getitem" and "_native_batch_norm_legit" in str(getattr(args[0], "target", ""))
    if (op in _DROPOUTS and not args[2]) or is_normalised:
        known[call.name] = _encode(args[0], known)
        return None
    match op:
        case "aten.to.device":
            op, args = "aten.to.dtype", (args[0], args[2])
        case "aten._native_batch_norm_legit_no_training.default":
            op, args = "aten.batch_norm.default", (*args[:5], False, *args[5:], False)
        case "aten._native_batch_norm_legit.no_stats":
            op, args = "aten.batch_norm.default", (*args[:3], None, None, *args[3:], False)
        case "aten.instance_norm.default" if not args[5]:  # It would write its running statistics back.
            op = "aten.batch_norm.default"
    op = _SYNONYMS.get(op, op)
    if op not in OPERATORS:
        raise UnsupportedModelError(f"operator {op!r} is not on the allow-list")
    known[call.name] = {"node": call.name}
    return Node(
        name=call.name,
        op=op,
        args=[_encode(argument, known) for argument in args],
        kwargs={key: _encode(value, known) for key, value in call.kwargs.items() if key not in _PLACEMENT_ARGUMENTS},
    )


def _encode(argument: Any, known: Mapping[str, JsonValue]) -> JsonValue:
    match argument:
        case fx.Node():
            return known[argument.name]
        case list() | tuple():
            return [_encode(item, known) for item in argument]
        case torch.dtype():
            return {"dtype": _type_name(argument)}
        case float() if math.isinf(argument):
            return {"float": str(argument)}
        case None | bool() | int() | float() | str():
            return argument
    raise UnsupportedModelError(f"it passes {argument!r} to an operator")


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
