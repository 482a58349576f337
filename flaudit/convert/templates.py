"""Finding checkpoints by a path template."""

import glob
import re
import unicodedata
from pathlib import Path

from flaudit.errors import InvalidInputError, UsageError

_FIELD = re.compile(r"\{(round|client)(?::[^{}]*)?\}")
_GROUPS = {"round": "(?P<round>[0-9]{1,9})", "client": "(?P<client>[^/]+)"}
_SIDE_SUFFIXES = (".json", ".csv", ".txt", ".log", ".md", ".yaml")  # What runs leave beside their checkpoints.


def find_files(folder: Path, template: str, fields: set[str]) -> dict[tuple[int, str], Path]:
    """Return the files that match a template, by round and client; the client is "" if it has none.

    Raises:
        UsageError: The template lacks one of `fields`, or has another.
        InvalidInputError: Nothing matches, or two files mean the same thing.
    """
    if set(_FIELD.findall(template)) != fields or Path(template).is_absolute():
        wanted = " and ".join(f"{{{name}}}" for name in sorted(fields, reverse=True))
        hint = "" if "{round" in template else "; a file that each round overwrote cannot be dated, so leave it out"
        raise UsageError(f"the template {template!r} must be a path inside {folder} that holds {wanted}{hint}")
    files = matching_files(folder, template)
    if not files:
        raise InvalidInputError(f"no file in {folder} matches {template!r}")
    return files


def matching_files(folder: Path, template: str) -> dict[tuple[int, str], Path]:
    """Return what `find_files` does, for any fields and however few files. A `*` stands for any part of a name."""
    pieces = _FIELD.split(template.removeprefix("./").rstrip("/"))
    literals, fields = pieces[::2], pieces[1::2]
    groups = (f"(?P={name})" if name in fields[:at] else _GROUPS[name] for at, name in enumerate(fields))
    pattern = "".join(_literal(literal) + group for literal, group in zip(literals, [*groups, ""], strict=True))
    wildcards = "*".join(glob.escape(part) for literal in literals for part in literal.split("*"))
    files: dict[tuple[int, str], Path] = {}
    for path in sorted(folder.glob(re.sub(r"\*+", "*", wildcards))):
        match = re.fullmatch(pattern, path.relative_to(folder).as_posix())
        if match is None or path.name.startswith("."):
            continue
        if path.suffix in _SIDE_SUFFIXES and path.is_file() and not template.endswith(path.suffix):
            continue
        found = match.groupdict()
        # macOS spells an accented name as letters and accents, and other systems as whole characters.
        client = unicodedata.normalize("NFC", found.get("client", ""))
        other = files.setdefault((int(found.get("round", 0)), client), path)
        if other != path:
            raise InvalidInputError(f"{other} and {path} both match {template!r} for the same round")
    return files


def _literal(text: str) -> str:
    return "[^/]*?".join(map(re.escape, text.split("*")))  # Lazy, so that it takes no digit from a round.
