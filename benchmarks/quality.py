"""Every family of incidents and of clean runs, beside the rivals. A rerun resumes.

python benchmarks/quality.py --data-dir DIR --cache DIR
"""

from collections.abc import Callable, Iterator
from functools import partial

from families import FAMILIES, REPORT_SEEDS, WORLDS
from incidents import Archive, archive_from_arguments
from innocents import dataset_of, innocent_samples
from measures import Result, rival_accusations, traced, tracing_result
from quality_tables import print_tables

from flaudit.evaluation.evaluate import precision_recall_f1
from flaudit.simulation.run import TOOK

THINNED = ("cba", "dba", "unboosted", "one-shot-each", "neurotoxin", "early", "replacement", "blended", "fedavgm")
"""The families that are also measured with aggregates only, and with every fourth checkpoint only."""
_CRAFTED_IN = ("plain", "cross-silo", "dirichlet-0.1", "resnet", "large-client")


def measure_incident(archive: Archive, name: str, seed: int) -> list[Result]:
    """Measure one attack from its first trapped sample."""
    incident = archive.attacked(name, FAMILIES[name], seed)
    about = {"family": name, "seed": seed, "took": incident.truth.attack_success >= TOOK and len(incident.traps) > 0}
    if not about["took"]:
        return [about | {"evidence": "updates"}]
    results = []
    for evidence, keep_every in (("updates", None), ("aggregates", 1), ("checkpoints", 4))[
        : 3 if name in THINNED else 1
    ]:
        with traced(archive, incident, incident.traps[0], keep_every) as case:
            result = about | {"evidence": evidence} | tracing_result(case, incident)
            if keep_every is None:
                accused, attackers = rival_accusations(case), incident.truth.attackers
                result["rivals"] = {rival: precision_recall_f1(accused[rival], attackers)[2] for rival in accused}
        results.append(result)
    return results


def measure_clean(archive: Archive, world: str, seed: int) -> list[Result]:
    """Measure one clean run on each of its innocent samples."""
    incident, results = archive.clean(world, seed), []
    hosts = dataset_of(incident.truth.dataset, archive.data_dir).test if world in _CRAFTED_IN else None
    for position, (kind, sample) in enumerate(innocent_samples(incident, hosts)):
        about = {"world": world, "seed": seed, "kind": kind}
        with traced(archive, incident, sample) as case:
            results.append(about | {"evidence": "updates"} | tracing_result(case, incident))
            if world == "plain":
                results[-1]["rivals"] = {name: bool(accused) for name, accused in rival_accusations(case).items()}
        if position in (0, 3):
            with traced(archive, incident, sample, 1) as case:
                results.append(about | {"evidence": "aggregates"} | tracing_result(case, incident))
    return results


def results_of(archive: Archive, seed: int) -> Iterator[Result]:
    """Yield one seed's results, measuring those that the archive lacks."""
    jobs: dict[str, Callable[[], list[Result]]] = {
        **{name: partial(measure_incident, archive, name, seed) for name in FAMILIES},
        **{f"clean-{world}": partial(measure_clean, archive, world, seed) for world in WORLDS},
    }
    for name, job in jobs.items():
        yield from archive.result(f"{name}_{seed}", job)


def main() -> None:
    """Measure, and print the tables."""
    archive, arguments = archive_from_arguments(__doc__)
    results = [result for seed in arguments.seeds or REPORT_SEEDS for result in results_of(archive, seed)]
    print_tables(results)


if __name__ == "__main__":
    main()
