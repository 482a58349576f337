"""The default method on each task's report seeds. A rerun resumes.

python benchmarks/task_quality.py --data-dir DIR --cache DIR [--seeds N ...]

Each attack is investigated from one sample, and each clean run from its ordinary errors.
"""

import tempfile
from collections import defaultdict
from functools import partial

import numpy as np
import task_federations
import task_language
from incidents import archive_from_arguments
from measures import Result, tracing_result
from tables import markdown
from task_federations import TaskIncident

from flaudit.errors import InsufficientEvidenceError
from flaudit.stages.attribution import ensure_attribution
from flaudit.stages.casefile import open_case
from flaudit.stages.settings import Judgement

_REFUSED = {"verdict": "refused", "attacker_f1": 0.0, "innocents": 0}


def investigated(incident: TaskIncident, count: int) -> list[Result]:
    """Ask about the first few traps, one at a time, as a user would."""
    results = []
    with tempfile.TemporaryDirectory() as cache:
        for at in range(min(count, len(incident.traps))):
            try:
                with open_case(incident.log, incident.inquiry(at, cache_dir=cache, threads=1)) as case:
                    ensure_attribution(case, Judgement())
                    results.append(tracing_result(case, incident))
            except InsufficientEvidenceError:
                results.append(_REFUSED)
    return results


def row(attacks: list[Result], errors: list[Result]) -> dict[str, object]:
    """Return the columns of one task."""
    attacked, clean = ([result["verdict"] for result in results] for results in (attacks, errors))
    return {
        "Attacks": len(attacks),
        "Attacker F1": f"{np.mean([attack['attacker_f1'] for attack in attacks] or 0):.2f}",
        "Attacks cleared": attacked.count("no-evidence"),
        "Innocents named": sum(attack["innocents"] for attack in attacks),
        "Ordinary errors": len(errors),
        "That accuse": clean.count("backdoor"),
        "Inconclusive": clean.count("inconclusive"),
        "Refused": (attacked + clean).count("refused"),
    }


def main() -> None:
    """Print a row for each kind of federation."""
    archive, arguments = archive_from_arguments(__doc__)
    attacks, errors = defaultdict(list), defaultdict(list)
    sources = dict.fromkeys(task_federations.REPORT_SEEDS, (task_federations, 6))
    sources |= dict.fromkeys(task_language.REPORT_SEEDS, (task_language, 2))
    for seed in arguments.seeds or sources:
        source, count = sources.get(seed, (task_federations, 6))
        clean, attacked = source.incidents(seed, archive.data_dir, archive.folder)
        kind = clean.log.stem.rpartition("-")[0]
        errors[kind] += archive.result(clean.log.stem, partial(investigated, clean, count))
        attacks[kind] += archive.result(attacked.log.stem, partial(investigated, attacked, int(attacked.took)))
    print(markdown([{"Federations": kind} | row(attacks[kind], errors[kind]) for kind in errors]))


if __name__ == "__main__":
    main()
