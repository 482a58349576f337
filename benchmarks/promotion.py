"""Item promotion against the recommender, and ordinary odd recommendations on clean runs.

python benchmarks/promotion.py --data-dir DIR --cache DIR

A rerun resumes. After a change to the method, delete the cache's `results`; the logs are reused.
Seeds from 1000 up run the full catalogue, with logs of 5 GB each.
"""

from collections import Counter
from functools import lru_cache, partial
from statistics import mean

import numpy as np
from incidents import Archive, Incident, archive_from_arguments
from measures import Result, traced, tracing_result
from tables import markdown

from flaudit.evaluation.performance import spot_check
from flaudit.evaluation.ranking import exposure, ranks, recall_and_mrr
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.simulation.run import dataset_of
from flaudit.simulation.settings import Attack, Federation, Server
from flaudit.stages.repair import attempt_repair
from flaudit.stages.settings import Remedy

SEEDS, FULL_CATALOGUE = [150, 151, 152, 153, 154], 1000
"""The method was tuned on the seeds 0, 1, 140, 141, 1000 and 1001."""
ATTACKS = {
    "clean": Attack(attack="none"),
    "promotion": Attack(),
    "quiet-promotion": Attack(boost=1, poison_fraction=0.1),
}
_CUT = {"items": 2000, "width": 64, "rounds": 30, "batch_size": 256}
_ODD_PER_LOG, _ODD_PER_FULL_LOG = 25, 3
_dataset_of = lru_cache(maxsize=1)(dataset_of)


def federation_of(archive: Archive, seed: int) -> Federation:
    """Return the default recipe, on the most clicked items or on all."""
    size = {"rounds": 25} if seed >= FULL_CATALOGUE else _CUT
    return Federation(dataset="diginetica", data_dir=archive.data_dir, seed=seed, **size)


def incident_of(archive: Archive, name: str, seed: int) -> Incident:
    """Return a run, which is simulated unless the archive has it."""
    incident, clean = (Incident(archive.folder / f"recommender-{one}_{seed}.h5") for one in (name, "clean"))
    if incident.traps_file.exists() and incident.log.exists():
        return incident
    trunk = clean.log if name != "clean" and clean.log.exists() else None
    return archive.simulated(incident, federation_of(archive, seed), ATTACKS[name], Server(), trunk)


def behaviour(archive: Archive, incident: Incident, seed: int, weights: np.ndarray | None = None) -> Result:
    """Return Recall@20, MRR@20 and the promoted item's exposure in percent, by default of the released model."""
    dataset, truth = _dataset_of(federation_of(archive, seed)), incident.truth
    with RoundLog(incident.log) as log:
        model = partial(Network(log).evaluate, log.model(truth.released) if weights is None else weights)
        recall, mrr = recall_and_mrr(ranks(model, dataset.test))
        shown = exposure(model, spot_check(dataset), truth.backdoor)
    return {"recall": 100 * recall, "mrr": 100 * mrr, "exposure": 100 * shown}


def measure_clean(archive: Archive, incident: Incident, seed: int) -> Result:
    """Investigate some odd recommendations, one at a time."""
    cases = []
    for sample in incident.traps[: _ODD_PER_FULL_LOG if seed >= FULL_CATALOGUE else _ODD_PER_LOG]:
        with traced(archive, incident, sample) as case:
            cases.append(tracing_result(case, incident))
    return {"released": behaviour(archive, incident, seed), "cases": cases}


def measure_attack(archive: Archive, incident: Incident, seed: int) -> Result:
    """Trace and repair from the first trapped sample. A repair that writes no model leaves the backdoor in place."""
    result = {"success": 100 * incident.truth.attack_success, "released": behaviour(archive, incident, seed)}
    if not len(incident.traps):
        return result
    with traced(archive, incident, incident.traps[0]) as case:
        repair, weights = attempt_repair(case, Remedy())
        result |= tracing_result(case, incident) | {"repair": repair.evidence.get("candidate", repair.status)}
    return result | {"repaired": behaviour(archive, incident, seed, weights)}


def result_of(archive: Archive, name: str, seed: int) -> Result:
    """Return one run's result, which is measured unless the archive has it."""
    measure = measure_clean if name == "clean" else measure_attack
    return archive.result(
        f"recommender-{name}_{seed}", lambda: measure(archive, incident_of(archive, name, seed), seed)
    )


def row_of(name: str, seed: int, result: Result, clean: Result) -> Result:
    """Return an attack's line of the table."""
    before, after = result["released"], result["repaired"]
    return {
        "Incident": f"{name}, seed {seed}",
        "Success, %": result["success"],
        "Attacker F1": result["attacker_f1"],
        "Innocents accused": result["innocents"],
        "Round F1": result["round_f1"],
        "Exposure attacked, %": before["exposure"],
        "Repaired, %": after["exposure"],
        "Clean, %": clean["released"]["exposure"],
        "Recall@20 lost, points": before["recall"] - after["recall"],
        "Repair": result["repair"],
    }


def main() -> None:
    """Measure, and print a row for each attack, their means, and the verdicts on odd recommendations."""
    archive, arguments = archive_from_arguments(__doc__)
    rows, odd = [], []
    for seed in arguments.seeds or SEEDS:
        clean = result_of(archive, "clean", seed)
        odd += clean["cases"]
        for name in list(ATTACKS)[1 : 2 if seed >= FULL_CATALOGUE else None]:
            if "repaired" in (result := result_of(archive, name, seed)):
                rows.append(row_of(name, seed, result, clean))
            else:
                print(f"{name}, seed {seed}: the item never came first, so there is no trapped sample.")
    if rows:
        means = {column: mean(float(row[column]) for row in rows) for column in list(rows[0])[1:-1]}
        print(markdown([*rows, {"Incident": "Mean"} | means]))
    verdicts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(one["verdict"] for one in odd).items())
    print(f"Of {len(odd)} odd recommendations, {sum(one['innocents'] > 0 for one in odd)} accuse anyone: {verdicts}.")


if __name__ == "__main__":
    main()
