"""ProToken at several settings against the default method, on attacked federations of language models.

python benchmarks/protoken_comparison.py LOG ...

Each log is an attacked run from task_federations.py or task_language.py. Runs whose attack failed are left out.
"""

import argparse
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from tables import markdown
from task_federations import TaskIncident

from flaudit.findings.schema import ClientFinding
from flaudit.methods.protoken import authors_layers, provenance
from flaudit.roundlog import RoundLog
from flaudit.stages.attribution import ensure_attribution
from flaudit.stages.casefile import CaseFile, open_case
from flaudit.stages.settings import Judgement


def layer_choices(log: RoundLog) -> dict[str, list[slice]]:
    """Return the sets of layers to try."""
    spans = log.layout.spans
    blocks = {name: int(found[1]) for name in spans if (found := re.search(r"\.(\d+)\.", name))}
    last = [spans[name] for name, block in blocks.items() if block == max(blocks.values())]
    return {"the authors' layers": authors_layers(log), "the last block": last, "all layers": [*spans.values()]}


def protoken_rankings(case: CaseFile) -> Iterator[tuple[str, Mapping[str, float]]]:
    """Yield each setting with its clients' scores. The paper judges one round at a time."""
    log = case.log
    for choice, layers in layer_choices(log).items():
        rounds = [provenance(log, case.probe, number, layers) for number in log.checkpoints[1:]]
        totals = Counter()
        for scores in rounds:
            totals.update(scores)
        yield f"ProToken, {choice}, last round", rounds[-1]
        yield f"ProToken, {choice}, sum of rounds", totals
        yield f"ProToken, {choice}, best round", {one: max(each.get(one, -np.inf) for each in rounds) for one in totals}


def measures(scores: Mapping[str, float], named: set[str] | None, attackers: set[str]) -> dict[str, float]:
    """Return ProToken's own measure first. A method that names nobody for itself names its top client."""
    ranked = sorted(scores, key=lambda client: -scores[client])
    named = {ranked[0]} if named is None else named
    return {
        "Top client is an attacker": float(ranked[0] in attackers),
        "Attacker F1": 2 * len(named & attackers) / (len(named) + len(attackers)),
        "F1, told how many": len(attackers.intersection(ranked[: len(attackers)])) / len(attackers),
        "Names an innocent": float(bool(named - attackers)),
    }


def main() -> None:
    """Print a row for each method, with means over the first trap of each incident."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", type=Path, nargs="+")
    results = defaultdict(list)
    for incident in (one for one in map(TaskIncident, parser.parse_args().logs) if one.took):
        attackers = set(incident.truth.attackers)
        with (
            tempfile.TemporaryDirectory() as cache,
            open_case(incident.log, incident.inquiry(0, cache_dir=cache)) as case,
        ):
            ensure_attribution(case, Judgement())
            own = {client.client: client.score for client in case.findings.of(ClientFinding)}
            results["Default"].append(measures(own, set(case.findings.flagged_clients), attackers))
            print(incident.log.stem, case.findings.verdict.verdict, results["Default"][-1], flush=True)
            for setting, scores in protoken_rankings(case):
                results[setting].append(measures(scores, None, attackers))
    means = {
        method: {name: float(np.mean([one[name] for one in cases])) for name in cases[0]}
        for method, cases in results.items()
    }
    print(f"{len(results['Default'])} incidents\n")
    print(markdown([{"Method": method} | row for method, row in means.items()]))


if __name__ == "__main__":
    main()
