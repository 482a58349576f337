"""Whole-process times and memory, each against a yardstick from the same run. It prints a Markdown table.

python benchmarks/speed.py FOLDER [PART ...]

The logs, 19 GB in all, are written to the folder once and kept. Each large one must fit in the page cache.
"""

import argparse
import shlex
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tables import markdown
from timing import logs, recording
from timing.processes import FLAUDIT, PYTHON, Cost, cost_of

from flaudit.findings import read_findings
from flaudit.findings.schema import Push

Row = dict[str, object]
_SAMPLES = Path(__file__).absolute().parents[1] / "sample_logs"
_JUDGING = f"{FLAUDIT} detect-rounds | {FLAUDIT} attribute"
_FROM_PYTHON = (
    "import sys; from flaudit.stages.attribution import attribute; from flaudit.stages.settings import Inquiry; "
    "attribute(sys.argv[1], Inquiry(sample=sys.argv[2]))"
)
_PASS, _FIRST, _COPY = "One SHA-256 pass", "`attribute`", "A copy, flushed to the disk"
_FIRST_ROUNDS = f"--released {logs.NARROW.rounds}"


def large(folder: Path) -> Iterator[Row]:
    """Questions about 8.4 GB of ResNet-18 updates, and converting them."""
    log, sample = logs.LARGE.made_in(folder)
    inputs, files = np.load(sample), [f"question-{at}.npy" for at in range(16)]
    for at, name in enumerate(files):
        np.save(folder / name, np.roll(inputs, at, axis=-1))
    asking, other = (f"{log.name} --sample {name}" for name in files[:2])
    work = {
        _PASS: (_one_pass(log), None),
        _FIRST: (f"rm -rf scans && {FLAUDIT} attribute {asking} --cache-dir scans > large.jsonl", _PASS),
        "The same from Python": (f"{PYTHON} -c '{_FROM_PYTHON}' {log.name} {sample.name}", _PASS),
        "The same as a pipe of three stages": (f"{FLAUDIT} similarity {asking} | {_JUDGING}", _PASS),
        "A second question": (f"cp -r scans $OUT && {FLAUDIT} attribute {other} --cache-dir $OUT/scans", _FIRST),
        "`triage` of 16 samples": (f"{FLAUDIT} triage {log.name} --sample {' --sample '.join(files)}", _FIRST),
        "A plain script, influences only": (f"{PYTHON} -m timing.plain {log.name} {sample.name} plain.npy", _FIRST),
        _COPY: (f"cp --reflink=never {log.name} $OUT/log && sync $OUT/log", None),
        "`convert` to a directory": (f"{FLAUDIT} convert {log.name} -o $OUT/log", _COPY),
    }
    costs: dict[str | None, Cost] = {}
    for label, (command, yardstick) in work.items():
        costs[label] = cost_of(command, folder, repeats=2 if label in (_PASS, _FIRST) else 1, log=log)
        yield _row(label, costs[label], yardstick, costs.get(yardstick))
    _check_large_results(folder)


def photographs(folder: Path) -> Iterator[Row]:
    """The first question about as large a log, with inputs of 224 by 224 pixels."""
    log, _ = logs.PHOTOGRAPHS.made_in(folder)
    yardstick = cost_of(_one_pass(log), folder, repeats=2, log=log)
    yield _row("`attribute` at 224 by 224 pixels", _attribute(logs.PHOTOGRAPHS, folder, repeats=2), _PASS, yardstick)


def million(folder: Path) -> Iterator[Row]:
    """A million updates of a tiny model, which show what each update costs in Python."""
    yield _row("`attribute` on a million updates", _attribute(logs.MILLION, folder))


def recorder(folder: Path) -> Iterator[Row]:
    """The recorder's calls in one round, against the training of clients that work in parallel."""
    for label, build, epochs in recording.ROUNDS:
        training, calls = recording.median_round(build(), epochs, folder)
        ratio = f"{calls / training:.1%}"
        yield {"Work": f"Recording a round: {label}", "Seconds": f"{calls:.3f}", "Against": "Training", "Ratio": ratio}


