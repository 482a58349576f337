"""The settings of a report. Each field is also a command-line option."""

from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Annotated, Literal

from flaudit.errors import UsageError
from flaudit.stages.settings import AcceptEdited, MovedLog
from flaudit.support.options import Help, Settings

Format = Literal["html", "markdown", "json", "ocsf"]


@dataclass(frozen=True, kw_only=True)
class Audit(Settings):
    """What the log is checked against, and how clients are named."""

    manifest: Annotated[Path | None, Help("What the operator declares, as TOML; optional.", metavar="FILE")] = None
    as_of: Annotated[str | None, Help("The day on which law and deadlines are read (today).", metavar="DATE")] = None
    pseudonymise: Annotated[bool, Help("Replace client ids, and withhold paths and samples.")] = False

    def day(self) -> date:
        """Return the report's day; by default today, in UTC."""
        if self.as_of is None:
            return datetime.now(UTC).date()
        try:
            day = date.fromisoformat(str(self.as_of))
        except ValueError:
            day = date.min
        if not 1970 <= day.year < 3000:
            raise UsageError(f"--as-of takes a day such as 2026-03-31, not {self.as_of!r}")
        return day


@dataclass(frozen=True, kw_only=True)
class Disclosing(Settings):
    """Whose bundle is written, and what it may hold."""

    client: Annotated[str | None, Help("The accused client; required.", metavar="ID")] = None
    with_sample: Annotated[bool, Help("Also give it the samples, which may be personal data.")] = False
    log: MovedLog = None
    accept_edited: AcceptEdited = False
