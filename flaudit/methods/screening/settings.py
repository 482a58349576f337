"""The screen's options, and its kinds of alert in plain words."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from flaudit.support.options import Help, Settings, not_with, only_with

KINDS = {
    "harmful": "harmful updates",
    "free-rider": "updates without training",
    "collusion": "copied or colluding updates",
    "inflated-weight": "an inflated weight",
    "backdoor": "a suspected backdoor",
    "outlier": "updates that a published filter singles out",
}
SCOPE = (
    "The screen looked for harmful updates, free riders, copied updates, inflated weights and backdoors. It often "
    "misses flipped labels, and seldom sees a backdoor whose updates are as long as its sender's others. "
    "It cannot see a majority that cheats, or a fault of the starting model. A quiet screen clears nobody."
)


@dataclass(frozen=True, kw_only=True)
class Screening(Settings):
    """How a log is screened."""

    alpha: Annotated[
        float, Help("The share of clean logs that may raise any alert.", 1e-4, 0.2), only_with("method", "default")
    ] = 0.01
    method: Annotated[
        Literal["default", "multi-krum", "flame", "foolsgold", "alignins", "mars", "fldetector"],
        Help("All but default are published filters, which alert on most clean logs."),
    ] = "default"
    attackers: Annotated[
        int | None, Help("For a published filter: name so many clients.", 1), not_with("method", "default")
    ] = None
    cache_dir: Annotated[Path | None, Help("Where scans are kept ($XDG_CACHE_HOME/flaudit).", metavar="DIR")] = None
    threads: Annotated[int | None, Help("Threads that read the log (up to one for each CPU).", 1)] = None
    scheduler: Annotated[str | None, Help("Read the log on this Dask cluster.", metavar="ADDRESS")] = None
