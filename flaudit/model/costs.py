"""Upper bounds on what one operator call takes, from its arguments' shapes, before anything is allocated.

Torch's meta device would give the result's shape, but not the work, nor what an operator holds on the way.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from torch import Tensor

_OVERHEAD = 2**10  # What one more tensor, or one more step of a loop, counts as.


class Cost(NamedTuple):
    """What a call takes.

    Attributes:
        values: How many it makes or goes through, and gradients may keep.
        products: Its multiply-adds.
        scratch: How many values it holds only while it runs.
    """

    values: int
    products: int = 0
    scratch: int = 0


def cost_of(name: str, arguments: Mapping[str, Any]) -> Cost:
    """Return the bound for an ATen operator, given without its overload, and all of its arguments by name."""
    rule: Callable[..., Cost] = _RULES.get(name) or _elementwise
    return rule(**arguments)


def is_elementwise(name: str) -> bool:
    """Return whether an operator's cost is that of its operands broadcast together, which may then be numbers."""
    return name not in _RULES


def _extent(*shapes: Iterable[int]) -> int:
    # An empty axis counts as 1, because a sum over it is not empty.
    return math.prod(max(1, length) for shape in shapes for length in shape)


def _broadcast(shapes: Iterable[Sequence[int]]) -> int:
    return _extent(map(max, zip_longest(*map(reversed, shapes), fillvalue=1)))


def _shapes(arguments: Iterable[Any]) -> list[Sequence[int]]:
    return [argument.shape for argument in arguments if isinstance(argument, Tensor)]


def _per_axis(given: Sequence[int], axes: int) -> list[int]:
    return list(given) * (axes if len(given) == 1 else 1)


def _elementwise(**arguments: Any) -> Cost:
    return Cost(_broadcast(_shapes(arguments.values())))


def _like_largest(**arguments: Any) -> Cost:
    return Cost(max(map(_extent, _shapes(arguments.values()))))


def _filled(size: Sequence[int], **_: Any) -> Cost:
    return Cost(_extent(size))


def _arange(end: float, start: float = 0, step: float = 1, **_: Any) -> Cost:
    if not all(abs(number) < 2**53 for number in (start, end, step)):
        raise ValueError("its bounds and step must be below 2**53")
    # For an integer type, torch drops the step's fraction, which at most doubles the length.
    return Cost(2 * math.ceil(abs((end - start) / step)) + 2)


def _pad(self: Tensor, pad: Sequence[int], **_: Any) -> Cost:
    added = [max(0, before) + max(0, after) for before, after in zip(pad[::2], pad[1::2], strict=True)]
    return Cost(_extent(map(sum, zip_longest(reversed(self.shape), added, fillvalue=0))))


def _joined(tensors: Sequence[Tensor], **_: Any) -> Cost:
    return Cost(sum(map(_extent, _shapes(tensors))))


def _pieces(self: Tensor, dim: int, chunks: int = 0, split_size: int = 1, split_sizes: Sequence[int] = ()) -> Cost:
    count = max(chunks, len(split_sizes)) or self.shape[dim] // max(1, split_size) + 1
    return Cost(_extent(self.shape) + _OVERHEAD * count)


def _index(self: Tensor, indices: Sequence[Tensor | None]) -> Cost:
    picks, kept = [], list(self.shape)
    axis = 0
    for index in indices:
        is_mask = index is not None and index.element_size() == 1
        used = index.ndim if index is not None and is_mask else 1
        if index is not None:
            picks.append([index.numel()] if is_mask else list(index.shape))
            kept[axis : axis + used] = [1] * used
        axis += used
    return Cost(_broadcast(picks) * _extent(kept))


