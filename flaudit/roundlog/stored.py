"""The arrays that each record refers to, and which of them have been checked."""

import hashlib
import threading
from typing import NamedTuple

import numpy as np

from flaudit.errors import RuleError
from flaudit.roundlog import names
from flaudit.roundlog.arrays import AnyArray, bytes_of
from flaudit.roundlog.container import SALVAGE_ADVICE
from flaudit.roundlog.schema import Array, Round, Run


class Stored(NamedTuple):
    """An array that a record refers to, with its name in the container and its place in plain words."""

    name: str
    array: Array
    place: str

    def checked(self, values: AnyArray) -> AnyArray:
        """Return the values that a container holds under this name, if they match the digest."""
        if hashlib.sha256(bytes_of(values)).hexdigest() != self.array.sha256:
            cause = f"{self.place} was altered: it does not match its SHA-256 digest"
            raise RuleError("RL-013", f"{cause}; {SALVAGE_ADVICE}")
        return values

    def mark(self, values: AnyArray) -> int:
        """Return a sum of the digest and the values. It shows damage ten times faster than a hash, but not forgery."""
        words, rest = divmod(len(raw := bytes_of(values)), 8)
        total = int(np.frombuffer(raw, "<u8", words).sum()) + int.from_bytes(raw[len(raw) - rest :])
        return (total + int(self.array.sha256, 16)) % 2**64


def frozen_of(run: Run) -> dict[str, Stored]:
    """Return the tensors that are stored once, by name."""
    return {
        tensor.name: Stored(names.frozen(position), tensor.value, f"frozen tensor {tensor.name!r}")
        for position, tensor in enumerate(run.tensors)
        if tensor.value is not None
    }


def constants_of(run: Run) -> list[Stored]:
    """Return the graph's constants, in order."""
    arrays = run.graph.constants if run.graph else ()
    return [Stored(names.constant(at), array, f"graph constant {at}") for at, array in enumerate(arrays)]


def reference_of(run: Run) -> list[Stored]:
    """Return the reference input and output, or an empty list."""
    if run.reference is None:
        return []
    return [
        Stored(names.REFERENCE_INPUT, run.reference.input, "the reference input"),
        Stored(names.REFERENCE_OUTPUT, run.reference.output, "the reference output"),
    ]


def members_of(record: Round) -> dict[str, Stored]:
    """Return those of a round's `model`, `counters` and `aggregate` that it has."""
    arrays = {"model": record.model, "counters": record.counters, "aggregate": record.aggregate}
    return {
        member: Stored(names.in_round(record.round, member), array, f"round {record.round}'s {member}")
        for member, array in arrays.items()
        if array is not None
    }


def update_of(record: Round, position: int) -> Stored | None:
    """Return the update of the participant at a position in a round's list, if it is stored."""
    sender = (record.participants or ())[position]
    place = f"the update of client {sender.client!r} in round {record.round}"
    return Stored(names.update(record.round, position), sender.update, place) if sender.update else None


class Checklist:
    """A set of arrays' names, at one bit each, since every round's folder holds the same few."""

    def __init__(self) -> None:
        self._bits: dict[str, int] = {}
        self._folders: dict[str, int] = {}
        self._lock = threading.Lock()

    def __contains__(self, name: str) -> bool:
        folder, _, member = name.rpartition("/")
        return member in self._bits and bool(self._folders.get(folder, 0) >> self._bits[member] & 1)

    def add(self, name: str) -> None:
        """Tick a name off."""
        folder, _, member = name.rpartition("/")
        with self._lock:
            bit = self._bits.setdefault(member, len(self._bits))
            self._folders[folder] = self._folders.get(folder, 0) | 1 << bit
