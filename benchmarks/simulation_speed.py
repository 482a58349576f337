"""Whole-process times of `simulate` and of other simulators, on the paper's federation without an attack.

python benchmarks/simulation_speed.py --data-dir DIR [--rounds N] [--pfl-python PYTHON]

Everything runs on two CPUs, one process after the other. Only flaudit writes a log. The CPUs must be idle:
the untuned peers' threads spin while they wait for each other, which on a busy machine takes many times as long.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from simulation_peers import WORKERS
from tables import markdown

from flaudit.simulation.recipes import Recipe

_ROOT = Path(__file__).resolve().parents[1]
_TUNED_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(10**9), "MALLOC_TRIM_THRESHOLD_": str(10**9)}
_PEERS = {"loop": "Plain PyTorch loop", "flower": "Flower, without Ray", "pfl": "pfl-research"}


def timed(command: list[str], settings: dict[str, str]) -> dict[str, object]:
    """Run a simulator, free of the caller's own tuning, and return its time and the accuracy that it states."""
    inherited = {name: value for name, value in os.environ.items() if not re.match(r"MALLOC_|\w+_NUM_THREADS", name)}
    environment = inherited | settings | {"PYTHONPATH": str(_ROOT)}
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    return {"Seconds": seconds, "Accuracy": re.findall(r"accuracy is (\S+)", done.stdout + done.stderr)[0]}


def compared(device: str, pythons: dict[str, str], options: list[str]) -> list[dict[str, object]]:
    """Return flaudit's row, and two for each peer."""
    options = [*options, "--device", device]
    command = [sys.executable, "-m", "flaudit", "simulate", "-o", "run.h5", "--dataset", "mnist", "--attack", "none"]
    results = {"flaudit": timed([*command, *options], {})}
    for peer, python in pythons.items():
        command = [python, str(_ROOT / "benchmarks" / "simulation_peers.py"), peer, *options]
        results[_PEERS[peer]] = timed(command, {})
        results[f"{_PEERS[peer]}, tuned"] = timed([*command, "--tuned"], _TUNED_MALLOC)
    unit = results["flaudit"]["Seconds"]
    return [
        {"Simulator": name, "Device": device, **result, "Ratio to flaudit": result["Seconds"] / unit}
        for name, result in results.items()
    ]


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, help="of MNIST")
    parser.add_argument("--rounds", type=int, default=Recipe().rounds)
    parser.add_argument("--pfl-python", type=Path, help="an interpreter that has pfl and flaudit's requirements")
    given = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:WORKERS])
    options = ["--data-dir", str(given.data_dir.resolve()), "--rounds", str(given.rounds)]
    pythons = {"loop": sys.executable, "flower": sys.executable}
    rows = compared("cpu", pythons | ({"pfl": str(given.pfl_python.absolute())} if given.pfl_python else {}), options)
    if not given.pfl_python:
        rows.append({"Simulator": _PEERS["pfl"], "Device": "cpu", "Seconds": "not measured"})
    if torch.cuda.is_available():
        rows += compared("cuda", {"loop": sys.executable}, options)
    else:
        rows.append({"Simulator": "flaudit", "Device": "cuda", "Seconds": "not measured"})
    print(f"{given.rounds} rounds, torch {torch.__version__}:\n\n{markdown(rows)}")


if __name__ == "__main__":
    main()
