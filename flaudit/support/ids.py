"""Client ids as people type them."""

import unicodedata
from collections.abc import Collection


def as_logged(client: str, logged: Collection[str]) -> str:
    """Return the log's own id if this one differs from it only in Unicode normal form, which nobody can see."""
    if client in logged or client.isascii():
        return client
    composed = unicodedata.normalize("NFC", client)
    return next((known for known in logged if unicodedata.normalize("NFC", known) == composed), client)
