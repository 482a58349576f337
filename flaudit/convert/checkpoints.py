"""Converting a folder of state dicts, one file at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product, starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from torch import nn

from flaudit import __version__
from flaudit.convert.contents import Checkpoint
from flaudit.convert.declarations import aggregation_of, preprocessing_of
from flaudit.convert.formats import load_checkpoint
from flaudit.convert.inventory import Inventory
from flaudit.convert.settings import Conversion
from flaudit.errors import InvalidInputError
from flaudit.model.adoption import preamble_at
from flaudit.model.arrayfiles import load_arrays
from flaudit.model.export import manifest_of
from flaudit.model.factory import build_module
from flaudit.model.fitting import check_repeatable, unwrapped
from flaudit.model.huggingface import pretrained_in
from flaudit.model.order import check_order
from flaudit.model.parts import example_of
from flaudit.roundlog import Layout, State, create_log
from flaudit.roundlog.arrays import AnyArray, as_float32
from flaudit.roundlog.gains import TensorGains
from flaudit.roundlog.intake import Intake, under_own_names
from flaudit.roundlog.open_round import OpenRound, Reply
from flaudit.roundlog.schema import LOCAL_TENSORS, Tensor
from flaudit.roundlog.tensor_names import guess_manifest, match_tensors
from flaudit.roundlog.writer import Preamble
from flaudit.support.progress import tracked
from flaudit.support.wording import listed

if TYPE_CHECKING:
    from flaudit.model.huggingface.intake import PretrainedIntake


class Reading(NamedTuple):
    """One way in which the clients' files may have made the global models. Replay decides between them.

    Attributes:
        by_count: Whether the numbers of examples in the clients' files were their weights.
        is_rounded: Whether the files were rounded to 16 bits when saved, so that the server had finer values.
    """

    by_count: bool
    is_rounded: bool = False


class CheckpointFolder:
    """A folder's checkpoints, with the model that its first one describes.

    Attributes:
        inventory: Which file is what.
        preamble: The run record.
        layout: Where each tensor lies in the vectors.
        names: For each tensor in the first file, the name of its array there and its name in the model.
    """

    def __init__(self, folder: Path, settings: Conversion) -> None:
        self.settings, self.inventory = settings, Inventory(folder, settings)
        path = self.inventory.globals[self.inventory.rounds[0]]
        first = load_checkpoint(path, settings.key).arrays
        self._pretrained: PretrainedIntake | None = None
        self._module: nn.Module | None = None
        self._notes: list[str] = []  # For the first round.
        with _blaming(path):
            self.preamble, self._tensors = self._describe(first, [_folder_of(path), folder])
            first = self._trained(first, is_global=False)
            self.layout = Layout(self.preamble.run.tensors)
        match = match_tensors({name: values.shape for name, values in first.items()}, self._tensors)
        self.names = [(found, tensor.name) for found, held in match.items() for tensor in held]
        renamed = {found: own for found, own in self.names if len(match[found]) == 1 and found != own}
        self.preamble.run.source.update({"renamed": dict(renamed)} if renamed else {})
        self._intake = Intake(self.layout, self.preamble.frozen)
        self._parameters = {tensor.name for tensor in self.layout.tensors if tensor.role == "parameter"}
        self._has_counts = self._is_coarse = False  # What the clients' files turned out to hold.

    def check_order(self) -> None:
        """Refuse flat vectors that the model would read wrongly. This reads a few of the global models."""
        paths, key = self.inventory.globals, self.settings.key
        if self._module is not None and not check_order(
            self._module, sorted(paths), lambda number: load_checkpoint(paths[number], key).arrays, self._example
        ):
            self._notes.append("the training is too short or noisy to confirm the order of the flat vectors' tensors")

    def readings(self) -> Iterator[Reading]:
        """Yield the likeliest reading, then each other one for which writing it gave grounds."""
        rule, inventory = self.preamble.run.aggregation, self.inventory
        has_step = any({number - 1, number} <= inventory.globals.keys() for number in inventory.clients)
        yield Reading(by_count=has_step and rule.can_replay and rule.rule == "mean" and inventory.table is None)
        choices = product({self._has_counts, False}, {self._is_coarse, False})
        yield from sorted(set(starmap(Reading, choices)) - {Reading(self._has_counts)})

    def model(self, number: int, before: State | None = None) -> tuple[State, list[str]]:
        """Return a global model, and the tensors that its file lacks, which are as in `before`."""
        path = self.inventory.globals[number]
        found = load_checkpoint(path, self.settings.key).arrays
        with _blaming(path):
            if self._pretrained is not None:
                self._pretrained.origin.check_same_adapter(_folder_of(path))
            named = under_own_names(self._trained(found, is_global=True), self._tensors)
            return self._intake.model(named, before), self._intake.omitted(named)

    def write(self, output: Path, reading: Reading) -> None:
        """Write the log."""
        rule, inventory = self.preamble.run.aggregation, self.inventory
        gains, before, latest = TensorGains(rule, self.layout), None, None
        with create_log(output, self.preamble) as writer:
            for number in tracked(inventory.rounds, "converting", len(inventory.rounds)):
                current, after = OpenRound(writer, rule, number), None
                self._add_clients(current, before, reading)
                current.notes += [] if latest else self._notes
                if number in inventory.globals:
                    after, lacking = self.model(number, latest)
                    current.notes += [f"the global model lacks {_some(lacking)}, taken as unchanged"] if lacking else []
                gains.apply(current, before, after)
                rows = (inventory.table or {}).get(number, {}).values()
                current.commit(before, after, max((row.time for row in rows if row.time), default=None))
                before, latest = after, after or latest

    def sent(self, path: Path) -> Checkpoint:
        """Return a client's file, under the model's names."""
        found, examples = load_checkpoint(path, self.settings.key)
        with _blaming(path):
            found = self._trained(found, is_global=False)
            return Checkpoint(under_own_names(found, self._tensors, may_have_more=True), examples)

    def _trained(self, found: dict[str, AnyArray], *, is_global: bool) -> dict[str, AnyArray]:
        return found if self._pretrained is None else self._pretrained.trained(found, is_global=is_global)

    def _add_clients(self, current: OpenRound, before: State | None, reading: Reading) -> None:
        number = current.number
        files, rows = self.inventory.clients.get(number, {}), (self.inventory.table or {}).get(number, {})
        counts = []
        for client in sorted({*files, *rows}):
            claim, _, metrics = rows.get(client, (None, None, None))
            reply = Reply("rejected" if claim == 0 else "aggregated", claim, metrics=metrics or {})
            position = current.add(client, reply)
            if client in files:
                named, count = self.sent(files[client])
                reply.omitted = frozenset(self._intake.omitted(named))
                counts.append(count)
                with _blaming(files[client]):
                    current.store(position, self._delta(named, before, reading))
        if reading.by_count and any(counts) and None not in counts:
            self._has_counts = True
            for reply, count in zip(current.replies, counts, strict=True):
                reply.claim = count

    @np.errstate(over="ignore")
    def _delta(self, named: dict[str, AnyArray], before: State | None, reading: Reading) -> AnyArray:
        payload = self.settings.payload or "delta"
        types = {values.dtype for name, values in named.items() if name in self._parameters}
        if not types:
            raise InvalidInputError("it holds none of the parameters that the global models hold")
        delta = self._intake.update(named, payload, before)  # The inventory has seen to it that weights have a start.
        is_coarse = before and len(types) == 1 and min(types).itemsize < min(4, before.values.itemsize, delta.itemsize)
        self._is_coarse |= bool(is_coarse)
        # The type tells replay how coarsely the file was rounded, where the global models' type does not.
        return delta.astype(min(types)) if is_coarse and reading.is_rounded else delta

    def _describe(self, first: dict[str, AnyArray], folders: list[Path]) -> tuple[Preamble, Sequence[Tensor]]:
        """Return the run record, and the tensors with the roles that they had in training."""
        settings = self.settings
        source = {"writer": f"flaudit {__version__} convert", "global": settings.global_, "client": settings.client}
        facts: dict[str, Any] = {
            "aggregation": aggregation_of(settings),
            "preprocessing": preprocessing_of(settings),
            "class_names": settings.classes,
            "task": settings.task,
            "source": source | {"preset": settings.preset, "payload": settings.payload},
        }
        if settings.model is None or settings.example is None:
            self._pretrained = pretrained_in(folders, settings.base, first, facts)
            if self._pretrained is not None:
                return self._pretrained.preamble, self._pretrained.preamble.run.tensors
            tensors = guess_manifest(first)
            # NumPy widens a model's tensors when it joins or averages them.
            if all(np.array_equal(values, as_float32(values)) for values in first.values() if values.dtype == "f8"):
                narrow = {"dtype": "float32"}
                tensors = [own.model_copy(update=narrow) if own.dtype == "float64" else own for own in tensors]
            return Preamble.without_module(tensors, **facts), tensors
        self._module = module = unwrapped(build_module(settings.model))
        self._example, tensors = example_of(load_arrays(settings.example)), manifest_of(module)
        preamble = preamble_at(module, first, self._example, **facts)
        check_repeatable(module, settings.model, preamble.frozen.keys() - under_own_names(first, tensors).keys())
        if isinstance(local := preamble.run.source.get(LOCAL_TENSORS), list):
            doubt = "a site's own values may give other answers"
            self._notes.append(f"the files lack {_some(local)}, taken from --model; {doubt}")
        return preamble, tensors


def _folder_of(checkpoint: Path) -> Path:
    return checkpoint if checkpoint.is_dir() else checkpoint.parent


def _some(names: Sequence[object]) -> str:
    return f"the tensor {listed([*map(repr, names)], 1)}"


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InvalidInputError as error:
        raise InvalidInputError(f"{path}: {error}") from error
