"""The screen and its rivals on the report seeds. A rerun resumes.

python benchmarks/screen_quality.py --data-dir DIR --cache DIR
"""

import json
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import families
import numpy as np
import task_federations
import testbed
from cheating import ALL_CHEATS, GROUPS, ODDITIES, Cheating, cases
from incidents import Archive, Incident, archive_from_arguments
from measures import Result, traced
from screen_logs import PLAIN_WORLDS, clean_logs, history_of
from tables import markdown
from testbed.federation import Federation

from flaudit.methods.screening.alerts import alerts_of, is_untargeted
from flaudit.methods.screening.calibration import calibration
from flaudit.methods.screening.recovery import recover
from flaudit.methods.screening.rivals import RIVALS, judged_by
from flaudit.roundlog import RoundLog
from flaudit.simulation.run import TOOK

_JUDGED = ["sign-flip", "scaling", "flipped-labels"]
_CHEATS = cases(83_000, _JUDGED * 15) + cases(84_000, [name for name in ALL_CHEATS if name not in _JUDGED] * 4)
_ODD = cases(85_000, [*ODDITIES, *GROUPS] * 3)
_SIMULATED = [(world, seed) for world in PLAIN_WORLDS for seed in families.REPORT_SEEDS]
_ALPHA, _SHARES, _RECOVERIES = 0.01, (0.0, 0.25, 0.5, 0.75), 10


def measure(path: Path, first_round: int = 1) -> Result:
    """Return whom the screen names, and whether it calls the true attackers' updates untargeted."""
    truth = json.loads(path.with_suffix(".json").read_text())
    attackers = [str(client) for client in truth["attackers"]]
    with RoundLog(path) as log, tempfile.TemporaryDirectory() as cache:
        alerts = alerts_of(history_of(log), _ALPHA)
        shots = truth["attack"]["shots"] if attackers and "attack" in truth else {}
        acted = {client: shots.get(client, range(first_round, 1 + max(log.rounds))) for client in attackers}
        return {
            "attackers": attackers,
            "named": {"screen": sorted({alert.client for alert in alerts})},
            "signs": [alert.evidence["sign"] for alert in alerts],
            "untargeted": is_untargeted(log, acted, Path(cache), 1),
        }


def measure_rivals(path: Path, attackers: int) -> Result:
    """Return whom each rival names under each of its rules."""
    with RoundLog(path) as log:
        history, named = history_of(log), {}
        clients, counts = np.array(history.clients), np.bincount(history.senders)
        for method in RIVALS:
            ranks, shares = (np.bincount(history.senders, by) / counts for by in judged_by(method, history, attackers))
            named[f"{method}: told"] = clients[np.argsort(-ranks, kind="stable")[:attackers]].tolist()
            named |= {f"{method}: over {share}": clients[shares > share].tolist() for share in _SHARES}
        return named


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
    best = max(set(results[0]["named"]) - {"screen"}, key=lambda method: (f1(results, method), method))
    return {
        "Attack": kind,
        "Logs": len(results),
        "With an alert": sum(bool(result["signs"]) for result in results),
        "F1": f"{f1(results, 'screen'):.2f}",
        "Honest clients named": sum(len(set(one["named"]["screen"]) - set(one["attackers"])) for one in results),
        "Called untargeted": sum(result["untargeted"] for result in results),
        "Best rival": best,
        "Its F1": f"{f1(results, best):.2f}",
    }


def main() -> None:
    """Measure, and print the tables."""
    archive, attacks, suspected = archive_from_arguments(__doc__)[0], defaultdict(list), []

    def kept(name: str, job: partial) -> Result:
        return archive.result(f"screened-{calibration().version}-{name}", job)

    def compare(kind: str, log: Path, first_round: int = 1) -> Result:
        result = kept(log.stem, partial(measure, log, first_round))
        if count := len(result["attackers"]):
            result["named"] |= archive.result(f"rivals-{log.stem}", partial(measure_rivals, log, count))
            attacks[kind].append(result)
        return result

    for seed, name in _CHEATS:
        cheating = Cheating(seed, archive.data_dir, name)
        compare(name, cheating.record(archive.folder), cheating.first_round)
    for seed in testbed.REPORT_SEEDS:
        clean, incident = (Federation(seed, archive.data_dir).incident(archive.folder, variant) for variant in (0, 1))
        truth = json.loads(incident.truth_file.read_text())
        if truth["attack_success"] >= TOOK and truth["attack"]["trigger"] != "label-flip":
            kind = "backdoor, in every round" if truth["attack"]["schedule"] == "standing" else "backdoor, in shots"
            suspected += [{"backdoor": incident, "clean": clean}] * (
                "excursion" in compare(kind, incident.log)["signs"]
            )
    attacks["any backdoor"] = [one for kind, results in attacks.items() if "backdoor" in kind for one in results]
    print(markdown([row(kind, results) for kind, results in attacks.items()]))
    for family, logs in clean_logs(
        archive, testbed.REPORT_SEEDS, _ODD, _SIMULATED, task_federations.REPORT_SEEDS
    ).items():
        results = {name: kept(f"clean-{name}", partial(lambda log: measure(log()), log)) for name, log in logs.items()}
        print(family, len(results), {name: result["signs"] for name, result in results.items() if result["signs"]})
    for kind in ("backdoor", "clean"):
        chosen = [pair[kind] for pair in suspected[:_RECOVERIES]]
        found = [kept(f"recovery-{one.log.stem}", partial(measure_recovery, archive, one)) for one in chosen]
        print(kind, len(found), {name: sum(result[name] for result in found) for name in found[0]})


if __name__ == "__main__":
    main()
