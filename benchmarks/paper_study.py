"""The runs of the paper's experiments, and results that are measured when first asked for."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from paper_measures import Result, cached

from flaudit.simulation.sweep import SweptRun, plan_sweep, run_sweep
from flaudit.simulation.sweep_file import Variant, read_sweep
from flaudit.support.progress import tracked

SWEEPS = Path(__file__).with_name("paper_sweeps")


@dataclass(frozen=True)
class Study:
    """Every sweep file, once for each of some settings that differ in their seed."""

    cache: Path
    bases: Sequence[Variant]
    executor: Executor

    def simulate(self) -> None:
        """Make the logs that the cache lacks. A run that several sweeps share is made once."""
        self._made(self.runs(*(path.stem for path in sorted(SWEEPS.glob("*.toml")))))

    def varied(self, runs: Iterable[SweptRun], **options: object) -> list[SweptRun]:
        """Return the same runs with other options, making those that the cache lacks."""
        return self._made(plan_sweep([run.variant.with_options(options) for run in runs], self.cache / "runs"))

    def runs(self, *sweeps: str) -> list[SweptRun]:
        """Return the distinct runs of some sweeps."""
        variants = [one for base in self.bases for name in sweeps for one in read_sweep(SWEEPS / f"{name}.toml", base)]
        return plan_sweep(variants, self.cache / "runs")

    def measure(self, measure: Callable[[SweptRun], Result], runs: Sequence[SweptRun]) -> list[Result]:
        """Return a result for each run."""
        results = self.executor.map(partial(cached, measure, self.cache / "results"), runs)
        return list(tracked(results, measure.__name__, len(runs)))

    def _made(self, runs: list[SweptRun]) -> list[SweptRun]:
        if failed := [run for run in run_sweep(runs, self.executor) if run.error]:
            raise SystemExit(f"{failed[0].variant.options}: {failed[0].error}")
        return runs


def grouped(runs: Iterable[SweptRun], key: Callable[[Variant], Hashable]) -> dict[Hashable, list[SweptRun]]:
    """Return the runs of each cell, which differ in their seed."""
    cells = defaultdict(list)
    for run in runs:
        cells[key(run.variant)].append(run)
    return cells
