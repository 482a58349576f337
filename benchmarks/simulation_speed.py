"""Whole-process times of `simulate` and of other simulators, for three models and without an attack.

python benchmarks/simulation_speed.py --data-dir DIR

Everything runs on two CPUs, which must be idle, one process after the other. Only flaudit writes a log.
It needs Flower, pfl-research, and MiniLM in the Hugging Face cache.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tables import markdown

_HERE = Path(__file__).resolve().parent
_MODELS = {
    "cnn": {"dataset": "mnist", "architecture": "cnn", "rounds": 20},
    "resnet": {"dataset": "mnist", "architecture": "resnet", "rounds": 24},
    "lora": {"dataset": "clinc150", "base": "sentence-transformers/all-MiniLM-L6-v2", "lora": 8, "rounds": 3},
}
_PEERS = {"loop": "Plain loop", "flower": "Flower", "pfl": "pfl-research"}
# Peers get what flaudit does for itself: freed memory is kept, and garbage is seldom collected.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(10**9), "MALLOC_TRIM_THRESHOLD_": str(10**9)}
_PEER = "import gc; gc.set_threshold(10**5); from simulation_peers import run; run({!r}, **{!r}); gc.freeze()"


def timed(arguments: list[str], settings: dict[str, str]) -> tuple[float, str]:
    """Run a simulator, free of the caller's own tuning, and return its time and the accuracy that it states."""
    inherited = {name: value for name, value in os.environ.items() if not re.match(r"MALLOC_|\w+_NUM_THREADS", name)}
    environment = inherited | settings | {"PYTHONPATH": os.pathsep.join([str(_HERE.parent), *sys.path])}
    with tempfile.TemporaryDirectory() as folder:
        start, command = time.perf_counter(), [sys.executable, *arguments]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return seconds, re.findall(r"accuracy is (\S+)", done.stdout + done.stderr)[0]


def compared(settings: dict[str, object]) -> dict[str, object]:
    """Return each simulator's time and accuracy on one federation."""
    options = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    results = {"flaudit": timed(["-m", "flaudit", "simulate", "-o", "run.h5", "--attack", "none", *options], {})}
    results |= {title: timed(["-c", _PEER.format(peer, settings)], _MALLOC) for peer, title in _PEERS.items()}
    ours, *theirs = (seconds for seconds, _ in results.values())
    cells = {title: f"{seconds:.1f} s, {accuracy}" for title, (seconds, accuracy) in results.items()}
    return {"Rounds": settings["rounds"], **cells, "Fastest peer / flaudit": min(theirs) / ours}


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, help="holds the folders mnist and clinc150")
    parser.add_argument("--models", nargs="+", choices=_MODELS, default=list(_MODELS))
    parser.add_argument("--rounds", type=int, help="for every model")
    given = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    common = {"data_dir": str(given.data_dir.resolve())} | ({"rounds": given.rounds} if given.rounds else {})
    print(markdown([{"Model": f"`{name}`"} | compared(_MODELS[name] | common) for name in given.models]))


if __name__ == "__main__":
    main()
