"""`repair --clients` after damage that has no target, against the run without an attack.

python benchmarks/restoring.py --data-dir DIR --cache DIR
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from incidents import archive_from_arguments
from tables import markdown

from flaudit.datasets import load_dataset
from flaudit.evaluation.truth import read_truth
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.simulation.run import simulate
from flaudit.simulation.settings import Attack, Federation
from flaudit.stages.attribution import ensure_attribution
from flaudit.stages.casefile import open_case
from flaudit.stages.repair import attempt_repair
from flaudit.stages.settings import Inquiry, Judgement, Remedy

KINDS, SEEDS = ("sign-flip", "noise", "ipm", "scaling", "flipped-labels"), (1,)
WORLDS = {"2 of 10, throughout": (10, 20, 2, None), "4 of 20, last third": (20, 30, 4, 20)}
"""Clients, rounds, attackers and their first round."""


def measure(world: str, kind: str, seed: int) -> list[float]:
    """Return the accuracy on the digits before the repair and after it. A refusal leaves the model as it was."""
    (clients, rounds, attackers, first), test = WORLDS[world], load_dataset("digits").test
    federation = Federation(clients=clients, rounds=rounds, architecture="mlp", seed=seed)
    attack = Attack(attack=kind) if kind == "none" else Attack(attack=kind, attackers=attackers, first_round=first)
    with tempfile.TemporaryDirectory() as name:
        path, truth, sample = (Path(name) / file for file in ("log.h5", "truth.json", "error.npy"))
        simulate(path, federation, attack, truth=truth)
        with RoundLog(path) as log:
            network, models = Network(log), [np.array(log.model(rounds))] * 2
        np.save(sample, test.inputs[network.evaluate(models[0], test.inputs).argmax(axis=1) != test.labels][0])
        if kind != "none":
            with open_case(path, Inquiry(sample=[sample], cache_dir=Path(name) / "cache")) as case:
                ensure_attribution(case, Judgement(clients=read_truth(truth).attackers))
                if (repaired := attempt_repair(case, Remedy())[1]) is not None:
                    models[1] = repaired
    return [100 * float(np.mean(network.evaluate(one, test.inputs).argmax(axis=1) == test.labels)) for one in models]


def main() -> None:
    """Measure, and print the table."""
    archive, arguments = archive_from_arguments(__doc__)

    def cell(world: str, kind: str) -> str:
        jobs = {seed: partial(measure, world, kind, seed) for seed in arguments.seeds or SEEDS}
        found = [archive.result(f"restoring-{WORLDS[world][0]}-{kind}_{seed}", job) for seed, job in jobs.items()]
        return "{:.1f} to {:.1f}".format(*np.mean(found, axis=0))

    print(markdown([{"Attack": kind} | {world: cell(world, kind) for world in WORLDS} for kind in ("none", *KINDS)]))


if __name__ == "__main__":
    main()
