"""Running many simulations: two maps over an executor, first the shared rounds and then the runs."""

import json
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from flaudit.behaviour.claim import WITH_EXPECTED
from flaudit.datasets import load_dataset
from flaudit.errors import FlauditError, RuleError, UsageError
from flaudit.roundlog.names import RUN
from flaudit.roundlog.writer import HDF5_SUFFIXES
from flaudit.simulation.attacks import attack_named
from flaudit.simulation.run import dataset_of, reads_text, simulate
from flaudit.simulation.settings import Attack
from flaudit.simulation.sweep_file import Variant
from flaudit.support.outputs import publishing
from flaudit.support.progress import tracked

_TRUNKS = "trunks"


@dataclass(frozen=True)
class SweptRun:
    """One run of a sweep. Its folder exists only once the run is whole.

    Attributes:
        variant: Its settings.
        folder: Where its files are, or will be.
        error: Why it could not be simulated, if it could not.
    """

    variant: Variant
    folder: Path
    error: str | None = None

    @property
    def log(self) -> Path:
        """The round log."""
        return self.folder / "log.h5"

    @property
    def truth(self) -> Path:
        """The ground truth."""
        return self.folder / "truth.json"

    @property
    def trap(self) -> Path:
        """The trapped sample; absent if the model gets no such input wrong."""
        return next(self.folder.glob("trap.*"), self.folder / "trap.npy")


def plan_sweep(variants: Sequence[Variant], folder: Path | str, part: tuple[int, int] = (1, 1)) -> list[SweptRun]:
    """Return the runs that fall to one part of a job array, with those that share rounds next to each other.

    Args:
        variants: The whole sweep, which must be the same for every part.
        folder: Will hold a folder for each run.
        part: Which part this is, from 1, and of how many.
    """
    index, count = part
    if Path(folder).suffix.lower() in HDF5_SUFFIXES or Path(folder).is_file() or (Path(folder) / RUN).exists():
        raise UsageError(f"the output of a sweep is a folder for its runs, not a file or a log such as {folder}")
    if not 1 <= index <= count:
        raise UsageError(f"--part counts from 1 to the number of parts, so it cannot be {index}/{count}")
    related = defaultdict(list)
    for variant in {variant.name: variant for variant in variants}.values():
        related[_without_attack(variant)].append(SweptRun(variant, Path(folder) / variant.name))
    runs = [run for family in related.values() for run in family]
    return runs[(index - 1) * len(runs) // count : index * len(runs) // count]


def run_sweep(runs: Sequence[SweptRun], executor: Executor, *, threads: int | None = 1) -> list[SweptRun]:
    """Simulate the runs that are not there yet, and return all. Each is the same as from `simulate` alone.

    Runs that differ only in their attack, their length or what is logged train the rounds before the
    attack once. A run that fails, say by diverging, gets an `error` and does not stop the others.

    Args:
        runs: From `plan_sweep`.
        executor: Its workers must see the same files, and each needs a process of its own, since
            building a model seeds torch's global generator.
        threads: How many clients of one run train at once.

    Raises:
        UsageError: Some run's attack does not fit its federation. Nothing was simulated.
    """
    missing = [run for run in runs if not run.folder.exists()]
    trunk_of, to_train = _plan_trunks(missing)
    for run in missing:
        (run.folder.parent / _TRUNKS).mkdir(parents=True, exist_ok=True)
    trained = executor.map(partial(_train_trunk, threads=threads), to_train.values(), to_train)
    list(tracked(trained, "training shared rounds", len(to_train)))
    finished = executor.map(partial(_simulate, threads=threads), missing, [trunk_of.get(run) for run in missing])
    outcomes = dict(zip(missing, tracked(finished, "simulating", len(missing)), strict=True))
    return [outcomes.get(run, run) for run in runs]


def _without_attack(variant: Variant) -> Variant:
    """Return what the runs that share their first rounds have in common."""
    whole_log = {"rounds": 1, "secure": False, "checkpoint_every": 1}
    return Variant(variant.federation, Attack(attack="none"), variant.server).with_options(whole_log)


def _plan_trunks(runs: Sequence[SweptRun]) -> tuple[dict[SweptRun, Path], dict[Path, Variant]]:
    """Return the log from which each run copies its first rounds, and those of the logs that are yet to train."""
    load = cache(load_dataset)
    quiet: dict[tuple[Path, Variant], dict[SweptRun, int]] = defaultdict(dict)
    for run in runs:
        federation, attack = run.variant.federation, run.variant.attack
        dataset = dataset_of(federation, load)
        try:
            acts = attack_named(attack.attack)(attack, federation, dataset).acts
        except UsageError as error:
            raise UsageError(f"the run with {json.dumps(run.variant.options)}: {error}") from error
        if rounds := min(acts, default=federation.training.rounds + 1) - 1:
            quiet[run.folder.parent / _TRUNKS, _without_attack(run.variant)][run] = rounds
    trunk_of, to_train = dict[SweptRun, Path](), dict[Path, Variant]()
    for (folder, common), needs in quiet.items():
        longest = max(needs.values())
        kept = (path for path in folder.glob(f"{common.name}.*.h5") if int(path.stem.rpartition(".")[2]) >= longest)
        trunk = min(kept, default=None)
        if trunk is None and len(needs) > 1:
            trunk = folder / f"{common.name}.{longest}.h5"
            to_train[trunk] = common.with_options({"rounds": longest})
        trunk_of |= dict.fromkeys(needs, trunk) if trunk else {}
    return trunk_of, to_train


def _train_trunk(variant: Variant, path: Path, *, threads: int | None) -> None:
    try:
        # Forced, because another part of a job array may be writing the same bytes.
        simulate(path, variant.federation, variant.attack, variant.server, force=True, threads=threads)
    except (FlauditError, OSError):
        return  # Each run then trains alone, and reports the failure if it too meets it.


def _simulate(run: SweptRun, trunk: Path | None, *, threads: int | None) -> SweptRun:
    if run.folder.exists():  # A cluster repeats a task whose worker died before it could report.
        return run
    variant = run.variant
    try:
        with publishing(run.folder) as folder:
            folder.mkdir()
            draft = SweptRun(variant, folder)
            dataset = dataset_of(variant.federation)
            simulate(
                draft.log,
                variant.federation,
                variant.attack,
                variant.server,
                truth=draft.truth,
                trap=folder / ("trap.txt" if reads_text(variant.federation, dataset) else "trap.npy"),
                expected=folder / "expected.npy" if dataset.task in WITH_EXPECTED else None,
                threads=threads,
                trunk=trunk if trunk and trunk.exists() else None,
            )
            (folder / "options.json").write_text(json.dumps(variant.options) + "\n")
    except FlauditError as error:
        is_damaged = trunk is not None and isinstance(error, RuleError)
        return SweptRun(
            variant, run.folder, f"{trunk} is damaged; delete it, and run again" if is_damaged else str(error)
        )
    return run
