"""The files of a bundle's folder, and their digests."""

from pathlib import Path

from flaudit.errors import InvalidInputError
from flaudit.support.digests import file_sha256

RECORD, SUMS, PAGE = "bundle.json", "SHA256SUMS", "index.html"
DIGEST_PREFIX = "bundle:"
"""Unlike a log's, or a forger could name the true bundle's digest as its log's, and pass for it."""


def sums_of(folder: Path) -> bytes:
    """Return the digest of every other file in a bundle, as `sha256sum` writes them."""
    lines = []
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink() or not (path.is_file() or path.is_dir()):
            raise InvalidInputError(f"the bundle was altered: {name!r} is not a regular file")
        if path.is_file() and name != SUMS and path.name != ".DS_Store":  # A file manager leaves that behind.
            lines.append(f"{file_sha256(path)}  {name}\n")
    return "".join(lines).encode(errors="replace")


def digest_of(folder: Path) -> str:
    """Return the digest that identifies a bundle: that of its sums."""
    return DIGEST_PREFIX + file_sha256(folder / SUMS)


def is_bundle(path: Path) -> bool:
    """Return whether a path names a bundle rather than a log."""
    return any((path / name).exists() for name in (RECORD, SUMS)) and not (path / "run.json").exists()
