"""The one rule by which another system's arrays are matched to a model's tensors.

A state holds some of the model's tensors. Names say which, once one prefix is swapped for another. Without names,
the model's order does, whether the arrays are listed or joined into one vector. Two readings that fit are an error.
"""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import accumulate, product

from flaudit.errors import InvalidInputError
from flaudit.roundlog.arrays import FLOAT_TYPES, AnyArray
from flaudit.roundlog.schema import Tensor

Shapes = Mapping[str, tuple[int, ...]]
Match = dict[str, list[Tensor]]
"""For each array, the tensors that it holds: one, or several if it is a flat vector."""

# DataParallel, Opacus, torch.compile, FSDP and activation checkpointing, which may wrap any part of a model.
_WRAPPERS = r"(?:(?:_?module|_orig_mod|_\w+_wrapped_module)\.)+"
ADAPTER_NAME = re.compile(
    r"(?<=\.lora_[AB])\.[^.]+(?=\.(?:weight|bias)$)|(?<=\.lora_embedding_[AB])\.[^.]+$"
    r"|(?<=\.lora_magnitude_vector)\..+$|\.modules_to_save\.[^.]+"
)
"""What peft has in the names of live tensors, and leaves out of those that it saves."""
_TRAINING_AID = re.compile(r"[^.]*(?:loss|criterion|metric)[^.]*\.")  # Lightning saves these beside the network.
_POSITION = re.compile(r"(?:arr_)?([0-9]+)")
_BUFFER_ENDINGS = ("running_mean", "running_var")
_COUNTER_ENDING = "num_batches_tracked"


def match_tensors(shapes: Shapes, tensors: Sequence[Tensor], *, may_have_more: bool = False) -> Match:
    """Return what each array is, leaving out those that belong to a loss or a metric.

    Args:
        shapes: The arrays' shapes, by name or under positions such as arr_0.
        tensors: The model's manifest.
        may_have_more: Whether to pass over named arrays beside the whole model, such as a client's own layers.

    Raises:
        InvalidInputError: No reading fits, or more than one does.
    """
    own = {tensor.name: tensor for tensor in tensors}
    positions = by_position(shapes)
    if shapes.keys() <= own.keys() and (positions is None or len(shapes) == len(own)):
        readings = [{name: [own[name]] for name in shapes}]
    elif positions is None:
        readings = _by_name(shapes, tensors, may_have_more=may_have_more)
    else:
        readings = _as_list(positions, shapes, tensors)
    if not readings and len(shapes) == 1 and (positions or len(own) > 1 or by_position(own)):
        readings = _as_vector(shapes, tensors)
    if not readings:
        raise InvalidInputError(_mismatch(shapes, tensors))
    fitting = [reading for reading in readings if _misfit(shapes, reading) is None]
    if not fitting:
        raise InvalidInputError(_misfit(shapes, readings[0]) or "")
    first, *others = ([tensor.name for held in reading.values() for tensor in held] for reading in fitting)
    if rival := next((names for names in others if names != first), None):
        doubt = " or ".join(map(repr, sorted({*first} ^ {*rival} or first)[:2]))
        raise InvalidInputError(f"its arrays fit the model in two ways, with or without {doubt}; save their full names")
    return fitting[0]


def guess_manifest(named: Mapping[str, AnyArray]) -> list[Tensor]:
    """Describe a state when there is no module to ask: roles come from names, and ties from shared memory."""
    bare = {name: short for short, name in _unwrapped(named, f"^{_WRAPPERS}").items()}
    is_wrapped = all(name != short for name, short in bare.items())
    owners: dict[object, str] = {}
    tensors = []
    positions = by_position(named)
    for found in positions or named:
        values, name = named[found], bare[found] if is_wrapped else found
        shape, dtype = values.shape, values.dtype.name
        if name.endswith(_COUNTER_ENDING):
            shape, dtype = (), "int64"
        role = "counter" if dtype not in FLOAT_TYPES else "buffer" if name.endswith(_BUFFER_ENDINGS) else "parameter"
        # A list may use one array of zeros to start several tensors, so only names can be tied.
        owner = name if positions else owners.setdefault((values.ctypes.data, values.strides, shape, dtype, role), name)
        tensors.append(Tensor(name=name, shape=shape, dtype=dtype, role=role, tied_to=None if owner == name else owner))
    return tensors


def by_position(names: Collection[str]) -> list[str] | None:
    """Return names such as arr_2 and arr_10 in numeric order, or None if they do not count up from 0."""
    numbered = {int(match[1]): name for name in names if (match := _POSITION.fullmatch(name))}
    return [numbered[at] for at in range(len(names))] if numbered.keys() == set(range(len(names))) else None


