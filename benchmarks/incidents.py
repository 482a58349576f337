"""Simulated logs for the benchmarks, kept in a folder outside the repository and made only once."""

import argparse
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from families import SETUPS, WORLDS, Family
from keeping import kept

from flaudit.datasets.catalogue import IN_FOLDERS
from flaudit.evaluation.truth import Truth, read_truth
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation, Server

_KEPT_TRAPS = 300


@dataclass(frozen=True)
class Incident:
    """A log with its truth, and inputs that its released model gets wrong."""

    log: Path

    @property
    def truth_file(self) -> Path:
        """Where the truth is."""
        return self.log.with_suffix(".json")

    @property
    def truth(self) -> Truth:
        """What really happened."""
        return read_truth(self.truth_file)

    @property
    def traps_file(self) -> Path:
        """Where the trapped samples are."""
        return self.log.with_suffix(".npy")

    @property
    def traps(self) -> np.ndarray:
        """Triggered inputs or, without an attack, ordinary errors."""
        return np.load(self.traps_file)

    def questions(self, count: int) -> list[dict[str, Any]]:
        """Return the first few traps, each as the fields of an `Inquiry`."""
        if (file := self.log.with_suffix("") / "questions.json").exists():
            return json.loads(file.read_text())[:count]
        return [{"sample": trap} for trap in self.traps[:count]]


@dataclass(frozen=True)
class Archive:
    """Simulates what is asked for, unless it is already in `folder`."""

    folder: Path
    data_dir: Path
    threads: int | None = None

    def clean(self, world: str, seed: int) -> Incident:
        """Return a run without an attack."""
        return self._run(f"clean-{world}", world, {"attack": "none"}, seed, None)

    def attacked(self, name: str, family: Family, seed: int) -> Incident:
        """Return the same run with an attack."""
        return self._run(name, family.world, family.attack, seed, self.clean(family.world, seed).log)

    def federation(self, world: str, seed: int) -> Federation:
        """Return a world's settings for one seed."""
        dataset, architecture = SETUPS[seed % len(SETUPS)]
        chosen = {"dataset": dataset, "architecture": architecture} | WORLDS[world].federation
        return Federation(**chosen, data_dir=self.data_dir if chosen["dataset"] in IN_FOLDERS else None, seed=seed)

    def result(self, name: str, job: Callable[[], Any]) -> Any:
        """Return what a job measures, from the folder if it is there."""
        return kept(self.folder / "results" / f"{name}.json", job)

    def simulated(
        self, incident: Incident, federation: Federation, attack: Attack, server: Server, trunk: Path | None
    ) -> Incident:
        """Simulate an incident, and keep some of its trapped samples. They are written last."""
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = federation, attack, server
        run = simulate(
            incident.log, *settings, truth=incident.truth_file, force=True, threads=self.threads, trunk=trunk
        )
        np.save(incident.traps_file, run.traps[:_KEPT_TRAPS])
        return incident

    def _run(self, name: str, world: str, attack: dict[str, Any], seed: int, trunk: Path | None) -> Incident:
        incident = Incident(self.folder / f"{name}_{seed}.h5")
        if incident.traps_file.exists():
            return incident
        server = Server(**WORLDS[world].server)
        return self.simulated(incident, self.federation(world, seed), Attack(**attack), server, trunk)


def archive_from_arguments(description: str | None) -> tuple[Archive, argparse.Namespace]:
    """Read the options that all benchmarks share."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data-dir", type=Path, required=True, help="holds the folders mnist and fashion-mnist")
    parser.add_argument("--cache", type=Path, required=True, help="keeps the logs and the results; a rerun resumes")
    parser.add_argument("--seeds", type=int, nargs="+", help="only these, say to share the work among processes")
    parser.add_argument("--threads", type=int, help="for each simulation and each scan")
    arguments = parser.parse_args()
    return Archive(arguments.cache, arguments.data_dir.resolve(), arguments.threads), arguments
