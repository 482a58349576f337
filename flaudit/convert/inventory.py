"""Which file is what: a conversion's templates and table, applied to a folder. No checkpoint is opened."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from flaudit.convert.declarations import aliases_of
from flaudit.convert.participation import Row, read_participation
from flaudit.convert.settings import PRESETS, Conversion
from flaudit.convert.templates import find_files, matching_files
from flaudit.errors import InvalidInputError, UsageError

Entry = TypeVar("Entry")
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".npy", ".npz", ".safetensors")
_LAST_ROUND = 10**9 - 1


class Inventory:
    """The files and rows of each round, under the log's round numbers and client names.

    Attributes:
        globals: Each global model's file.
        clients: By round and client, the clients' files.
        table: By round and client, the participation table, if there is one.
        rounds: Every round that the log will have, in order.
    """

    def __init__(self, folder: Path, settings: Conversion) -> None:
        if settings.client is not None and settings.payload is None:
            raise UsageError("--payload must say what the clients' files hold: weights, delta or negative-delta")
        self._folder, self._settings = folder, settings
        self.globals = self._find_globals()
        self.clients: dict[int, dict[str, Path]] = {}
        if settings.client is not None:
            taken, found = set(self.globals.values()), find_files(folder, settings.client, {"round", "client"})
            self.clients = self._by_round((*key, path) for key, path in found.items() if path not in taken)
        self.table: dict[int, dict[str, Row]] | None = None
        if settings.participation is not None:
            table = read_participation(settings.participation)
            self.table = self._by_round((number, *row) for number, rows in table.items() for row in rows.items())
            self.table = self._spelled_as_files(self.table)
        first = min(self.globals)
        self.rounds = sorted({*self.globals, *self.clients, *(self.table or {})})
        if first < 0 or self.rounds[-1] > _LAST_ROUND:
            raise UsageError(f"the offsets must leave every round between 0 and {_LAST_ROUND}")
        for number, files in self.clients.items():
            self._check_round(number, files, first)
        self._check_table(first)

    @property
    def files(self) -> list[Path]:
        """Every checkpoint that will be read."""
        return [*self.globals.values(), *(path for files in self.clients.values() for path in files.values())]

    def unused(self) -> list[Path]:
        """Return the folder's other checkpoints, which a template may have missed."""
        used = {path.resolve() for path in [*self.files, self._settings.example] if path}
        found = (path for path in self._folder.rglob("[!.]*") if path.suffix.lower() in _CHECKPOINT_SUFFIXES)
        return sorted(path for path in found if used.isdisjoint([path.resolve(), path.parent.resolve()]))

    def _find_globals(self) -> dict[int, Path]:
        settings = self._settings
        if settings.global_ is not None:
            found = find_files(self._folder, settings.global_, {"round"})
        elif settings.preset is not None:
            found = self._find_preset(PRESETS[settings.preset])
        else:
            raise UsageError("--global must give the path of each global model, such as 'global_{round}.pt'")
        models = {number + settings.global_offset: path for (number, _), path in found.items()}
        if settings.initial is not None and models.setdefault(0, settings.initial) != settings.initial:
            raise UsageError(
                f"{models[0]} is already global model 0; if it is the result of a round 0, add --global-offset 1"
            )
        return models

    def _find_preset(self, templates: Iterable[str]) -> dict[tuple[int, str], Path]:
        series = {template: files for template in templates if (files := matching_files(self._folder, template))}
        numbered = [template for template in series if "{round}" in template] or list(series)
        if len(numbered) != 1:
            names = " and ".join(map(repr, numbered)) or f"none of {', '.join(map(repr, templates))}"
            raise InvalidInputError(f"the files in {self._folder} match {names}; name the global models with --global")
        return series[numbered[0]]

    def _by_round(self, entries: Iterable[tuple[int, str, Entry]]) -> dict[int, dict[str, Entry]]:
        aliases, grouped = aliases_of(self._settings), dict[int, dict[str, Entry]]()
        for number, client, entry in entries:
            name, known = aliases.get(client, client), grouped.setdefault(number + self._settings.client_offset, {})
            if name in known:
                raise InvalidInputError(f"--alias gives two clients of round {number} the name {name!r}")
            known[name] = entry
        return grouped

    def _spelled_as_files(self, table: dict[int, dict[str, Row]]) -> dict[int, dict[str, Row]]:
        """Let the table's North be the files' north, as spreadsheets change case, unless both may exist."""
        filed = {client for files in self.clients.values() for client in files}
        listed = {client for rows in table.values() for client in rows}
        alike: dict[str, set[str]] = {}
        for client in filed | listed:
            alike.setdefault(client.casefold(), set()).add(client)
        names: dict[str, str] = {}
        for group in (group for group in alike.values() if len(group) > 1 and not group <= filed):
            if len(group & filed) != 1 or any(len(group & rows.keys()) > 1 for rows in table.values()):
                raise InvalidInputError(
                    f"{self._settings.participation}: {' and '.join(map(repr, sorted(group)))} may be one client "
                    "or two; join them or tell them apart with --alias"
                )
            names |= dict.fromkeys(group, min(group & filed))
        return {
            number: {names.get(client, client): row for client, row in rows.items()} for number, rows in table.items()
        }

    def _check_table(self, first: int) -> None:
        # Without the clients' files nothing is replayed, so shifted rounds would blame the wrong clients unnoticed.
        if self.table and (earliest := min(self.table)) < max(first, 1):
            raise InvalidInputError(
                f"{self._settings.participation} has rows for round {earliest}, but the first global model is {first}, "
                "and round t must turn global model t-1 into global model t. Renumber with --client-offset 1 if the "
                "table counts from 0; if its numbers are right, name the model before round 1 with --initial or "
                "remove the early rows"
            )

    def _check_round(self, number: int, files: Mapping[str, Path], first: int) -> None:
        if number <= first or (self._settings.payload == "weights" and number - 1 not in self.globals):
            raise InvalidInputError(
                f"round {number} has clients' files, but there is no global model {number - 1} that they started "
                "from; round t must turn global model t-1 into global model t. Name a missing first model with "
                "--initial, or renumber with --client-offset 1 if the clients count from 0"
            )
        if self.table is not None and (unlisted := sorted(files.keys() - self.table.get(number, {}).keys())):
            raise InvalidInputError(
                f"{files[unlisted[0]]} has no row in {self._settings.participation} (round {number}, client "
                f"{unlisted[0]!r}); give it one, with weight 0 if the server left it out"
            )
