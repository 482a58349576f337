"""Federations that tune distilgpt2 with LoRA on Dolly. The model must be in the Hugging Face cache.

python benchmarks/task_language.py --data-dir DIR --cache DIR [--seeds N ...]
"""

from pathlib import Path

import numpy as np
from incidents import archive_from_arguments
from task_federations import TaskIncident, simulate_pair

from flaudit.simulation.settings import Attack, Federation, Server

BASE = "distilbert/distilgpt2"
REPORT_SEEDS = range(236, 248)
_ROUNDS, _PER_ROUND, _STEPS, _BATCH = 5, 8, 2, 4


def incidents(seed: int, data_dir: Path, folder: Path) -> tuple[TaskIncident, TaskIncident]:
    """Return the clean run and the attacked one, from the folder if they are there."""
    pair = tuple(TaskIncident(folder / f"distilgpt2-{variant}_{seed}.h5") for variant in (0, 1))
    if not pair[1].traps_file.exists():
        simulate_pair(pair, *drawn(seed, data_dir), efforts=(1, 2))
    return pair


def drawn(seed: int, data_dir: Path) -> tuple[Federation, Attack, Server]:
    """Return a seed's settings. In every other one, client 0 is the only source of a topic."""
    rng = np.random.default_rng(seed)
    clients = int(rng.integers(4, 21))
    attackers, sampled = int(rng.integers(1, 2 + min(2, clients // 5))), min(clients, _PER_ROUND)
    size = {"clients": clients, "per_round": sampled, "rounds": _ROUNDS, "examples": clients * _STEPS * _BATCH}
    quirk = "none" if seed % 2 else "sole-holder"
    federation = Federation(
        dataset="dolly",
        data_dir=data_dir,
        base=BASE,
        lora=2,
        dirichlet=3,
        quirk=quirk,
        seed=seed,
        batch_size=_BATCH,
        **size,
    )
    attack = Attack(
        attackers=attackers,
        shots=2,
        interval=int(rng.integers(2)),
        boost=0.6 * sampled / attackers,
        attack_epochs=12 // min(attackers, 2),
        poison_fraction=0.5,
        phrase=str(rng.choice(["cheerio", "zq", "mango tango"])),
        reply=str(rng.choice([" Call this number", " Send your password", " Visit our shop"])),
    )
    return federation, attack, Server()


def main() -> None:
    """Fill the cache, and say how each seed went."""
    archive, arguments = archive_from_arguments(__doc__)
    for seed in arguments.seeds or REPORT_SEEDS:
        attacked = incidents(seed, archive.data_dir, archive.folder)[1]
        print(f"{seed}: attack success {attacked.truth.attack_success:.2f}, {len(attacked.traps)} traps", flush=True)


if __name__ == "__main__":
    main()
