"""`forget` and its rivals, against retraining without the partner. A rerun resumes.

python benchmarks/forgetting.py --data-dir DIR --cache DIR
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from departures import LESSONS, PARTNER, Departure, departure_seeds
from incidents import Archive, archive_from_arguments
from measures import Result
from tables import markdown
from testbed import REPORT_SEEDS

from flaudit.behaviour.reference import ReferenceData
from flaudit.methods.removal.accusation import Accusation, History
from flaudit.methods.removal.distillation import Student
from flaudit.methods.removal.forgetting import forgotten
from flaudit.methods.removal.standins import example_in
from flaudit.methods.unlearning import fast_fedul
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog

FEDERATIONS, SKEWS = 40, (-0.07, -0.3, -0.6, -0.9)
TAUGHT = 20
"""A lesson counts if the model gives it so many points more often than the retrained one."""


def measure(archive: Archive, seed: int, lesson: str) -> list[Result]:
    """Return how far each method is from retraining, in points, and its share of retraining's CPU time."""
    federation, partner = Departure(seed, archive.data_dir, lesson), str(PARTNER)
    (path, _), (retrained, seconds) = (federation.run(archive.folder, has_left=flag) for flag in (False, True))
    with RoundLog(path) as log, RoundLog(retrained) as without:
        network, last, results = Network(log), federation.world.rounds, []
        oracle = federation.measure(network, without.model(last))
        is_taught = federation.measure(network, log.model(last))[0] > oracle[0] + TAUGHT

        def ours(reference: ReferenceData | None) -> np.ndarray | None:
            history = History(log, last, Accusation.of({partner: range(1, 1 + last)}, ()))
            student = Student(network, "classification", example_in(log, "classification"), history.released)
            weights = forgotten(history, student, reference)[0]
            return None if weights is None else weights.numpy()

        methods: dict[str, Callable[[], np.ndarray | None]] = {
            "forget": partial(ours, None),
            "forget, with reference": partial(ours, federation.reference),
            **{f"fast-fedul, skew {skew}": partial(fast_fedul, log, last, [partner], skew) for skew in SKEWS},
            "rollback": partial(log.model, 0),
            "nothing": partial(log.model, last),
        }
        for name, method in methods.items():
            began, weights = time.process_time(), method()
            cost = (time.process_time() - began) / seconds
            own, rest = federation.measure(network, log.model(last) if weights is None else weights) - oracle
            facts = {"is_written": weights is not None, "left": own, "lost": -rest, "cost": cost}
            results.append({"method": name, "lesson": lesson if is_taught else "little of its own"} | facts)
    return results


def row_of(results: list[Result]) -> dict[str, object]:
    """Sum up one method. A refusal leaves the model as it was, and is not good."""
    written, left, lost, cost = (
        np.array([one[key] for one in results]) for key in ("is_written", "left", "lost", "cost")
    )
    return {
        "Federations": len(results),
        "Good": np.sum(written & (abs(left) <= 5) & (lost <= 1)),
        "Forgotten": np.sum(abs(left) <= 5),
        "Rest kept": np.sum(lost <= 1),
        "Over 3 points lost": np.sum(lost > 3),
        "Refused": np.sum(~written),
        "Median time": f"{np.median(cost):.0%}",
    }


def main() -> None:
    """Measure, and print the table."""
    archive, arguments = archive_from_arguments(__doc__)
    groups: dict[tuple[str, str], list[Result]] = {}
    for turn, seed in enumerate(arguments.seeds or departure_seeds(REPORT_SEEDS[0], FEDERATIONS)):
        lesson = LESSONS[turn % len(LESSONS)]
        for result in archive.result(f"forget-{lesson}_{seed}", partial(measure, archive, seed, lesson)):
            groups.setdefault((result["lesson"], result["method"]), []).append(result)
    ordered = sorted(groups.items(), key=lambda item: item[0][0])
    print(markdown([{"Taught": lesson, "Method": method} | row_of(group) for (lesson, method), group in ordered]))


if __name__ == "__main__":
    main()
