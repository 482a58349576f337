"""Reading a manifest and its client table, with the place of any mistake."""

import re
import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple, TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import ValidationError

from flaudit.compliance.fields import Section
from flaudit.compliance.law import LAW
from flaudit.compliance.manifest import Manifest, Terms
from flaudit.errors import InvalidInputError
from flaudit.support.ids import as_logged
from flaudit.support.tables import as_key, read_table, read_toml

AnySection = TypeVar("AnySection", bound=Section)


class Declaration(NamedTuple):
    """A manifest with its client table merged in, and the files that it came from."""

    manifest: Manifest
    files: tuple[Path, ...]


def read_manifest(path: Path, logged: Collection[str]) -> Declaration:
    """Read a manifest about a log with these clients.

    Raises:
        InvalidInputError: A value is malformed or ambiguous, or a client's id seems mistyped.
    """
    document = read_toml(path)
    # The zone is needed to read the dates, and is itself in the manifest.
    head = {key: value for key, value in document.items() if as_key(key) == "operator"}
    operator = _validated(Manifest, head, None, str(path)).operator
    try:
        zone = ZoneInfo(operator.timezone) if operator.timezone else None
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise InvalidInputError(f"{path}: operator.timezone: write a name such as Europe/Berlin") from error
    manifest = _validated(Manifest, document, zone, str(path))
    if unknown := [duty for duty in manifest.notifications if duty not in LAW.duties]:
        raise InvalidInputError(f"{path}: notifications: {unknown[0]!r} is not one of {', '.join(LAW.duties)}")
    clients, files = {as_logged(client, logged): terms for client, terms in manifest.clients.items()}, [path]
    if len(clients) < len(manifest.clients):
        raise InvalidInputError(f"{path}: clients: a client is listed twice, in two Unicode normal forms")
    places = dict.fromkeys(clients, f"{path}: clients")
    # An entry without keys, as --init writes it, leaves the client to the table.
    described = {client for client, terms in clients.items() if terms.model_fields_set}
    if operator.client_table:
        if "\0" in operator.client_table:
            raise InvalidInputError(f"{path}: operator.client_table: no file can have that name")
        files.append(table := path.parent / operator.client_table)
        for line, cells in read_table(table, ["client"]).rows:
            client, place = as_logged(cells.pop("client", ""), logged), f"{table}, line {line}"
            if not client or client in described:
                raise InvalidInputError(f"{place}: the client {client!r} is empty, or listed twice")
            described.add(client)
            clients[client], places[client] = _validated(Terms, cells, zone, place), place
    _check_ids(places, logged)
    requests = [given.model_copy(update={"client": as_logged(given.client, logged)}) for given in manifest.requests]
    for number, request in enumerate(requests, 1):
        if request.client not in logged and request.client not in clients:
            cause = f"the client {request.client!r} is neither in the log nor among the manifest's clients"
            raise InvalidInputError(f"{path}: requests.{number}.client: {cause}")
    return Declaration(manifest.model_copy(update={"clients": clients, "requests": tuple(requests)}), tuple(files))


def _validated(kind: type[AnySection], values: object, zone: ZoneInfo | None, place: str) -> AnySection:
    try:
        return kind.model_validate(values, context=zone)
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
        keys = ".".join(str(key + 1 if isinstance(key, int) else key) for key in problem["loc"])
        cause = problem["msg"].removeprefix("Value error, ")
        if problem["type"] != "value_error" and isinstance(problem["input"], str | int | float):
            cause += f", not {problem['input']!r:.80}"
        raise InvalidInputError(": ".join(filter(None, [place, keys, cause]))) from error


def _check_ids(places: dict[str, str], logged: Collection[str]) -> None:
    """Refuse an id that was probably respelt, as a spreadsheet turns 007 into 7: its terms would go unchecked."""
    likenesses = {_likeness(client): client for client in logged}
    for client, place in places.items():
        if client not in logged and (meant := likenesses.get(_likeness(client))):
            raise InvalidInputError(f"{place}: the log has no client {client!r}, but has {meant!r}; write it that way")


def _likeness(client: str) -> str:
    plain = unicodedata.normalize("NFKC", client).strip().casefold()
    number = re.fullmatch(r"'?0*([0-9]+)(?:[.,]0+)?", plain)
    return number[1] if number else plain
