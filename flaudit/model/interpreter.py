"""Running an architecture graph. Nothing from the log is imported, unpickled or evaluated as code."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from pydantic import JsonValue

from flaudit.errors import RuleError
from flaudit.model.budget import Budget
from flaudit.model.shortcuts import shortened
from flaudit.model.tensors import for_analysis
from flaudit.roundlog.arrays import FLOAT_TYPES, AnyArray
from flaudit.roundlog.graph import INPUT, PYTHON_OPERATORS, references
from flaudit.roundlog.schema import Graph

Tensors = Mapping[str, torch.Tensor]
_MAKERS = ("aten.arange.", "aten.full.", "aten.ones.", "aten.zeros.")  # They have no tensor whose device to take.
_Reader = Callable[[Mapping[str, Any]], Any]
"""Gives an argument's value, from the results, tensors and constants of one run."""


class GraphFunction:
    """A checked graph as a differentiable function of the model's tensors and a batch of inputs."""

    def __init__(self, graph: Graph, constants: Sequence[AnyArray], device: torch.device | str = "cpu") -> None:
        self._graph, self._device = graph, device
        self._constants = [for_analysis(values).to(device) for values in constants]
        self._affordable: set[torch.Size] = set()
        self._functions = [(one := _function(node.op), shortened(node.op, one)) for node in graph.nodes]
        self._arguments = [(_reader(list(node.args)), _keyword_reader(node.kwargs)) for node in graph.nodes]
        last_use = {one["node"]: at for at, node in enumerate(graph.nodes) for one in references(node) if "node" in one}
        self._finished: list[list[JsonValue]] = [[] for _ in graph.nodes]
        for name, position in last_use.items():
            if name != graph.output:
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
        for node, (function, call), (read_args, read_kwargs), finished in steps:
            args, kwargs = read_args(scopes), read_kwargs(scopes)
            try:
                if budget and node.op not in PYTHON_OPERATORS:
                    budget.charge(node.name, function, args, kwargs)
                if node.op.startswith(_MAKERS):  # After the budget, which refuses a device that a graph names.
                    kwargs["device"] = self._device
                results[node.name] = call(*args, **kwargs)
            except (RuntimeError, TypeError, ValueError, LookupError, ArithmeticError, AttributeError) as error:
                cause = str(error).partition("\n")[0]
                if "can't allocate memory" in cause:  # The machine's fault, not the log's.
                    raise MemoryError from error
                raise RuleError("RL-018", f"graph node {node.name!r} ({node.op}) failed: {cause}") from error
            for name in finished:
                del results[name]
        output = results[self._graph.output]
        if not isinstance(output, torch.Tensor):
            raise RuleError("RL-018", "the graph's output is not a tensor")
        return output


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


def _keyword_reader(arguments: Mapping[str, Any]) -> _Reader:
    readers = {key: _reader(argument) for key, argument in arguments.items()}
    return lambda scopes: {key: read(scopes) for key, read in readers.items()}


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
