"""Whole-process times and memory, each against a yardstick from the same run. It prints Markdown tables.

python benchmarks/speed.py FOLDER [TABLE ...]

The logs, 27 GB in all, are written to the folder once and kept. Each large one must fit in the page cache.
"""

import argparse
import json
import shlex
import shutil
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from tables import markdown
from timing import logs
from timing.processes import FLAUDIT, PYTHON, Cost, cost_of

from flaudit.findings import read_findings
from flaudit.findings.schema import Push

Row = dict[str, object]
_SAMPLES = Path(__file__).absolute().parents[1] / "sample_logs"
_LATER_STAGES = f"{FLAUDIT} detect-rounds | {FLAUDIT} attribute | {FLAUDIT} repair --model-out $OUT/fixed.safetensors"
_FIRST_ROUNDS = f"--released {logs.NARROW.rounds}"


def small(folder: Path) -> Iterator[Row]:
    """Commands on a log of the first paper's size, against `import torch`."""
    log, sample = logs.PAPER.made_in(folder)
    question = f"{log.name} --sample {sample.name}"
    example, trap, truth = (shlex.quote(str(_SAMPLES / name)) for name in ("backdoored.h5", "trap.pt", "truth.json"))
    cost_of(f"{FLAUDIT} repair {example} --sample {trap} --model-out example.npz --force > example.jsonl", folder)
    work = {
        "`import torch`": f"{PYTHON} -c 'import torch'",
        "`--help`": f"{FLAUDIT} --help",
        "`info`": f"{FLAUDIT} info {log.name}",
        **_at_any_size(log, question),
        "`evaluate`, sample log": f"{FLAUDIT} evaluate example.jsonl --truth {truth}",
    }
    return _against_first(work, folder, repeats=2, log=log)


def large(folder: Path) -> Iterator[Row]:
    """Commands on 8.4 GB of ResNet-18 updates, against one SHA-256 pass."""
    log, sample = logs.LARGE.made_in(folder)
    question = f"{log.name} --sample {sample.name}"
    (folder / "truth.json").write_text(json.dumps({"attackers": [logs.ATTACKER], "rounds": logs.LARGE.shots}))
    work = {
        "One SHA-256 pass": _one_pass(log),
        "`attribute`": f"{FLAUDIT} attribute {question} > large.jsonl",
        "`repair`": f"{FLAUDIT} repair {question} --model-out $OUT/fixed.safetensors",
        **_at_any_size(log, question),
        "A copy, flushed to the disk": f"cp --reflink=never {log.name} $OUT/log && sync $OUT/log",
        "`evaluate`, against the truth": f"{FLAUDIT} evaluate large.jsonl --truth truth.json",
        "A plain script, scores only": f"{PYTHON} -m timing.plain {log.name} {sample.name} plain.npy",
    }
    yield from _against_first(work, folder, repeats=2, log=log)
    _check_large_results(folder)


def questions(folder: Path) -> Iterator[Row]:
    """A second question and sixteen at once, against a first one, on a small log and on the large one."""
    for recipe in (logs.PAPER, logs.LARGE):
        log, sample = recipe.made_in(folder)
        inputs, files = np.load(sample), [f"question-{at}.npy" for at in range(16)]
        for at, name in enumerate(files):
            np.save(folder / name, np.roll(inputs, at, axis=-1))
        work = {
            f"`attribute`, {log.name}": f"{FLAUDIT} attribute {log.name} --sample {files[0]} --cache-dir scans",
            "A second question": f"{FLAUDIT} attribute {log.name} --sample {files[1]} --cache-dir scans",
            "`triage` of 16": f"{FLAUDIT} triage {log.name} --sample {' --sample '.join(files)}",
        }
        yield from _against_first(work, folder, log=log)
        shutil.rmtree(folder / "scans")


def models(folder: Path) -> Iterator[Row]:
    """`attribute` on 8.4 GB of other models with 11 million parameters, against one SHA-256 pass."""
    for label, recipe in (("One dense hidden layer", logs.DENSE), ("ResNet-18 on 224 by 224", logs.PHOTOGRAPHS)):
        log, _ = recipe.made_in(folder)
        yardstick = cost_of(_one_pass(log), folder, repeats=2, log=log)
        yield {"Model": label, "SHA-256": yardstick.seconds} | _row(_attribute(recipe, folder), yardstick)


def growth(folder: Path) -> Iterator[Row]:
    """`attribute` on ten times the rounds, clients or parameters."""
    base, narrow = _attribute(logs.MANY, folder), _attribute(logs.NARROW, folder)
    for label, recipe, smaller, options in (
        ("Rounds: 1,000 to 10,000, of 10 updates", logs.MANY_ROUNDS, base, ""),
        ("Clients: 10 to 100, in 1,000 rounds", logs.MANY_CLIENTS, base, ""),
        ("Parameters: 1.1 to 11 million, in 40 updates", logs.LARGE, narrow, _FIRST_ROUNDS),
    ):
        cost = _attribute(recipe, folder, options)
        yield {"Ten times the": label, "Seconds before": smaller.seconds} | _row(cost, smaller)