def _by_name(shapes: Shapes, tensors: Sequence[Tensor], *, may_have_more: bool) -> list[Match]:
    by_name = {tensor.name: tensor for tensor in tensors}
    own = {short: by_name[name] for short, name in _unwrapped(by_name).items()}
    found = {short: name for short, name in _unwrapped(shapes).items() if short in own or not _is_aid(short)}
    network = [short for short in own if not _is_aid(short)]
    needed = [short for short in network if own[short].role in ("parameter", "buffer") and not own[short].tied_to]
    # A state may also be one layer's own, but then it has no prefix to lose: that would rename a layer.
    swaps = [*product(_shared_prefixes(found), _shared_prefixes(network))]
    swaps += product([""], dict.fromkeys(prefix for short in own for prefix in _shared_prefixes([short])))
    readings = []
    for theirs, ours in swaps if found else ():
        size = len(theirs)
        is_part = all(ours + short[size:] in own for short in found)
        is_whole = all(short.startswith(ours) and theirs + short[len(ours) :] in found for short in needed)
        if is_part or (may_have_more and is_whole):
            renamed = {name: own.get(ours + short[size:]) for short, name in found.items()}
            readings.append({name: [tensor] for name, tensor in renamed.items() if tensor})
            if theirs == ours:
                return readings[-1:]
    return readings


def _as_list(positions: Sequence[str], shapes: Shapes, tensors: Sequence[Tensor]) -> list[Match]:
    def fits(listing: Sequence[Tensor]) -> bool:
        return len(listing) == len(positions) and all(map(_fits, map(shapes.__getitem__, positions), listing))

    def earliest(step: int) -> list[Tensor]:
        rest = iter(tensors[::step])
        taken = [next((tensor for tensor in rest if _fits(shapes[name], tensor)), None) for name in positions[::step]]
        return [tensor for tensor in taken[::step] if tensor]

    # Any other part of the model is known by its shapes, if they are found in the same places from either end.
    listings = [*filter(fits, _usual_parts(tensors))] or [*filter(fits, [earliest(1), earliest(-1)])]
    listings = listings or [list(tensors)] * (len(tensors) == len(positions) > 1)  # So that the misfit is named.
    return [{name: [tensor] for name, tensor in zip(positions, listing, strict=True)} for listing in listings]


def _as_vector(shapes: Shapes, tensors: Sequence[Tensor]) -> list[Match]:
    [(name, shape)] = shapes.items()
    sizes = ((part, sum(tensor.size for tensor in part)) for part in _usual_parts(tensors))
    return [{name: part} for part, size in sizes if size in shape and size == math.prod(shape)]


def _usual_parts(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    """Return the model with and without each kind of tensor that programs leave out when they list it."""
    norms = {tensor.name.rpartition(".")[0] for tensor in tensors if tensor.name.endswith(_BUFFER_ENDINGS)}
    kinds: tuple[Callable[[Tensor], bool], ...] = (
        lambda tensor: tensor.tied_to is not None,
        lambda tensor: tensor.role == "frozen",
        lambda tensor: tensor.role == "counter",
        lambda tensor: tensor.role in ("buffer", "counter"),
        lambda tensor: tensor.name.rpartition(".")[0] in norms,
    )
    parts = [list(tensors)]
    for is_kind in filter(lambda is_kind: any(map(is_kind, tensors)), kinds):
        parts += [[tensor for tensor in part if not is_kind(tensor)] for part in parts]
    return [part for part in parts if part]


def _fits(shape: tuple[int, ...], tensor: Tensor) -> bool:
    # Servers give a scalar count an axis, or empty it.
    return shape == tensor.shape or (tensor.role == "counter" and not tensor.shape and math.prod(shape) <= 1)


def _misfit(shapes: Shapes, reading: Match) -> str | None:
    for name, (tensor, *more) in reading.items():
        is_flat = more or (len(reading) == 1 and by_position(reading) and shapes[name] == (tensor.size,))
        if not (is_flat or _fits(shapes[name], tensor)):
            return f"tensor {tensor.name!r} has shape {list(shapes[name])}, not {list(tensor.shape)}"
    return None


def _mismatch(shapes: Shapes, tensors: Sequence[Tensor]) -> str:
    if by_position(shapes) is None:
        own = tuple(f".{tensor.name}" for tensor in tensors)
        stray = min(shapes, key=lambda name: f".{name}".endswith(own))
        return f"tensor {stray!r} is not part of the model, whose first is {tensors[0].name!r}"
    if len(shapes) > 1:
        return f"it lists {len(shapes)} arrays without names, whose shapes fit no part of the model's {len(tensors)}"
    trained = sum(tensor.size for tensor in tensors if tensor.role == "parameter" and not tensor.tied_to)
    return (
        f"it holds one array of shape {list(*shapes.values())}, but the model has {trained} parameters, "
        f"and {sum(tensor.size for tensor in tensors)} values in all"
    )


def _is_aid(name: str) -> bool:
    return _TRAINING_AID.match(name) is not None


def _shared_prefixes(names: Iterable[str]) -> list[str]:
    """Return each path of layers with which all the names start, from the empty one."""
    shared = []
    for layers in zip(*(name.split(".")[:-1] for name in names), strict=False):
        if len(set(layers)) > 1:
            break
        shared.append(f"{layers[0]}.")
    return list(accumulate(shared, initial=""))


def _unwrapped(
    names: Collection[str], pattern: str = rf"(?<![^.]){_WRAPPERS}|{ADAPTER_NAME.pattern}"
) -> dict[str, str]:
    wrappers, bare = re.compile(pattern), dict[str, str]()
    for name in names:
        if (other := bare.setdefault(wrappers.sub("", name), name)) != name:
            raise InvalidInputError(f"tensors {other!r} and {name!r} differ only in a wrapper's prefix")
    return bare
