"""A manifest to fill in."""

from collections.abc import Iterable
from importlib.resources import files


def starter_manifest(clients: Iterable[str]) -> str:
    """Return a commented manifest that lists the clients, and claims nothing."""
    outline = files("flaudit.compliance").joinpath("starter.toml").read_text("utf-8")
    return outline + "".join(f'"{_escaped(client)}" = {{}}\n' for client in clients)


def _escaped(text: str) -> str:
    return "".join(
        character if character.isprintable() and character not in '"\\' else f"\\U{ord(character):08X}"
        for character in text
    )
