"""Writing a round log, one array at a time."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Self

from pydantic import JsonValue

from flaudit.aggregation import Aggregation
from flaudit.errors import UsageError
from flaudit.roundlog import names
from flaudit.roundlog.arrays import AnyArray, as_stored, describe
from flaudit.roundlog.directory import DirectorySink
from flaudit.roundlog.hdf5 import Hdf5Sink
from flaudit.roundlog.layout import Layout, State
from flaudit.roundlog.rules import check_round, check_run
from flaudit.roundlog.schema import FORMAT, VERSION, Array, Participant, Preprocessing, Round, Run, Seal, Task, Tensor
from flaudit.support.outputs import publishing

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
Sink = DirectorySink | Hdf5Sink
_WORTH_A_THREAD = 2**18  # Bytes.


@dataclass(frozen=True)
class Preamble:
    """A run record, with the arrays that it refers to by their names in the container."""

    run: Run
    arrays: Mapping[str, AnyArray] = field(default_factory=dict)

    @classmethod
    def without_module(
        cls,
        tensors: Sequence[Tensor],
        aggregation: Aggregation,
        source: dict[str, JsonValue],
        class_names: Sequence[str] | None = None,
        preprocessing: Preprocessing | None = None,
        task: Task | None = None,
    ) -> Self:
        """Describe a run of which only the tensors are known. Preprocessing is kept as provenance only."""
        source = source | ({"preprocessing": preprocessing.model_dump(mode="json")} if preprocessing else {})
        facts = {"tensors": tensors, "aggregation": aggregation, "class_names": class_names, "source": source}
        return cls(Run.model_validate({"format": FORMAT, "version": VERSION, "task": task} | facts))

    @property
    def frozen(self) -> dict[str, AnyArray]:
        """The tensors that are stored once, by name."""
        tensors = enumerate(self.run.tensors)
        return {tensor.name: self.arrays[names.frozen(position)] for position, tensor in tensors if tensor.value}


class LogWriter:
    """Appends rounds to a container: first a round's updates, then its commit.

    Attributes:
        layout: Where each tensor lies in the vectors.
        last: The last round that was committed.
        version: The one that the run record declares. A log that is continued keeps it, and so its rules.
    """

    def __init__(self, sink: Sink, layout: Layout, head: str, last: int | None, version: str = VERSION) -> None:
        self.layout, self.last, self.version = layout, last, version
        self._sink, self._head, self._hashing = sink, head, ThreadPoolExecutor(1)

    @classmethod
    def start(cls, sink: Sink, preamble: Preamble) -> Self:
        """Write the run record to an empty container."""
        writer = cls(sink, check_run(preamble.run), "", None, preamble.run.version)
        for name, values in preamble.arrays.items():
            writer._put(name, values)
        writer._chain(names.RUN, preamble.run.to_json())
        return writer

    @property
    def digest(self) -> str:
        """The log's digest as of the last commit."""
        return f"sha256:{self._head}"

    def put_update(self, number: int, position: int, delta: AnyArray) -> Array:
        """Store an update, and return its description for the participant at that position."""
        return self._put(names.update(number, position), delta)

    def read_update(self, number: int, position: int, described: Array) -> AnyArray:
        """Read back an update of a round that has not been committed."""
        return self._sink.array(names.update(number, position), described)

    def discard(self, number: int) -> None:
        """Remove what was stored for a round that has not been committed."""
        if self.last is not None and number <= self.last:
            raise ValueError(f"round {number} is committed")
        self._sink.discard(f"{names.ROUNDS}/{names.round_folder(number)}")

    def commit(
        self,
        number: int,
        model: State | None,
        participants: Sequence[Participant] | None = None,
        *,
        time: datetime | None = None,
        aggregate: AnyArray | None = None,
        gap: str | None = None,
        source: dict[str, JsonValue] | None = None,
    ) -> None:
        """Finish a round. The first commit holds the starting model; see `Round` for the rest."""
        if self.last is not None and number <= self.last:
            raise ValueError(f"round {number} cannot follow round {self.last}")
        values, counters = model or (None, None)
        arrays = {"model": values, "counters": counters if self.layout.counter_count else None, "aggregate": aggregate}
        stored = {key: self._put(names.in_round(number, key), held) for key, held in arrays.items() if held is not None}
        facts = {"previous": self._head, "time": time, "participants": participants, "gap": gap, "source": source}
        record = Round.model_validate({"round": number} | facts | stored)
        check_round(record, self.layout, is_first=self.last is None, version=self.version)
        self._chain(names.in_round(number, names.ROUND_RECORD), record.to_json())
        self.last = number

    def seal(self) -> None:
        """Mark the log as finished."""
        if self.last is None:
            raise ValueError("a log needs at least its starting model")
        self._sink.put_record(names.SEAL, Seal(round=self.last, sha256=self._head).to_json())

    def _put(self, name: str, values: AnyArray) -> Array:
        stored = as_stored(values)
        meanwhile = self._hashing.submit(describe, stored) if stored.nbytes > _WORTH_A_THREAD else None
        self._sink.put_array(name, stored)
        return meanwhile.result() if meanwhile else describe(stored)

    def _chain(self, name: str, raw: bytes) -> None:
        self._sink.put_record(name, raw)
        self._head = hashlib.sha256(raw).hexdigest()


def check_log_name(path: Path) -> None:
    """Refuse, before any work, a name such as `log.npz`, under which nobody expects a new directory."""
    if path.suffix[1:].isalpha() and path.suffix.lower() not in HDF5_SUFFIXES and not path.is_dir():
        raise UsageError(f"a log cannot be written as {path.suffix}; end its name in .h5, or name a directory")


def new_container(path: Path) -> closing[Sink]:
    """Open a new HDF5 file, if the name ends like one, or else a directory."""
    return closing(Hdf5Sink(path) if path.suffix.lower() in HDF5_SUFFIXES else DirectorySink(path))


@contextmanager
def create_log(path: Path, preamble: Preamble) -> Iterator[LogWriter]:
    """Yield a writer whose log appears at `path`, sealed, only if the block succeeds."""
    with publishing(path) as partial, new_container(partial) as sink:
        writer = LogWriter.start(sink, preamble)
        yield writer
        writer.seal()
