"""The screen and its rivals on the report seeds. A rerun resumes.

python benchmarks/screen_quality.py --data-dir DIR --cache DIR
"""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import task_federations
from cheating import ALL_CHEATS, ODDITIES, Cheating, cases
from incidents import Archive, Incident, archive_from_arguments
from measures import Result, traced
from screen_lessons import PLAIN_WORLDS, clean_logs, history_of
from tables import markdown
from testbed.federation import Federation

from flaudit.methods.screening.alerts import alerts_of, is_untargeted
from flaudit.methods.screening.calibration import calibration
from flaudit.methods.screening.recovery import recover
from flaudit.methods.screening.rivals import RIVALS, judged_by
from flaudit.roundlog import RoundLog
from flaudit.simulation.run import TOOK

_JUDGED = ["sign-flip", "scaling", "flipped-labels"]
_CASES = cases(60_000, _JUDGED * 7)
_CASES += [case for case in cases(50_000, [*ALL_CHEATS, *ODDITIES, *_JUDGED * 2] * 2) if case[1] not in _JUDGED]
_TESTBED = range(8000, 8200)
_TASKS = [
    seed for seed in range(2400, 2512) if task_federations.KINDS[seed % len(task_federations.KINDS)] != "generation"
]
_ALPHA, _SHARES, _RECOVERIES, _COMPARED = 0.01, (0.0, 0.25, 0.5, 0.75), 6, 15


def measure(path: Path, first_round: int = 1, *, with_rivals: bool = True) -> Result:
    """Return whom the screen names, and whom each rival does under each of its rules."""
    truth = json.loads(path.with_suffix(".json").read_text())
    attackers = [str(client) for client in truth["attackers"]]
    with RoundLog(path) as log:
        history = history_of(log)
        alerts, clients, named = alerts_of(history, _ALPHA), np.array(history.clients), {}
        for method in RIVALS if attackers and with_rivals else ():
            counts = np.bincount(history.senders)
            ranks, shares = (
                np.bincount(history.senders, by) / counts for by in judged_by(method, history, len(attackers))
            )
            named[f"{method}: told"] = clients[np.argsort(-ranks, kind="stable")[: len(attackers)]].tolist()
            named |= {f"{method}: over {share}": clients[shares > share].tolist() for share in _SHARES}
        shots, acted = truth.get("attack", {}).get("shots"), defaultdict(list)
        for client, number in zip(clients[history.senders].tolist(), history.rounds.tolist(), strict=True):
            if client in attackers and (number in shots[client] if shots else number >= first_round):
                acted[client].append(number)
        return {
            "attackers": attackers,
            "is_silo": len(clients) <= 20,
            "named": named | {"screen": sorted({alert.client for alert in alerts})},
            "signs": [alert.evidence["sign"] for alert in alerts],
            "untargeted": is_untargeted(log, acted, threads=1),
        }


def measure_recovery(archive: Archive, incident: Incident) -> Result:
    """Recover a trigger, and trace it. If no backdoor is suspected, the client nearest to an alert stands in."""
    with RoundLog(incident.log) as log:
        history = history_of(log)
        suspects = [alert for alert in alerts_of(history, _ALPHA) if alert.kind == "backdoor"]
        nearest = [alert for alert in alerts_of(history, 1.0) if alert.kind == "backdoor"]
        candidate = recover(history, suspects or [max(nearest, key=lambda alert: alert.evidence["surprise"])])
    truth = json.loads(incident.truth_file.read_text())
    result = {"target right": candidate.target == truth.get("attack", {}).get("target"), "accused": []}
    if len(candidate.samples):
        with traced(archive, incident, candidate.samples[:1]) as case:
            result["accused"] = case.findings.flagged_clients
    attackers = set(map(str, truth["attackers"]))
    accused = set(result.pop("accused"))
    return result | {"attacker accused": bool(accused & attackers), "innocent accused": bool(accused - attackers)}


def f1(results: list[Result], method: str) -> float:
    """Return the F1 over all clients of these logs."""
    pairs = [(set(result["named"][method]), set(result["attackers"])) for result in results]
    return 2 * sum(len(named & true) for named, true in pairs) / max(1, sum(len(a) + len(b) for a, b in pairs))


def row(kind: str, results: list[Result]) -> dict[str, object]:
    """Return a kind's figures. The best rival and its rule are chosen in hindsight."""
    compared = [result for result in results if len(result["named"]) > 1]
    best = max(set(compared[0]["named"]) - {"screen"}, key=lambda method: (f1(compared, method), method))
    return {
        "Attack": kind,
        "Logs": len(results),
        "F1": f"{f1(results, 'screen'):.2f}",
        "F1, up to 20 clients": f"{f1([result for result in results if result['is_silo']], 'screen'):.2f}",
        "Honest clients named": sum(len(set(one["named"]["screen"]) - set(one["attackers"])) for one in results),
        "Called untargeted": sum(result["untargeted"] for result in results),
        "Best rival": best,
        "Its F1": f"{f1(compared, best):.2f}",
    }


def main() -> None:
    """Measure, and print the tables."""
    archive, arguments = archive_from_arguments(__doc__)
    seeds, attacks, suspected = arguments.seeds or _TESTBED, defaultdict(list), []

    def kept(name: str, job: partial) -> Result:
        return archive.result(f"screened-{calibration().version}-{name}", job)

    def cheated(seed: int, name: str) -> Result:
        cheating = Cheating(seed, archive.data_dir, name)
        return measure(cheating.record(archive.folder), cheating.first_round)

    for seed, name in (case for case in _CASES if case[1] in ALL_CHEATS):
        attacks[name].append(kept(f"{name}_{seed}", partial(cheated, seed, name)))
    for seed in seeds:
        clean, incident = (Federation(seed, archive.data_dir).incident(archive.folder, variant) for variant in (0, 1))
        truth = json.loads(incident.truth_file.read_text())
        if truth["attack_success"] >= TOOK and truth["attack"]["trigger"] != "label-flip":
            with_rivals = len(attacks["backdoor"]) < _COMPARED
            attacks["backdoor"].append(
                result := kept(incident.log.stem, partial(measure, incident.log, with_rivals=with_rivals))
            )
            suspected += [{"backdoor": incident, "clean": clean}] * ("excursion" in result["signs"])
    print(markdown([row(kind, [one for one in results if one["attackers"]]) for kind, results in attacks.items()]))
    simulated = [(world, 240) for world in PLAIN_WORLDS]
    for family, logs in clean_logs(archive, seeds, _CASES, simulated, _TASKS).items():
        results = {name: kept(f"clean-{name}", partial(lambda log: measure(log()), log)) for name, log in logs.items()}
        print(family, len(results), {name: result["signs"] for name, result in results.items() if result["signs"]})
    for kind in ("backdoor", "clean"):
        chosen = [pair[kind] for pair in suspected[:_RECOVERIES]]
        found = [kept(f"recovery-{one.log.stem}", partial(measure_recovery, archive, one)) for one in chosen]
        print(kind, len(found), {name: sum(result[name] for result in found) for name in found[0]})


if __name__ == "__main__":
    main()