def length(folder: Path) -> Iterator[Row]:
    """`attribute` on a million updates, which is how many a log of 50 TB would have."""
    before, cost = _attribute(logs.MANY_ROUNDS, folder), _attribute(logs.MILLION, folder)
    yield {"Ten times the": "Rounds: 10,000 to 100,000", "Seconds before": before.seconds} | _row(cost, before)


def projection(folder: Path) -> Iterator[Row]:
    """The terms of the cost model in docs/scale.md, and what it gives for logs like the large one."""
    some, whole = _attribute(logs.LARGE, folder, _FIRST_ROUNDS), _attribute(logs.LARGE, folder)
    round_gigabytes = logs.LARGE.made_in(folder)[0].stat().st_size / 1e9 / logs.LARGE.rounds
    per_round = (whole.cpu_seconds - some.cpu_seconds) / (logs.LARGE.rounds - logs.NARROW.rounds)
    fixed = whole.cpu_seconds - logs.LARGE.rounds * per_round
    # With the scan in the cache, what is left is what no worker can take over.
    _attribute(logs.MANY, folder, "--cache-dir scans")
    judging = cost_of(f"{FLAUDIT} attribute many.h5 --sample many.npy --cache-dir scans", folder).cpu_seconds
    shutil.rmtree(folder / "scans")
    per_update = judging / (logs.MANY.rounds * logs.MANY.clients)
    for label, gigabytes, cpus in (("500 GB", 500, 2), ("500 GB", 500, 32), ("50 TB", 5e4, 32), ("50 TB", 5e4, 512)):
        rounds = gigabytes / round_gigabytes
        scanning = rounds * per_round / cpus
        yield {
            "Log": label,
            "CPUs": cpus,
            "F, s": fixed,
            "U, ms": 1000 * per_update,
            "S, s/GB": per_round / round_gigabytes,
            "Minutes": (fixed + per_update * rounds * logs.LARGE.clients + scanning) / 60,
            "Needs GB/s": gigabytes / scanning,
        }


def writing(folder: Path) -> Iterator[Row]:
    """The recorder, and `convert` from checkpoints, against saving those with `torch.save`."""
    for width, size in ((6, "0.1"), (64, "11")):
        saved = folder / "checkpoints"
        saved.mkdir(exist_ok=True)
        templates = "--global 'global_{round}.pt' --client 'client_{round}_{client}.pt' --payload weights"
        work = {
            f"`torch.save`, {size} million parameters": f"{PYTHON} -m timing.training save {width} checkpoints",
            "The recorder instead": f"{PYTHON} -m timing.training record {width} $OUT",
            "`convert` of the saved files": f"{FLAUDIT} convert checkpoints {templates} -o $OUT/log.h5",
        }
        yield from _against_first(work, folder)
        shutil.rmtree(saved)


def _at_any_size(log: Path, question: str) -> dict[str, str]:
    return {
        "The four-stage pipe": f"{FLAUDIT} similarity {question} | {_LATER_STAGES}",
        "`investigate`, with the report": f"{FLAUDIT} investigate {question} -o $OUT/case",
        "`validate`": f"{FLAUDIT} validate {log.name}",
        "`convert` to a directory": f"{FLAUDIT} convert {log.name} -o $OUT/log",
    }


def _one_pass(log: Path) -> str:
    return f"{PYTHON} -c \"import hashlib; hashlib.file_digest(open('{log.name}', 'rb'), 'sha256')\""


@cache
def _attribute(recipe: logs.Recipe, folder: Path, options: str = "") -> Cost:
    log, sample = recipe.made_in(folder)
    return cost_of(f"{FLAUDIT} attribute {log.name} --sample {sample.name} {options}", folder, log=log)


def _against_first(work: Mapping[str, str], folder: Path, **how: Any) -> Iterator[Row]:
    costs = [cost_of(command, folder, **how) for command in work.values()]
    for label, cost in zip(work, costs, strict=True):
        yield {"Work": label} | _row(cost, costs[0])


def _row(cost: Cost, yardstick: Cost) -> Row:
    ratios = {"Seconds": cost.seconds, "Ratio": cost.seconds / yardstick.seconds}
    return ratios | {"CPU seconds": cost.cpu_seconds, "Peak MB": round(cost.megabytes)}


def _check_large_results(folder: Path) -> None:
    """A time counts only if the attacker was found, and the rival's influences agree with flaudit's."""
    findings = read_findings(folder / "large.jsonl")
    if (findings.flagged_clients, findings.flagged_rounds) != ([logs.ATTACKER], logs.LARGE.shots):
        raise SystemExit("the attack in the large log was not found")
    if np.corrcoef(np.load(folder / "plain.npy"), [push.influence for push in findings.of(Push)])[0, 1] < 0.95:
        raise SystemExit("the plain script computes other scores")


def main() -> None:
    """Print the tables that are asked for, or all."""
    tables = {table.__name__: table for table in (small, large, questions, models, growth, length, projection, writing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(tables)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.tables) - set(tables):
        parser.error(f"there is no table {unknown.pop()!r}")
    arguments.folder.mkdir(exist_ok=True)
    for name in arguments.tables or tables:
        print(f"<!-- {name} -->\n{markdown(list(tables[name](arguments.folder)))}", flush=True)


if __name__ == "__main__":
    main()
