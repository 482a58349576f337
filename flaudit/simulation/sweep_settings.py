"""How a sweep is run. Each field is also an option of `flaudit simulate`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from flaudit.errors import UsageError
from flaudit.support.options import Help, Settings


@dataclass(frozen=True, kw_only=True)
class Sweep(Settings):
    """The sweep file, and how its work is shared."""

    sweep: Annotated[Path | None, Help("Simulate each run of this TOML file into the folder -o.", metavar="FILE")] = (
        None
    )
    jobs: Annotated[int | None, Help("For --sweep: runs at once (one for each core).", 1, 1024)] = None
    scheduler: Annotated[str | None, Help("For --sweep: run on this Dask cluster.", metavar="ADDRESS")] = None
    part: Annotated[str | None, Help("For --sweep: only this part of a job array, such as 3/8.", metavar="I/N")] = None
    dry_run: Annotated[bool, Help("For --sweep: only list the runs.")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sweep is None and (self.jobs or self.part is not None or self.dry_run):
            raise UsageError("--jobs, --part and --dry-run need --sweep")
        if self.scheduler is not None and (self.sweep is None or self.jobs):
            raise UsageError("--scheduler needs --sweep, and takes the place of --jobs")

    def share(self) -> tuple[int, int]:
        """Return which part this is, and of how many."""
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", "1/1" if self.part is None else self.part.strip())
        if match is None:
            raise UsageError(f"--part takes a part and the number of parts, such as 3/8, not {self.part!r}")
        return int(match[1]), int(match[2])
