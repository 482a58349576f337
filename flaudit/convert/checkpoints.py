"""Converting a folder of state dicts, one file at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from flaudit import __version__
from flaudit.convert.declarations import aggregation_of, preprocessing_of
from flaudit.convert.formats import load_checkpoint
from flaudit.convert.inventory import Inventory
from flaudit.convert.settings import Conversion
from flaudit.errors import InvalidInputError, UsageError
from flaudit.model.adoption import preamble_at
from flaudit.model.arrayfiles import load_array
from flaudit.model.factory import build_module
from flaudit.model.tensors import to_numpy
from flaudit.roundlog import Layout, LogWriter, State, create_log
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.intake import Intake, under_own_names
from flaudit.roundlog.open_round import OpenRound, Reply, delta_of
from flaudit.roundlog.tensor_names import guess_manifest, match_names
from flaudit.roundlog.writer import Preamble
from flaudit.support.progress import tracked


class CheckpointFolder:
    """A folder's checkpoints, with the model that its first one describes.

    Attributes:
        inventory: Which file is what.
        preamble: The run record.
        layout: Where each tensor lies in the vectors.
        names: The model's name for each tensor in the first file.
    """

    def __init__(self, folder: Path, settings: Conversion) -> None:
        if (settings.model is None) != (settings.example is None):
            raise UsageError("--model and --example go together")
        if settings.model is None and (settings.mean or settings.std):
            raise UsageError("--mean and --std need --model and --example")
        self.settings, self.inventory = settings, Inventory(folder, settings)
        first = self.inventory.globals[self.inventory.rounds[0]]
        named = load_checkpoint(first, settings.key)
        with _blaming(first):
            self.preamble = self._describe(named)
            self.layout = Layout(self.preamble.run.tensors)
        self.names = match_names(named, self.layout.tensors)
        if renamed := {found: own for found, own in self.names.items() if found != own}:
            self.preamble.run.source["renamed"] = dict(renamed)
        self._intake = Intake(self.layout, self.preamble.frozen)

    def model(self, number: int) -> State:
        """Return a global model."""
        path = self.inventory.globals[number]
        named = load_checkpoint(path, self.settings.key)
        with _blaming(path):
            return self._intake.model(named)

    def sent(self, path: Path) -> AnyArray:
        """Return the vector in a client's file."""
        named = load_checkpoint(path, self.settings.key)
        with _blaming(path):
            return self._intake.update(named)

    def write(self, output: Path) -> None:
        """Write the log."""
        with create_log(output, self.preamble) as writer:
            before: State | None = None
            for number in tracked(self.inventory.rounds, "converting", len(self.inventory.rounds)):
                before = self._write_round(writer, number, before)

    def _write_round(self, writer: LogWriter, number: int, before: State | None) -> State | None:
        files, rows = self.inventory.clients.get(number, {}), (self.inventory.table or {}).get(number, {})
        current = OpenRound(writer, self.preamble.run.aggregation, number)
        for client in sorted({*files, *rows}):
            claim = rows[client].weight if rows else None
            current.replies[client] = Reply("rejected" if claim == 0 else "aggregated", claim)
            if client in rows:
                current.replies[client].metrics = rows[client].metrics or {}
            if client in files:
                start = before.values if before else np.empty(0)  # The inventory has seen to it for weights.
                current.store(client, delta_of(self.sent(files[client]), self.settings.payload or "delta", start))
        after = self.model(number) if number in self.inventory.globals else None
        current.commit(before, after, max((row.time for row in rows.values() if row.time), default=None))
        return after

    def _describe(self, named: dict[str, AnyArray]) -> Preamble:
        settings = self.settings
        source = {"writer": f"flaudit {__version__} convert", "global": settings.global_, "client": settings.client}
        facts: dict[str, Any] = {
            "aggregation": aggregation_of(settings),
            "preprocessing": preprocessing_of(settings),
            "class_names": settings.classes,
            "source": source | {"preset": settings.preset, "payload": settings.payload},
        }
        if settings.model is None or settings.example is None:
            return Preamble.without_module(guess_manifest(named), **facts)
        preamble = preamble_at(build_module(settings.model), named, load_array(settings.example), **facts)
        if base := preamble.frozen.keys() - under_own_names(named, preamble.run.tensors).keys():
            again = build_module(settings.model).state_dict()
            for name in sorted(base):
                if not np.array_equal(to_numpy(again[name]), preamble.frozen[name]):
                    raise InvalidInputError(
                        f"it lacks the frozen tensor {name!r}, which --model sets at random; "
                        "the factory must load the base model that the clients used"
                    )
        return preamble


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from error