def _index_select(self: Tensor, dim: int, index: Tensor) -> Cost:
    return Cost(_extent(self.shape, index.shape) // max(1, self.shape[dim] if self.ndim else 1))


def _matrices(first: Sequence[int], second: Sequence[int]) -> Cost:
    batch = _broadcast([first[:-2], second[:-2]])
    values = batch * _extent(first[-2:-1], second[-1:] if len(second) > 1 else ())
    # Broadcast operands are copied.
    return Cost(values, values * _extent(first[-1:]), batch * _extent(first[-2:]) + _copies(batch, second))


def _copies(batch: int, shape: Sequence[int]) -> int:
    return batch * _extent(shape[-2:]) if len(shape) > 2 else 0


def _product(**arguments: Any) -> Cost:
    return _matrices(*_shapes(arguments.values())[-2:])


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Cost:
    cost = _matrices(input.shape, weight.shape[::-1])
    if bias is not None and bias.ndim > min(1, weight.ndim - 1):
        return cost._replace(values=cost.values * _extent(bias.shape))
    return cost


def _einsum(equation: str, tensors: Sequence[Tensor], **_: Any) -> Cost:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    lengths: dict[str, int] = defaultdict(int)
    unnamed = []
    for term, tensor in zip(terms.split(","), tensors, strict=True):
        before, _dots, after = term.partition("...")
        end = tensor.ndim - len(after)
        unnamed.append(tensor.shape[len(before) : end])
        for letter, length in zip(before + after, (*tensor.shape[: len(before)], *tensor.shape[end:]), strict=True):
            lengths[letter] = max(lengths[letter], length)
    products = _broadcast(unnamed) * _extent(lengths.values()) * len(tensors)
    if len(tensors) > 2:  # Any part of the whole product may be held on the way.
        return Cost(products, products)
    kept = [length for letter, length in lengths.items() if (letter in result if arrow else terms.count(letter) == 1)]
    return Cost(_broadcast(unnamed) * _extent(kept), products)


def _attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, **_: Any) -> Cost:
    if key.shape[:-1] != value.shape[:-1] or not all(operand.numel() for operand in (query, key, value)):
        raise ValueError("it needs queries, and one value for each key")  # Torch would divide by zero heads.
    rows = _broadcast(shape[:-2] for shape in _shapes([query, key, value, attn_mask]))
    queries, keys = max(1, query.shape[-2]), max(1, key.shape[-2])
    width = max(1, query.shape[-1]) + max(1, value.shape[-1])
    return Cost(rows * queries * (keys + width), rows * queries * keys * width, rows * keys * width)


