"""How a report names clients and files."""

import base64
import hmac
from collections.abc import Iterable
from pathlib import Path

from flaudit.errors import InsufficientEvidenceError
from flaudit.roundlog import RoundLog


class Naming:
    """When pseudonymising, replaces ids and withholds paths, which often name a partner."""

    def __init__(self, log: RoundLog, *, pseudonymise: bool) -> None:
        self.is_pseudonymous = pseudonymise
        self._key = _key_of(log) if pseudonymise else b""

    def client(self, client: str) -> str:
        """Return a client's name in the report."""
        if not self.is_pseudonymous:
            return client
        return "P-" + base64.b32encode(hmac.digest(self._key, client.encode(), "sha256"))[:10].decode()

    def clients(self, clients: Iterable[str]) -> list[str]:
        """Return several names, in an order that says nothing of the ids behind them."""
        return sorted(map(self.client, clients), key=natural_order)

    def path(self, path: Path | str) -> str:
        """Return a file's name in the report."""
        return "(path withheld)" if self.is_pseudonymous else str(path)


def _key_of(log: RoundLog) -> bytes:
    """Return a secret from the first trained round, which stays the same as the log grows.

    Ids are easy to guess, and so is a starting model. A digest of the chain is printed by some earlier report.
    """
    records = iter(log.rounds.values())
    start = next(records)
    for record in records:
        arrays = [record.model, record.aggregate, *(one.update for _, one in record.updates)]
        if record.model != start.model and (digests := [one.sha256 for one in arrays if one]):
            return hmac.digest(b"flaudit pseudonyms 1", " ".join(digests).encode(), "sha256")
    raise InsufficientEvidenceError("--pseudonymise needs a log with a trained round, from which it derives its key")


def natural_order(name: str) -> tuple[int, str]:
    """Sort 9 before 10."""
    return len(name), name
