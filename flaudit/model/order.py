"""Whether a flat vector lists a model's tensors in the order of its state_dict().

A vector in another order replays just as well, and gives a scrambled model. But training follows gradients. So in the
right order, each tensor's step points along the gradient of the change that the whole step makes to the outputs.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from flaudit.errors import InvalidInputError
from flaudit.model.export import analysis_copy, manifest_of
from flaudit.model.factory import build_module
from flaudit.model.fitting import unwrapped
from flaudit.model.logits import logits_among
from flaudit.model.parts import Example, batch_of
from flaudit.model.tensors import for_analysis
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import AnyArray, as_float32
from flaudit.roundlog.schema import Tensor
from flaudit.roundlog.tensor_names import match_tensors

_STEPS, _INPUTS = 6, 16
_LEAD = 0.1  # In mean correlation.
_STANDING_OUT = 1.75  # The right order agrees at least so many times as well as a typical wrong one.
_ALIKE = 0.15  # The correlation between two steps' sizes from which they are more than noise.
_SIGNIFICANT = 4.0  # Standard errors.
_ADVICE = "save the tensors under their names, or join them in the order of the model's state_dict()"
Named = dict[str, torch.Tensor]


class _Order(NamedTuple):
    names: tuple[str, ...]
    is_transposed: bool = False


def check_order(
    module: nn.Module, numbers: Sequence[int], state_at: Callable[[int], Mapping[str, AnyArray]], example: Example
) -> bool:
    """Refuse global models that are flat vectors, if their training contradicts the order of the module's tensors.

    Args:
        module: The model, which is left unchanged.
        numbers: The rounds that have a global model.
        state_at: Returns one of them as it was saved.
        example: Real inputs. Under BatchNorm, the steps tell nothing without several.

    Returns:
        False if the order stays in doubt, because the steps are too few or mostly noise.
    """
    first = state_at(numbers[0])
    held, *_ = match_tensors({name: values.shape for name, values in first.items()}, manifest_of(module)).values()
    if len(held) == 1:
        return True
    reader, orders = _Reader(module, held, example), _orders(held)

    def vector_at(number: int) -> torch.Tensor:
        return for_analysis(as_float32(np.concatenate(list(state_at(number).values()), axis=None)))

    own = _Order(tuple(tensor.name for tensor in held))
    last = vector_at(numbers[-1])
    if len(last) != sum(reader.sizes.values()):
        return True  # The files differ in form, so replay compares their orders.
    if any(name.endswith("running_var") and (values < 0).any() for name, values in reader.read(last, own).items()):
        raise InvalidInputError(f"read in the model's order, the flat vector has negative variances; {_ADVICE}")
    pairs = list(pairwise(numbers))[:: -(-len(numbers) // (_STEPS + 1))]
    if not (reader.can_train and pairs):
        return False
    agreements, sizes = {order: list[float]() for order in (own, *orders)}, []
    for start, end in (map(vector_at, pair) for pair in pairs):
        for order, found in agreements.items():
            try:
                found += reader.agreements(reader.read(start, order), reader.read(end, order))
            except (RuntimeError, ValueError, IndexError):  # The module's own code cannot take these inputs.
                return False
        sizes.append(reader.sizes_of_step(reader.read(end - start, own)))
    mine = np.array(agreements.pop(own))
    means = {order: float(np.mean(found)) for order, found in agreements.items()}
    best = max(means, key=means.__getitem__)
    lead = np.array(agreements[best]) - mine
    # Steps that are mostly noise fit no order well, so only a significant lead counts against them.
    likeness = np.mean([_correlation(*pair) for pair in pairwise(sizes)] or [0])
    is_trained = likeness > max(_ALIKE, _SIGNIFICANT / len(sizes[0]) ** 0.5)
    is_significant = lead.mean() * len(lead) ** 0.5 > _SIGNIFICANT * lead.std()
    if lead.mean() > _LEAD and (is_trained or is_significant):
        raise InvalidInputError(f"by their training, the flat vectors more likely hold {orders[best]}; {_ADVICE}")
    if is_trained and mine.mean() < _STANDING_OUT * np.median(list(means.values())):
        raise InvalidInputError(f"by their training, the flat vectors hold the tensors in another order; {_ADVICE}")
    return bool(is_trained)


def check_logged_order(log: RoundLog, factory: str, samples: AnyArray) -> bool:
    """Do the same for a log that holds a flat vector as its one tensor, since it was written without the module."""
    name, *others = (tensor.name for tensor in log.layout.tensors)
    return bool(others) or check_order(
        unwrapped(build_module(factory)), log.checkpoints, lambda number: {name: log.model(number)}, samples
    )


def _orders(held: Sequence[Tensor]) -> dict[_Order, str]:
    """Return the other orders that programs use, each with its description."""
    names = [tensor.name for tensor in held]
    layers = [name.rpartition(".")[0] for name in names]
    keys: dict[str, Sequence[Any]] = {
        "the tensors in order": range(len(names)),
        "the tensors sorted by name": names,
        "each layer's tensors sorted by name": list(zip(map(layers.index, layers), names, strict=True)),
        "the tensors in reverse": range(len(names), 0, -1),
        "the layers in reverse": [-layers.index(layer) for layer in layers],
        "all parameters before the buffers": [tensor.role in ("buffer", "counter") for tensor in held],
        "all weights before the biases": [len(tensor.shape) < 2 for tensor in held],
    }
    orders: dict[_Order, str] = {}
    for position, (described, key) in enumerate(keys.items()):
        ordered = tuple(names[at] for at in sorted(range(len(names)), key=key.__getitem__))
        orders.setdefault(_Order(ordered), described)
        if position < 2:  # Keras and Flax keep a matrix with its inputs first.
            orders.setdefault(_Order(ordered, is_transposed=True), f"{described}, with each matrix transposed")
    del orders[_Order(tuple(names))]
    return orders


def _correlation(first: torch.Tensor, second: torch.Tensor) -> float:
    first, second = ((values - values.mean()).flatten() for values in (first, second))
    return float(torch.cosine_similarity(first, second, 0, 1e-30).nan_to_num())


class _Reader:
    """Runs the module on any reading of a vector."""

    def __init__(self, module: nn.Module, held: Sequence[Tensor], example: Example) -> None:
        inputs, parts = batch_of(example)
        inputs = as_float32(inputs) if inputs.dtype == np.uint8 and inputs.ndim > 2 else inputs  # Pixels, not ids.
        self._module, self._inputs = analysis_copy(module, parts), for_analysis(inputs[:_INPUTS])
        self._held, self.sizes = {tensor.name: tensor for tensor in held}, {tensor.name: tensor.size for tensor in held}
        self._trained = [tensor.name for tensor in held if tensor.role == "parameter" and not tensor.tied_to]
        norms = [layer for layer in self._module.modules() if getattr(layer, "track_running_stats", False)]
        for layer in norms:  # Training normalised by the batch.
            for name in ("running_mean", "running_var"):
                layer.register_buffer(name, None)
        self.can_train = len(inputs) > 1 or not norms

    def read(self, vector: torch.Tensor, order: _Order) -> Named:
        named = {}
        for name, flat in zip(order.names, vector.split([self.sizes[name] for name in order.names]), strict=True):
            shape = self._held[name].shape
            if order.is_transposed and len(shape) > 1:
                flat = flat.view(*shape[2:], shape[1], shape[0]).movedim((-1, -2), (0, 1))
            named[name] = flat.reshape(shape)
        return named

    def agreements(self, start: Named, end: Named) -> list[float]:
        """Return the correlation of each parameter's step with the gradient of the change in the outputs."""
        weights = {name: start[name].clone().requires_grad_() for name in self._trained}
        with torch.enable_grad():
            outputs = self._outputs(start | weights)
        change = self._outputs(end).detach() - outputs.detach()
        gradients = torch.autograd.grad(outputs, list(weights.values()), change, materialize_grads=True)
        return list(map(_correlation, (end[name] - start[name] for name in weights), gradients))

    def sizes_of_step(self, step: Named) -> torch.Tensor:
        """Return how far each weight moved, against the others of its tensor."""
        sizes = (step[name].abs().flatten() for name in self._trained)
        return torch.cat([(size / size.mean()).nan_to_num(1) for size in sizes])

    def _outputs(self, named: Named) -> torch.Tensor:
        tensors = self._held.values()
        used = {one.name: named[one.name] for one in tensors if one.role in ("parameter", "frozen") and not one.tied_to}
        return logits_among(torch.func.functional_call(self._module, used, (self._inputs,)))
