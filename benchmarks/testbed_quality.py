"""The default method on the test bed's report seeds. A rerun resumes.

python benchmarks/testbed_quality.py --data-dir DIR --cache DIR
"""

from functools import partial

from incidents import Archive, archive_from_arguments
from measures import Result, cases_of, traced, tracing_result
from quality_tables import alpha_rows, clean_rows, overall_row
from tables import markdown
from testbed import ERRORS, REPORT_SEEDS, attacks_of
from testbed.drawing import draw_attack
from testbed.federation import Federation

from flaudit.errors import InsufficientEvidenceError, InvalidInputError
from flaudit.methods.influence.records import verdict_on
from flaudit.roundlog import RoundLog
from flaudit.simulation.run import TOOK
from flaudit.stages.settings import DEFAULT_ALPHA

_REFUSED = {"verdict": "refused", "p_value": 1.0, "attacker_f1": 0.0, "round_f1": 0.0, "innocents": 0}


def measure_attack(archive: Archive, federation: Federation, variant: int) -> list[Result]:
    """Trace from the first trapped sample, if the attack took."""
    clean, incident = (federation.incident(archive.folder, number) for number in (0, variant))
    if incident.truth.attack_success < TOOK or not len(incident.traps):
        return []
    attack = draw_attack(federation.seed, variant)
    about = {"network": federation.world.network, "schedule": attack.schedule, "trigger": attack.trigger}
    about |= {"length": "disguised" if attack.is_disguised else "as it comes", "cause": "unknown"}
    try:
        with traced(archive, incident, incident.traps[0]) as case, RoundLog(clean.log) as log:
            twin = case.probe.network.evaluate(log.model(case.released), incident.traps[:1]).argmax()
            about["cause"] = "the clean run gives that answer too" if twin == attack.target else "the attack"
            return [about | tracing_result(case, incident)]
    except (InsufficientEvidenceError, InvalidInputError):
        return [about | _REFUSED]


def measure_clean(archive: Archive, federation: Federation) -> list[Result]:
    """Investigate the clean run's first errors."""
    incident = federation.incident(archive.folder, 0)
    about = {"kind": federation.world.quirk, "drift": federation.world.drift, "evidence": "updates"}
    try:
        verdicts = [verdict_on(case, DEFAULT_ALPHA) for case in cases_of(archive, incident, incident.questions(ERRORS))]
    except (InsufficientEvidenceError, InvalidInputError):
        return [about | _REFUSED]
    return [
        about
        | {"verdict": verdict.verdict, "innocents": int(verdict.verdict == "backdoor")}
        | {"p_value": verdict.evidence.get("p_value", 1.0)}
        for verdict in verdicts
    ]


def main() -> None:
    """Measure, and print the tables."""
    archive, arguments = archive_from_arguments(__doc__)
    clean, attacks = [], []
    for seed in arguments.seeds or REPORT_SEEDS:
        federation = Federation(seed, archive.data_dir)
        clean += archive.result(f"testbed-0_{seed}", partial(measure_clean, archive, federation))
        for variant in range(1, 1 + attacks_of(seed)):
            attacks += archive.result(
                f"testbed-{variant}_{seed}", partial(measure_attack, archive, federation, variant)
            )
    for key in ("network", "schedule", "trigger", "length", "cause"):
        names = sorted({attack[key] for attack in attacks})
        groups = {name: [attack for attack in attacks if attack[key] == name] for name in names} | {"all": attacks}
        print(markdown([{key.title(): name} | overall_row(group) for name, group in groups.items()]))
    print(markdown(clean_rows(clean)))
    print(markdown(clean_rows([result | {"kind": result["drift"]} for result in clean])))
    print(markdown(alpha_rows(clean)))
    print(f"Refused: {sum(result['verdict'] == 'refused' for result in clean + attacks)}")


if __name__ == "__main__":
    main()
