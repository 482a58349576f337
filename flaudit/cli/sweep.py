"""`flaudit simulate --sweep`."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from flaudit.cli import pipe
from flaudit.cli.terminal import say, table, write_bytes, write_lines
from flaudit.cluster import cluster_executor
from flaudit.errors import InsufficientEvidenceError
from flaudit.evaluation.truth import read_truth
from flaudit.model.devices import device_named
from flaudit.simulation.processes import process_pool
from flaudit.simulation.settings import Sweep
from flaudit.simulation.sweep import SweptRun, plan_sweep, run_sweep
from flaudit.simulation.sweep_file import Variant, read_sweep
from flaudit.support.cpus import usable_cpus
from flaudit.support.wording import counted


def simulate_sweep(
    file: Path, folder: Path, base: Variant, sweep: Sweep, threads: int | None, *, as_json: bool
) -> None:
    """Run a sweep, or one part of it, and list its runs."""
    runs = plan_sweep(read_sweep(file, base), folder, sweep.share())
    if not sweep.dry_run:
        jobs, address = sweep.jobs or usable_cpus(), sweep.scheduler
        if address is None:  # A cluster's workers may have a GPU that this machine lacks.
            for name in {run.variant.federation.device for run in runs if not run.folder.exists()}:
                device_named(name)
        with process_pool(jobs) if address is None else cluster_executor(address, whole_process=True) as pool:
            runs = run_sweep(runs, pool, threads=threads or 1)
    if pipe.wants_stream(as_json):
        write_bytes(b"".join(json.dumps(_described(run)).encode() + b"\n" for run in runs))
    else:
        write_lines(table(list(_rows(runs))))
    failed = [run for run in runs if run.error]
    for run in failed:
        say(f"{run.folder.name}: {run.error}")
    if failed:
        raise InsufficientEvidenceError(f"{counted(len(failed), 'run')} of {len(runs):,} failed")


def _described(run: SweptRun) -> dict[str, Any]:
    about = {"name": run.folder.name, "options": run.variant.options}
    if not run.folder.exists():
        return about | ({"status": "failed", "error": run.error} if run.error else {"status": "pending"})
    truth = read_truth(run.truth)
    files = {"log": str(run.log), "truth": str(run.truth), "trap": str(run.trap) if run.trap.exists() else None}
    return about | {"status": "done"} | files | {"accuracy": truth.accuracy, "attack_success": truth.attack_success}


def _rows(runs: Sequence[SweptRun]) -> Iterator[Sequence[object]]:
    keys = dict.fromkeys(key for run in runs for key in run.variant.options)
    varying = [key for key in keys if len({run.variant.value(key) for run in runs}) > 1]
    yield "Run", *(key.replace("_", "-") for key in varying), "Status", "Accuracy", "Success"
    for run in runs:
        about = _described(run)
        values = ("default" if value is None else value for value in map(run.variant.value, varying))
        shares = ("" if share is None else f"{share:.1%}" for share in map(about.get, ("accuracy", "attack_success")))
        yield about["name"], *values, about["status"], *shares
