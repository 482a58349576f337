"""The directory that a recorder writes to: starting a log in it, or going on with the one that is there."""

import fcntl
import os
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np

from flaudit.errors import InvalidInputError
from flaudit.roundlog import LogWriter, RoundLog, State, names
from flaudit.roundlog.arrays import AnyArray, as_float32
from flaudit.roundlog.directory import DirectorySink
from flaudit.roundlog.intake import Intake, under_own_names
from flaudit.roundlog.schema import Run
from flaudit.roundlog.stored import members_of
from flaudit.roundlog.writer import Preamble
from flaudit.support.outputs import locking

_RESERVE_BYTES = 2**18
_GLIMPSE = 256  # Values that are compared before a whole stored model is read.


def is_same_model(first: AnyArray, second: AnyArray, precision: float) -> bool:
    """Return whether two vectors differ only by rounding, as an average does once it is loaded into the model."""
    first, second = as_float32(first), as_float32(second)
    return np.array_equal(first, second) or np.allclose(first, second, precision, equal_nan=True)


class LiveFolder:
    """A directory log, locked against other recorders.

    Attributes:
        writer: Appends to it.
        close: Lets another recorder go on.
        last_model: The model in the last record of a log that was already there.

    Raises:
        InvalidInputError: The directory is in use, or holds anything but a sound log of the run that is at `start`.
    """

    def __init__(self, path: Path, preamble: Preamble, start: Mapping[str, AnyArray]) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self._reserve = path / names.ROUNDS / ".reserve"
        self.last_model: State | None = None
        with ExitStack() as stack:
            try:
                stack.enter_context(locking(path.resolve(), fcntl.LOCK_EX | fcntl.LOCK_NB))
            except BlockingIOError as error:
                raise InvalidInputError("another recorder is writing to it") from error
            self._sink = stack.enter_context(closing(DirectorySink(path)))
            is_started = any(path.glob(f"{names.ROUNDS}/*/{names.ROUND_RECORD}"))
            self.writer = self._resume(path, preamble, start) if is_started else _start(path, self._sink, preamble)
            self.close = stack.pop_all().close
        with suppress(OSError):
            self._reserve.parent.mkdir(exist_ok=True)
            self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))  # Zeros would take no space where files compress.

    def free_reserve(self) -> None:
        """Give up the space that was kept for saying that the disk is full."""
        self._reserve.unlink(missing_ok=True)

    def _resume(self, path: Path, preamble: Preamble, start: Mapping[str, AnyArray]) -> LogWriter:
        with RoundLog(path) as log:
            if not _is_same_run(log.run, preamble.run):
                raise InvalidInputError("it holds the log of another model or server rule")
            intake = Intake(log.layout, log.frozen())
            intake.check_frozen(preamble.frozen)
            if not _goes_on_from(log, intake.model(under_own_names(start, log.layout.tensors)).values):
                raise InvalidInputError("it holds another run, which did not reach the model that this one starts from")
            last = max(log.rounds)
            self.last_model = log.state(last) if last in log.checkpoints else None
            (path / names.SEAL).unlink(missing_ok=True)
            writer = LogWriter(self._sink, log.layout, log.digest.removeprefix("sha256:"), last, log.run.version)
        writer.discard(last + 1)
        return writer


def _goes_on_from(log: RoundLog, model: AnyArray) -> bool:
    """Return whether the log holds a model as the result of training. To start from its first is a fresh run."""
    for number in reversed(log.checkpoints):
        stored = members_of(log.rounds[number])["model"]
        glimpse = log.source.array(stored.name, stored.array)[-_GLIMPSE:]
        if is_same_model(model[-_GLIMPSE:], glimpse, log.layout.precision) and _holds_at(log, number, model):
            return number == max(log.rounds) or not _holds_at(log, log.checkpoints[0], model)
    return False


def _holds_at(log: RoundLog, number: int, model: AnyArray) -> bool:
    return is_same_model(model, log.model(number), log.layout.precision)


def _is_same_run(logged: Run, present: Run) -> bool:
    first, second = ([tensor.model_dump(exclude={"value"}) for tensor in run.tensors] for run in (logged, present))
    graphs = {run.graph.to_json() for run in (logged, present) if run.graph}
    bases = [
        run.pretrained and (run.pretrained.lora, run.pretrained.base and run.pretrained.base.tensors)
        for run in (logged, present)
    ]
    return first == second and bases[0] == bases[1] and logged.aggregation == present.aggregation and len(graphs) < 2


def _start(path: Path, sink: DirectorySink, preamble: Preamble) -> LogWriter:
    # A recorder that died before its first commit leaves the marker; another program's run.json has none.
    marker = path / names.ROUNDS / ".starting"
    if not marker.exists() and any(entry.is_file() for entry in path.rglob("*")):
        raise InvalidInputError("it holds other files")
    marker.parent.mkdir(exist_ok=True)
    marker.touch()
    return LogWriter.start(sink, preamble)
