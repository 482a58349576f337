"""Reading a round log: records at once, arrays on demand, everything checked against its digest."""

import hashlib
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from itertools import accumulate, chain
from pathlib import Path
from typing import Self

import numpy as np

from flaudit.aggregation import Vector
from flaudit.errors import InsufficientEvidenceError, RuleError
from flaudit.roundlog import names
from flaudit.roundlog.arrays import AnyArray, as_float32
from flaudit.roundlog.container import SALVAGE_ADVICE
from flaudit.roundlog.directory import DirectorySource
from flaudit.roundlog.hdf5 import Hdf5Source
from flaudit.roundlog.layout import State
from flaudit.roundlog.parsing import parse_record, parse_run
from flaudit.roundlog.rounds import Rounds
from flaudit.roundlog.rules import check_round, check_run
from flaudit.roundlog.schema import Participant, Round, Seal
from flaudit.roundlog.stored import Checklist, Stored, constants_of, frozen_of, members_of, reference_of, update_of
from flaudit.support.progress import tracked

_CLOCK_SLACK = timedelta(hours=1)  # Clocks are set back a little, and for the end of summer time.


class RoundLog:
    """An open log in either container. Use it as a context manager.

    Opening checks every record and the chain between them. Arrays are mapped, and checked,
    when they are asked for, so a log may be far larger than memory.

    Attributes:
        path: The HDF5 file or the directory.
        run: The run record.
        layout: Where each tensor lies in the stored vectors.
        rounds: The round records by number, in order. The first is the starting model.
        checkpoints: The rounds whose global model is stored, in order.
        digest: Identifies the log's whole content, in either container.
        sealed: False for a directory that is still being written or whose writer died, and for a copy of one.
        lists_clients_at_start: Whether round 0 names clients, as version 1.0 allows. `rounds` leaves them out.

    Raises:
        RuleError: The log breaks a rule of the specification.
    """

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self._verified, self._marks, self.lists_clients_at_start = Checklist(), set[int](), False
        self.source = DirectorySource(self.path) if self.path.is_dir() else Hdf5Source(self.path)
        try:
            raw_run = self.source.record(names.RUN)
            if raw_run is None:
                raise RuleError("RL-001", f"{self.path} has no {names.RUN}, so it is not a round log")
            self.run = parse_run(raw_run)
            self.layout = check_run(self.run)
            self.rounds, self.checkpoints = Rounds(), list[int]()
            head = self._read_chain(hashlib.sha256(raw_run).hexdigest())
            self.sealed = self._check_seal(head)
            # Callers allocate by the declared size, so first see that a model of that size exists.
            start = members_of(self.rounds[self.checkpoints[0]])["model"]
            self.source.array(start.name, start.array)
        except BaseException:
            self.close()
            raise
        self.digest = f"sha256:{head}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the files."""
        self.source.close()

    def checkpoint_before(self, number: int) -> int:
        """Return the last round before this one whose model is stored, or else the first round."""
        return self.checkpoints[max(0, bisect_left(self.checkpoints, number) - 1)]

    def clients(self) -> list[str]:
        """Return everyone who was sampled, in order of first appearance."""
        entries = (entry for record in self.rounds.values() for entry in record.participants or ())
        return list(dict.fromkeys(entry.client for entry in entries))

    def times(self) -> dict[int, datetime]:
        """Return the rounds' times, without those that contradict another's: there is no telling which is right."""
        stated = {number: record.time for number, record in self.rounds.items() if record.time}
        latest, earliest = accumulate(stated.values(), max), list(accumulate(reversed(stated.values()), min))
        return {
            number: time
            for (number, time), before, after in zip(stated.items(), latest, reversed(earliest), strict=True)
            if max(before - time, time - after) <= _CLOCK_SLACK
        }

    def participant(self, number: int, position: int) -> Participant:
        """Return the client at a position in a round's list."""
        return (self.rounds[number].participants or ())[position]

    def read(self, stored: Stored) -> AnyArray:
        """Return a read-only view of an array whose digest matches its record. It is hashed only the first time."""
        values = self.source.array(stored.name, stored.array)
        if stored.name not in self._verified:
            if not (self._marks and stored.mark(values) in self._marks):
                stored.checked(values)
            self._verified.add(stored.name)
        return values

    def check(self, stored: Stored) -> None:
        """Check an array against its digest, unless that has been done."""
        if stored.name not in self._verified:
            self.read(stored)

    def mark(self, number: int, position: int | None = None) -> int:
        """Return the mark of a round's model, or of the update at a position."""
        stored = members_of(self.rounds[number])["model"] if position is None else self._update(number, position)
        return stored.mark(self.read(stored))

    def take_as_verified(self, marks: Iterable[int]) -> None:
        """Hash no array that still has one of these marks: the caller knows that nobody has written to the files.

        Their times alone would not show a failing disk, or every write through a mapping.
        """
        self._marks.update(marks)

    def state(self, number: int) -> State:
        """Return the global model after a round, in its stored type."""
        if number not in self.rounds or self.rounds[number].model is None:
            raise InsufficientEvidenceError(f"the log holds no global model for round {number}")
        members = members_of(self.rounds[number])
        counters = self.read(members["counters"]) if "counters" in members else np.empty(0, np.int64)
        return State(self.read(members["model"]), counters)

    def model(self, number: int) -> Vector:
        """Return the parameters and buffers of the global model after a round, as float32."""
        return as_float32(self.state(number).values)

    def update(self, number: int, position: int) -> Vector:
        """Return the stored update of the participant at a position in a round's list, as float32."""
        return as_float32(self.read(self._update(number, position)))

    def _update(self, number: int, position: int) -> Stored:
        if (stored := update_of(self.rounds[number], position)) is None:
            client = self.participant(number, position).client
            raise InsufficientEvidenceError(f"the update of client {client!r} in round {number} is not stored")
        return stored

    def aggregate(self, number: int) -> Vector:
        """Return a round's stored aggregate, as float32."""
        return as_float32(self.read(members_of(self.rounds[number])["aggregate"]))

    def frozen(self) -> dict[str, AnyArray]:
        """Return the tensors that are stored once, by name."""
        return {name: self.read(stored) for name, stored in frozen_of(self.run).items()}

    def constants(self) -> list[AnyArray]:
        """Return the graph's constants, in order."""
        return [self.read(stored) for stored in constants_of(self.run)]

    def reference(self) -> list[AnyArray]:
        """Return the reference input and output, or an empty list."""
        return [self.read(stored) for stored in reference_of(self.run)]

    def arrays(self) -> Iterator[Stored]:
        """Yield every array in the log."""
        return chain(self.run_arrays(), chain.from_iterable(map(self.round_arrays, self.rounds)))

    def run_arrays(self) -> list[Stored]:
        """Return every array that the run record refers to."""
        return [*frozen_of(self.run).values(), *constants_of(self.run), *reference_of(self.run)]

    def round_arrays(self, number: int) -> Iterator[Stored]:
        """Yield every array that a round record refers to."""
        record = self.rounds[number]
        yield from members_of(record).values()
        yield from filter(None, (update_of(record, position) for position, _ in record.updates))

    def verify(self) -> None:
        """Check every array that has not been read yet against its digest."""
        groups = chain([self.run_arrays()], map(self.round_arrays, self.rounds))
        for group in tracked(groups, "checking digests", 1 + len(self.rounds)):
            for stored in group:
                self.check(stored)

    def _read_chain(self, head: str) -> str:
        before = "the run record"
        for number in self._round_numbers():
            name = names.in_round(number, names.ROUND_RECORD)
            raw = self.source.record(name)
            if raw is None:
                continue  # Never committed. If it was, the next record or the seal shows it.
            record = parse_record(Round, name, raw)
            if record.round != number:
                raise RuleError("RL-008", f"{name} holds the record of round {record.round}")
            if record.previous != head:
                cause = f"{before} was altered, or a round between them was removed"
                raise RuleError("RL-009", f"round {number} does not follow {before}: {cause}; {SALVAGE_ADVICE}")
            check_round(record, self.layout, is_first=not self.rounds, version=self.run.version)
            if number == 0 and record.participants:
                self.lists_clients_at_start, record = True, record.model_copy(update={"participants": None})
                self.rounds.add(record, record.to_json())
            else:
                self.rounds.add(record, raw)
            self.checkpoints += [number] if record.model else []
            head, before = hashlib.sha256(raw).hexdigest(), f"round {number}"
        if not self.rounds:
            raise RuleError("RL-014", f"{self.path} holds no round, not even the starting model")
        return head

    def _round_numbers(self) -> list[int]:
        # File managers leave hidden files behind in folders.
        folders = [name for name in self.source.round_folders() if not name.startswith(".")]
        for name in folders:
            if not re.fullmatch(r"[0-9]{6,9}", name) or name != names.round_folder(int(name)):
                raise RuleError("RL-008", f"{name!r} in {names.ROUNDS} is not a round number of six digits")
        return sorted(map(int, folders))

    def _check_seal(self, head: str) -> bool:
        raw = self.source.record(names.SEAL)
        if raw is None:
            if isinstance(self.source, Hdf5Source):
                raise RuleError("RL-010", f"{self.path} has no seal: its writer did not finish")
            return False
        seal, last = parse_record(Seal, names.SEAL, raw), max(self.rounds)
        if seal.round != last:
            raise RuleError("RL-010", f"the log was sealed after round {seal.round}, but ends at round {last}")
        if seal.sha256 != head:
            raise RuleError("RL-010", f"round {last}'s record was altered: it does not match the seal")
        return not seal.unfinished
