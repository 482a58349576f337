"""Running an architecture graph. Nothing from the log is imported, unpickled or evaluated as code."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pydantic import JsonValue

from flaudit.errors import FlauditError, RuleError
from flaudit.model.budget import Budget, UnfitCallError
from flaudit.model.tensors import for_analysis
from flaudit.roundlog.arrays import FLOAT_TYPES, AnyArray
from flaudit.roundlog.graph import INPUT, PYTHON_OPERATORS, references
from flaudit.roundlog.schema import Graph, Node

Tensors = Mapping[str, torch.Tensor]
# They have no tensor whose device to take.
_MAKERS = ("aten.arange.", "aten.full.", "aten.ones.", "aten.scalar_tensor.", "aten.zeros.")
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "bad_alloc")  # On a CPU, torch has no type for it.
_Reader = Callable[[Mapping[str, Any]], Any]
"""Gives an argument's value, from the results, tensors and constants of one run."""


class GraphFunction:
    """A checked graph as a differentiable function of the model's tensors and a batch of inputs."""

    def __init__(self, graph: Graph, constants: Sequence[AnyArray], device: torch.device | str = "cpu") -> None:
        self._graph, self._device = graph, torch.device(device)
        self._constants = [for_analysis(values).to(device) for values in constants]
        self._affordable: set[torch.Size] = set()
        self._functions = [_function(node.op) for node in graph.nodes]
        self._arguments = [_readers(*call) for call in zip(graph.nodes, self._functions, strict=True)]
        last_use = {used.get("node"): at for at, node in enumerate(graph.nodes) for used in references(node)}
        self._finished: list[list[JsonValue]] = [[] for _ in graph.nodes]
        for name, position in last_use.items():
            if name not in (None, graph.output):
                self._finished[position].append(name)

    def __call__(self, tensors: Tensors, inputs: torch.Tensor) -> torch.Tensor:
        """Return the graph's output. Its cost is checked on the first batch of each shape."""
        if inputs.shape in self._affordable:
            return self.run(tensors, inputs, None)
        budget = Budget(len(inputs))
        output = self.run(tensors, inputs, budget)
        if budget.follows_shapes:
            self._affordable.add(inputs.shape)
        return output

    def run(self, tensors: Tensors, inputs: torch.Tensor, budget: Budget | None) -> torch.Tensor:
        """Return the graph's output, charging each call to the budget if there is one."""
        results: dict[Any, Any] = {INPUT: inputs}
        scopes = {"node": results, "tensor": tensors, "constant": self._constants}
        steps = zip(self._graph.nodes, self._functions, self._arguments, self._finished, strict=True)
        for node, function, (positional, named), finished in steps:
            args, kwargs = [read(scopes) for read in positional], {key: read(scopes) for key, read in named.items()}
            if budget and node.op not in PYTHON_OPERATORS:
                try:
                    budget.charge(node.name, function, args, kwargs)
                except UnfitCallError as error:
                    raise _failure(node, error) from error
            if node.op.startswith(_MAKERS):  # After the budget, which refuses a device that a graph names.
                kwargs["device"] = self._device
            try:
                results[node.name] = function(*args, **kwargs)
            except (RuntimeError, TypeError, ValueError, LookupError, ArithmeticError) as error:
                check_machine(error)
                if self._device.type != "cpu":  # Only the CPU's kernels define what an operator takes.
                    raise FlauditError(f"{node.op} failed on {self._device}: {error}; try --device cpu") from error
                raise _failure(node, error) from error
            for name in finished:
                del results[name]
        output = results[self._graph.output]
        if not isinstance(output, torch.Tensor):
            raise RuleError("RL-018", "the graph's output is not a tensor")
        return output


def check_machine(error: Exception) -> None:
    """Raise the right kind of error if torch ran out of memory or lost its device. No input is to blame then."""
    cause = str(error).partition("\n")[0]
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in cause for sign in _OUT_OF_MEMORY):
        raise MemoryError(cause) from error
    if isinstance(error, torch.AcceleratorError) or cause.startswith(("CUDA", "cuDNN")):
        raise FlauditError(f"the device failed: {cause}; try --device cpu") from error


def _failure(node: Node, error: Exception) -> RuleError:
    cause = str(error).partition("\n")[0]
    return RuleError("RL-018", f"graph node {node.name!r} ({node.op}) failed: {cause}")


def _function(op: str) -> Callable[..., Any]:
    _, name, *overload = op.split(".")
    if op not in PYTHON_OPERATORS:
        aten: Callable[..., Any] = getattr(getattr(torch.ops.aten, name), overload[0])
        return aten
    function = getattr(operator, name)

    def on_sizes(left: Any, right: Any) -> Any:
        # Python would also repeat a list, or grow an integer without end.
        operands = (right,) if name == "getitem" else (left, right)
        if not all(isinstance(operand, int) and abs(operand) < 2**63 for operand in operands):
            raise TypeError("it takes 64-bit integers")
        return function(left, right)

    return on_sizes


def _readers(node: Node, function: Any) -> tuple[list[_Reader], dict[str, _Reader]]:
    """Return how to read a node's arguments. One integer stands for a list of fixed size, as in ATen's signatures."""
    declared = () if node.op in PYTHON_OPERATORS else function._schema.arguments
    sizes = {key: argument.N for at, argument in enumerate(declared) for key in (at, argument.name) if argument.N}

    def reader(key: int | str, argument: Any) -> _Reader:
        read = _reader(argument)
        if key not in sizes or isinstance(argument, list):
            return read
        return lambda scopes: [value] * sizes[key] if type(value := read(scopes)) is int else value

    return [reader(*item) for item in enumerate(node.args)], {key: reader(key, node.kwargs[key]) for key in node.kwargs}


def _reader(argument: Any) -> _Reader:
    """Decode an argument once, since a scan runs the graph for every update."""
    if isinstance(argument, list):
        readers = [_reader(item) for item in argument]
        return lambda scopes: [read(scopes) for read in readers]
    if isinstance(argument, dict):
        ((kind, target),) = argument.items()
        if kind == "float":
            argument = float(target)
        elif kind == "dtype":
            argument = torch.float32 if target in FLOAT_TYPES else getattr(torch, target)
        else:
            return lambda scopes: scopes[kind][target]
    return lambda _: argument