def small(folder: Path) -> Iterator[Row]:
    """Commands on a log of the first paper's size, against `import torch`."""
    log, sample = logs.PAPER.made_in(folder)
    example, trap, truth = (shlex.quote(str(_SAMPLES / name)) for name in ("backdoored.h5", "trap.pt", "truth.json"))
    cost_of(f"{FLAUDIT} repair {example} --sample {trap} --model-out example.npz --force > example.jsonl", folder)
    work = {
        "`import torch`": f"{PYTHON} -c 'import torch'",
        "`--help`": f"{FLAUDIT} --help",
        "`info`": f"{FLAUDIT} info {log.name}",
        **_whole_cases(log, sample),
        "`evaluate`, sample log": f"{FLAUDIT} evaluate example.jsonl --truth {truth}",
    }
    return _against_first(work, folder, repeats=2, log=log)


def cases(folder: Path) -> Iterator[Row]:
    """Repairing, reporting and validating the large log."""
    log, sample = logs.LARGE.made_in(folder)
    return _against_first({_PASS: _one_pass(log), **_whole_cases(log, sample)}, folder, log=log)


def growth(folder: Path) -> Iterator[Row]:
    """`attribute` on ten times the rounds, clients or parameters."""
    base, narrow = _attribute(logs.MANY, folder), _attribute(logs.NARROW, folder)
    for label, recipe, smaller, options in (
        ("Rounds: 1,000 to 10,000, of 10 updates", logs.MANY_ROUNDS, base, ""),
        ("Clients: 10 to 100, in 1,000 rounds", logs.MANY_CLIENTS, base, ""),
        ("Parameters: 1.1 to 11 million, in 40 updates", logs.LARGE, narrow, _FIRST_ROUNDS),
    ):
        yield _row(label, _attribute(recipe, folder, options), "A tenth of that", smaller)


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


def _whole_cases(log: Path, sample: Path) -> dict[str, str]:
    question, repair = f"{log.name} --sample {sample.name}", f"{FLAUDIT} repair --model-out $OUT/fixed.safetensors"
    return {
        "The four-stage pipe": f"{FLAUDIT} similarity {question} | {_JUDGING} | {repair}",
        "`investigate`, with the report": f"{FLAUDIT} investigate {question} -o $OUT/case",
        "`validate`": f"{FLAUDIT} validate {log.name}",
    }


def _one_pass(log: Path) -> str:
    return f"{PYTHON} -c \"import hashlib; hashlib.file_digest(open('{log.name}', 'rb'), 'sha256')\""


def _attribute(recipe: logs.Recipe, folder: Path, options: str = "", repeats: int = 1) -> Cost:
    log, sample = recipe.made_in(folder)
    return cost_of(f"{FLAUDIT} attribute {log.name} --sample {sample.name} {options}", folder, repeats, log)


def _against_first(work: Mapping[str, str], folder: Path, **how: Any) -> Iterator[Row]:
    costs = {label: cost_of(command, folder, **how) for label, command in work.items()}
    first, *_ = costs
    return (_row(label, cost, first, costs[first]) for label, cost in costs.items())


def _row(label: str, cost: Cost, against: str | None = None, yardstick: Cost | None = None) -> Row:
    ratio = {"Against": against or "", "Ratio": cost.seconds / yardstick.seconds if yardstick else ""}
    use = {"CPU seconds": cost.cpu_seconds, "Peak MB": round(cost.megabytes)}
    return {"Work": label, "Seconds": cost.seconds, **ratio, **use}


def _check_large_results(folder: Path) -> None:
    """A time counts only if the attacker was found, and the rival's influences agree with flaudit's."""
    findings = read_findings(folder / "large.jsonl")
    if (findings.flagged_clients, findings.flagged_rounds) != ([logs.ATTACKER], logs.LARGE.shots):
        raise SystemExit("the attack in the large log was not found")
    if np.corrcoef(np.load(folder / "plain.npy"), [push.influence for push in findings.of(Push)])[0, 1] < 0.95:
        raise SystemExit("the plain script computes other scores")


def main() -> None:
    """Print one table with the parts that are asked for, or with those of docs/scale.md."""
    published = [large, photographs, million, recorder]
    parts = {part.__name__: part for part in (*published, small, cases, growth, writing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    arguments, rows = parser.parse_args(), []
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    arguments.folder.mkdir(exist_ok=True)
    try:
        for part in [parts[name] for name in arguments.parts] or published:
            rows.extend(part(arguments.folder))
    finally:  # A failure must not cost the rows before it.
        print(markdown(rows) if rows else "", end="")


if __name__ == "__main__":
    main()