def _places(lengths: Sequence[int], kernel: Sequence[int], stride: Any, padding: Any) -> int:
    """Return at most how many places a window takes."""
    if isinstance(padding, str):
        return _extent(lengths)
    axes = zip(lengths, kernel, _per_axis(stride, len(kernel)), _per_axis(padding, len(kernel)), strict=True)
    return _extent((length + 2 * pad - size) // step + 2 for length, size, step, pad in axes)


def _convolution(input: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, **_: Any) -> Cost:
    kernel = weight.shape[2:]
    leading, lengths = input.shape[: -len(kernel)], input.shape[-len(kernel) :]
    places = _extent(leading[:-1]) * _places(lengths, kernel, stride, padding)
    # Some kernels copy the input with its padding, and others copy each window.
    reach = [step * size for step, size in zip(_per_axis(dilation, len(kernel)), kernel, strict=True)]
    sides = [0] * len(kernel) if isinstance(padding, str) else _per_axis(padding, len(kernel))
    padded = _extent(leading, map(sum, zip(lengths, reach, sides, sides, strict=True)))
    windows = places * _extent(leading[-1:], kernel)
    return Cost(places * _extent(weight.shape[:1]), places * _extent(weight.shape), max(padded, windows))


def _transposed_convolution(
    input: Tensor, weight: Tensor, stride: Any, output_padding: Any, groups: int, dilation: Any, **_: Any
) -> Cost:
    kernel = weight.shape[2:]
    batch, lengths = input.shape[: -len(kernel) - 1], input.shape[-len(kernel) :]
    options = (_per_axis(option, len(kernel)) for option in (stride, dilation, output_padding))
    axes = zip(lengths, kernel, *options, strict=True)
    reached = _extent(length * step + size * spacing + extra for length, size, step, spacing, extra in axes)
    windows = _extent(batch, lengths, weight.shape[1:], [groups])
    return Cost(reached * _extent(batch, weight.shape[1:2], [groups]), _extent(input.shape, weight.shape[1:]), windows)


def _upsampling(input: Tensor, output_size: Any, scale_factors: Any, **_: Any) -> Cost:
    lengths = input.shape[2:]
    made = output_size or [
        math.ceil(length * scale) for length, scale in zip(lengths, scale_factors or (), strict=True)
    ]
    # Each axis has a table of up to four positions and weights for each place.
    return Cost(_extent(input.shape[:2], made), 16 * _extent(input.shape[:2], made), 12 * sum(map(abs, made)))


def _antialiasing(input: Tensor, **sizes: Any) -> Cost:
    """Every input value counts, and one axis is resized before the other."""
    cost, longest = _upsampling(input, **sizes), max(input.shape[2:])
    halfway = _extent(input.shape[:2], [longest]) * (longest + cost.scratch // 12)
    return Cost(cost.values + halfway, cost.products + 16 * halfway, cost.scratch + 12 * longest)


def _pooling(axes: int) -> Callable[..., Cost]:
    def rule(self: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any = (1,), **_: Any) -> Cost:
        kernel = _per_axis(kernel_size, axes)
        # A window could then meet only padding, and torch would write its gradient outside the array.
        sides = zip(self.shape[-axes:], _per_axis(padding, axes), _per_axis(dilation, axes), strict=True)
        if any(pad and spacing > length for length, pad, spacing in sides):
            raise ValueError("its dilation is longer than a padded axis")
        places = _places(self.shape[-axes:], kernel, stride or kernel, padding)
        return Cost(_extent(self.shape[:-axes], kernel) * places)

    return rule


def _adaptive_pooling(axes: int) -> Callable[..., Cost]:
    def rule(self: Tensor, output_size: Any) -> Cost:
        lengths = zip(self.shape[-axes:], _per_axis(output_size, axes), strict=True)
        return Cost(_extent(self.shape[:-axes], map(sum, lengths)))

    return rule


def _recurrent(gates: int) -> Callable[..., Cost]:
    def rule(
        input: Tensor, hx: Any, params: Sequence[Tensor], num_layers: int, batch_first: bool, **flags: bool
    ) -> Cost:
        batch, steps = input.shape[:2] if batch_first else input.shape[1::-1]
        states, directions = _shapes(hx if isinstance(hx, list | tuple) else [hx]), 1 + bool(flags["bidirectional"])
        passes, given, hidden = num_layers * directions, states[0][-1], states[-1][-1]
        # Torch checks these shapes in its modules only; the operator itself reads past the end of a wrong one.
        fits = input.ndim == 3 and states == [(passes, batch, width) for width in (given, hidden)[: len(states)]]
        expected: list[Sequence[int]] = []
        for at in range(min(passes, len(params))):
            width = input.shape[2] if at < directions else given * directions
            expected += [(gates * hidden, width), (gates * hidden, given)]
            expected += [(gates * hidden,)] * (2 if flags["has_biases"] else 0) + [(given, hidden)] * (given != hidden)
        if not (fits and params and _shapes(params) == expected and input.numel() and given * hidden):
            raise ValueError("its input, state and weights do not fit each other")
        products = steps * batch * sum(map(_extent, expected))
        return Cost(steps * passes * (batch * (2 * gates * hidden + given) + _OVERHEAD), products)

    return rule


_RULES: dict[str, Callable[..., Cost]] = {
    **dict.fromkeys(["batch_norm", "instance_norm", "prelu", "type_as", "view_as", "gather"], _like_largest),
    **dict.fromkeys(["reshape_as", "scatter", "scatter_add", "select_scatter", "slice_scatter"], _like_largest),
    **dict.fromkeys(["_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"], _antialiasing),
    **dict.fromkeys(["conv_transpose1d", "conv_transpose2d", "conv_transpose3d"], _transposed_convolution),
    **{f"upsample_{kind}": _upsampling for kind in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")},
    **{f"{kind}{axes}d": _upsampling for kind in ("upsample_nearest", "_upsample_nearest_exact") for axes in (1, 2, 3)},
    **dict.fromkeys(["full", "ones", "zeros", "new_full", "new_ones", "new_zeros"], _filled),
    **dict.fromkeys(["cat", "stack"], _joined),
    **dict.fromkeys(["chunk", "split", "split_with_sizes", "unbind"], _pieces),
    **dict.fromkeys(["addmm", "baddbmm", "bmm", "matmul", "mm"], _product),
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolution),
    **{f"{kind}_pool{axes}d": _pooling(axes) for kind in ("avg", "max") for axes in (1, 2, 3)},
    **{f"max_pool{axes}d_with_indices": _pooling(axes) for axes in (2, 3)},
    **{f"adaptive_{kind}_pool{axes}d": _adaptive_pooling(axes) for kind in ("avg", "max") for axes in (1, 2, 3)},
    **{name: _recurrent(gates) for name, gates in {"rnn_relu": 1, "rnn_tanh": 1, "gru": 3, "lstm": 4}.items()},
    "arange": _arange,
    "diff": lambda n, **given: Cost((sum(map(_extent, _shapes(given.values()))) + _OVERHEAD) * max(1, n)),
    "einsum": _einsum,
    "embedding": lambda weight, indices, **_: Cost(_extent(indices.shape, weight.shape[1:])),
    "expand": lambda self, size, **_: Cost(_broadcast([self.shape, size])),
    "group_norm": lambda input, num_groups, **_: Cost(_extent(input.shape) + _extent(input.shape[:1], [num_groups])),
    "index": _index,
    "index_put": lambda self, indices, **_: Cost(_extent(self.shape) + _index(self, indices).values),
    "index_select": _index_select,
    "linear": _linear,
    "pad": _pad,
    "repeat": lambda self, repeats: Cost(_extent(self.shape, repeats)),
    "repeat_interleave": lambda self, repeats, **_: Cost(_extent(self.shape, [repeats])),
    "roll": lambda self, shifts, **_: Cost(_extent(self.shape, [len(shifts)])),
    "scaled_dot_product_attention": _attention,
    "tile": lambda self, dims: Cost(_extent(self.shape, dims)),
    "unfold": lambda self, size, step, **_: Cost(_extent(self.shape, [size // step + 1]) + size),
}
