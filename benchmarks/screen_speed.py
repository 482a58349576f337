"""CPU seconds of a first screen, and of a night with 1% new rounds, against one pass that only checks the digests."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from timing.logs import PAPER, _perceptron, _write

from flaudit.roundlog import RoundLog, names
from flaudit.stages.screen import Screening, screen

_RECIPES = [PAPER._replace(rounds=100), PAPER._replace(build=partial(_perceptron, 784, 1280), rounds=100, clients=4)]


def _seconds(job: Callable[[], object]) -> float:
    start = time.process_time()
    job()
    return round(time.process_time() - start, 3)


def main() -> None:
    """Print the times, which leave out the start of Python and its imports."""
    for recipe in _RECIPES:
        with tempfile.TemporaryDirectory() as name:
            folder, log = Path(name), Path(name, "log")
            _write(recipe, log, folder / "sample.npy")
            (log / names.SEAL).unlink()
            last, run = log / "rounds/000100", partial(screen, log, Screening(cache_dir=folder / "cache", threads=1))
            last.rename(folder / "last")
            with RoundLog(log) as opened:
                times = {"parameters": opened.layout.parameter_count, "hash": _seconds(opened.verify)}
            times["first"] = _seconds(run)
            (folder / "last").rename(last)
            print(times | {"night": _seconds(run)})


if __name__ == "__main__":
    main()
