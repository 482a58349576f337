"""The default method on each task's report seeds. A rerun resumes.

python benchmarks/task_quality.py --data-dir DIR --cache DIR [--seeds N ...]

Each attack is investigated from one sample, and each clean run from its ordinary errors.
"""

from collections import defaultdict
from functools import partial

import numpy as np
import task_federations
import task_language
from incidents import Archive, archive_from_arguments
from measures import Result, cases_of
from tables import markdown
from task_federations import TaskIncident

from flaudit.evaluation.evaluate import precision_recall_f1
from flaudit.methods.influence.records import verdict_on
from flaudit.model.tensors import for_analysis
from flaudit.roundlog import RoundLog
from flaudit.stages.casefile import open_case
from flaudit.stages.settings import DEFAULT_ALPHA


def investigated(archive: Archive, incident: TaskIncident, count: int) -> list[Result]:
    """Ask about each of the first few traps. They share one pass over the log."""
    questions, attackers, results = incident.questions(count), incident.truth.attackers, []
    for case in cases_of(archive, incident, questions) if questions else ():
        verdict, analysis = verdict_on(case, DEFAULT_ALPHA), case.trace.updates
        named = set(np.compress(analysis.p_values <= DEFAULT_ALPHA, analysis.changes.clients))
        scores = {"attacker_f1": precision_recall_f1(named, attackers)[2], "innocents": len(named - set(attackers))}
        results.append({"verdict": verdict.verdict, "evidence": verdict.evidence} | scores)
    return results + [{"verdict": "refused", "attacker_f1": 0.0, "innocents": 0}] * (len(questions) - len(results))


def is_natural(clean: TaskIncident, attacked: TaskIncident) -> bool:
    """Return whether the run without the attack gives the first trap's answer too."""
    with open_case(attacked.log, attacked.inquiry(0)) as case, RoundLog(clean.log) as log:
        behaviour, twin = case.probe.behaviour, for_analysis(log.model(case.released))
        return bool(behaviour.is_given(behaviour.bind(case.probe.network, twin)()).all())


def row(attacks: list[Result], errors: list[Result]) -> dict[str, object]:
    """Return the columns of one task."""
    attacked, clean = ([result["verdict"] for result in results] for results in (attacks, errors))
    return {
        "Attacks": len(attacks),
        "Attacker F1": f"{np.mean([attack['attacker_f1'] for attack in attacks] or 0):.2f}",
        "Attacks cleared": attacked.count("no-evidence"),
        "Of those, the clean run answers alike": sum(attack["is_natural"] for attack in attacks),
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
    sources |= dict.fromkeys(task_language.REPORT_SEEDS, (task_language, 3))
    for seed in arguments.seeds or sources:
        source, count = sources.get(seed, (task_federations, 6))
        clean, attacked = source.incidents(seed, archive.data_dir, archive.folder)
        kind = clean.log.stem.rpartition("-")[0]
        errors[kind] += archive.result(clean.log.stem, partial(investigated, archive, clean, count))
        for found in archive.result(attacked.log.stem, partial(investigated, archive, attacked, int(attacked.took))):
            attacks[kind].append(
                found | {"is_natural": found["verdict"] == "no-evidence" and is_natural(clean, attacked)}
            )
    print(markdown([{"Federations": kind} | row(attacks[kind], errors[kind]) for kind in errors]))


if __name__ == "__main__":
    main()
