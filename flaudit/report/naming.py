"""How a report names clients and files."""

import base64
import hmac
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

from flaudit.errors import FlauditError, InsufficientEvidenceError, RuleError

if TYPE_CHECKING:
    from flaudit.findings.omissions import Omission
    from flaudit.findings.schema import Alert, ClientFinding, Sample
    from flaudit.roundlog import RoundLog

# Messages quote whatever they take from an input, except a manifest's keys.
_FROM_INPUT = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*(?:\1|$)|(?<=: clients\.).+?(?=(?:\.\w+)?: )""")


@dataclass(frozen=True)
class Naming:
    """With a key, replaces ids and withholds paths, which often name a partner. Without one, changes nothing."""

    _key: bytes = field(default=b"", repr=False)

    @classmethod
    def of(cls, log: "RoundLog", *, pseudonymise: bool) -> Self:
        """Return the naming for a log."""
        return cls(_key_of(log) if pseudonymise else b"")

    @property
    def is_pseudonymous(self) -> bool:
        """Whether ids are replaced."""
        return bool(self._key)

    def client(self, client: str) -> str:
        """Return a client's name in the report."""
        if not self.is_pseudonymous:
            return client
        return "P-" + base64.b32encode(hmac.digest(self._key, client.encode(), "sha256"))[:10].decode()

    def clients(self, clients: Iterable[str]) -> list[str]:
        """Return several names, in an order that says nothing of the ids behind them."""
        return sorted(map(self.client, clients), key=natural_order)

    def ranked(self, suspects: Iterable["ClientFinding"]) -> list["ClientFinding"]:
        """Return suspects under their real ids, the strongest first. Of those that share a score, the leader is."""
        return sorted(suspects, key=lambda one: (-one.score, -one.strength, self.client(one.client)))

    def alerts(self, alerts: Iterable["Alert"]) -> list["Alert"]:
        """Return alerts for the report, the strongest first. Their evidence may name a second client."""
        named = []
        for alert in alerts:
            like = {"like": self.client(other)} if isinstance(other := alert.evidence.get("like"), str) else {}
            named.append(
                alert.model_copy(update={"client": self.client(alert.client), "evidence": alert.evidence | like})
            )
        return sorted(named, key=lambda alert: (alert.p_value or 0, natural_order(alert.client), alert.kind))

    def detail(self, omission: "Omission") -> str:
        """Return why something was not judged, unless that quotes a path."""
        return "(withheld)" if self.is_pseudonymous and omission.reason == "no-test-data" else omission.detail

    def sample(self, sample: "Sample") -> "Sample":
        """Return a sample's record for the report. Its text, and a reply, may be somebody's own words."""
        private = ("text", "answer") if sample.task == "generation" else ("text",)
        withheld = {name: "(withheld)" for name in private if self.is_pseudonymous and getattr(sample, name)}
        return sample.model_copy(update={"path": self.path(sample.path), **withheld})

    def path(self, path: Path | str) -> str:
        """Return a file's name in the report."""
        return "(path withheld)" if self.is_pseudonymous else str(path)


@contextmanager
def discreet_errors(*, pseudonymise: bool) -> Iterator[None]:
    """When pseudonymising, keep ids out of error messages too. A log that will not open has no pseudonyms yet."""
    try:
        yield
    except FlauditError as error:
        if not pseudonymise or not _FROM_INPUT.search(str(error)):
            raise
        message = _FROM_INPUT.sub("(withheld)", error.message if isinstance(error, RuleError) else str(error))
        message += "; without --pseudonymise, nothing is withheld"
        raise (RuleError(error.rule, message) if isinstance(error, RuleError) else type(error)(message)) from None


def _key_of(log: "RoundLog") -> bytes:
    """Return a secret from the first trained round, which stays the same as the log grows.

    Ids are easy to guess, and so is a starting model. A digest of the chain is printed by some earlier report.
    """
    records = iter(log.rounds.values())
    start = next(records)
    for record in records:
        arrays = [record.model, record.aggregate, *(sender.update for _, sender in record.updates)]
        if record.model != start.model and (digests := [array.sha256 for array in arrays if array]):
            return hmac.digest(b"flaudit pseudonyms 1", " ".join(digests).encode(), "sha256")
    raise InsufficientEvidenceError("--pseudonymise needs a log with a trained round, from which it derives its key")


def natural_order(name: str) -> tuple[str, str]:
    """Sort alphabetically, but 9 before 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(20), name), name
