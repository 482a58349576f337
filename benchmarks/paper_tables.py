"""The paper's tables: as printed, and from our run of its methods. The last three also have flaudit's default."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import mean, median, stdev

import paper_measures as measures
import paper_printed as printed
from paper_study import Study, grouped

from flaudit.evaluation.truth import read_truth
from flaudit.simulation.run import TOOK
from flaudit.simulation.sweep import SweptRun
from flaudit.simulation.sweep_file import Variant

Row = dict[str, object]
Scores = dict[str, list[Sequence[float]]]
"""By method, the precision, recall and F1 of each run."""
FIGURE_SWEEPS = {
    "co-occurrence": ("9", "attackers", "{} attackers, 3 in a shot"),
    "timing": ("10", "first_round", "From round {}"),
    "interval": ("11", "interval", "Interval {}"),
    "shot-count": ("12", "shots", "Shots: {}"),
    "colluders": ("13", "attackers", "Attackers in each shot: {}"),
}
"""For each sweep of the appendix: its figure, the setting that it varies, and the name of a value."""
_TRACING = {"II": ("shots", "rounds"), "III": ("attackers", "clients")}
_OURS = {"II": {"paper": "Ours"}, "III": {"paper 3": "Ours, 3 times", "paper 2": "Ours, twice"}}
_RIVALS = {"faa-dl": "FAA-DL", "krum": "Krum"}
_DATA = {"mnist": "MNIST", "fashion-mnist": "Fashion"}
_NEAR, _EARLY = 0.10, 10


def tables(study: Study) -> dict[str, list[Row]]:
    """Return every table by its name."""
    cells = {name: _tracing_cells(study, name) for name in _TRACING}
    return {
        "summary": list(_summary(cells)),
        "table-1": list(_table_1(study)),
        "stealth": list(_stealth(study)),
        "table-2": list(_f1_table("II", cells["II"])),
        "table-3": list(_f1_table("III", cells["III"])),
        "readings": list(_readings(cells)),
        "misses": list(_misses(study)),
        "table-4": list(_table_4(study)),
        "causes": list(_causes(study)),
        "bound": list(_bounds(study)),
        "table-5": list(_table_5(study)),
        "sweeps": list(_sweeps(study)),
        "default-repairs": list(_default_repairs(study)),
        "table-2-in-full": list(_in_full("II", cells["II"])),
        "table-3-in-full": list(_in_full("III", cells["III"])),
    }


def main_runs(study: Study) -> list[SweptRun]:
    """Return the runs with three attackers and five shots."""
    return _trapped(run for run in study.runs("shots") if run.variant.attack.shots == 5)


def attack_and_data(variant: Variant) -> tuple[str, str]:
    """Return a run's column in the paper's tables."""
    return variant.attack.attack, variant.federation.dataset


def _trapped(runs: Iterable[SweptRun]) -> list[SweptRun]:
    """Keep even attacks that barely took: only a run without any trapped sample cannot be investigated."""
    return [run for run in runs if run.trap.exists()]


def _spread(values: Iterable[float], digits: int = 2) -> str:
    values = list(values)
    return f"{mean(values):.{digits}f}" + (f" ± {stdev(values):.{digits}f}" if len(values) > 1 else "")


def _f1(scores: Iterable[Sequence[float]]) -> list[float]:
    return [one[2] for one in scores]


def _success(runs: Iterable[SweptRun]) -> list[float]:
    return [100 * read_truth(run.truth).attack_success for run in runs]


def _scores(study: Study, runs: Sequence[SweptRun], subject: str) -> Scores:
    scores = defaultdict(list)
    for result in study.measure(measures.published, runs) + study.measure(measures.default, runs):
        for method, values in result[subject].items():
            scores[method].append(values)
    return scores


def _tracing_cells(study: Study, table: str) -> dict[tuple, tuple[list[SweptRun], Scores]]:
    varied, subject = _TRACING[table]
    runs = _trapped(study.runs(varied))
    for measure in (measures.published, measures.default):
        study.measure(measure, runs)  # All at once, to keep every worker busy.
    cells = grouped(runs, lambda one: (*attack_and_data(one), getattr(one.attack, varied)))
    return {key: (cells[key], _scores(study, cells[key], subject)) for key in sorted(cells, key=lambda key: key[0])}


def _heading(table: str, key: tuple) -> Row:
    return {"Attack": f"{key[0].upper()}, {_DATA[key[1]]}", _TRACING[table][0].capitalize(): key[2]}


def _f1_table(table: str, cells: dict) -> Iterator[Row]:
    for key, (runs, scores) in cells.items():
        row = _heading(table, key) | {
            "Success, %": _spread(_success(runs), 0),
            "Printed": printed.SCORES[table, *key, "paper"][2],
        }
        row |= {title: _spread(_f1(scores[method])) for method, title in _OURS[table].items()}
        for method, title in _RIVALS.items():
            row[f"{title} (printed)"] = f"{_spread(_f1(scores[method]))} ({printed.SCORES[table, *key, method][2]:.2f})"
        yield row


def _in_full(table: str, cells: dict) -> Iterator[Row]:
    for key, (_, scores) in cells.items():
        for method in (*_OURS[table], *_RIVALS, "default"):
            theirs = printed.SCORES.get((table, *key, method.split()[0]), ())
            ours = dict(
                zip(("Precision", "Recall", "F1"), map(_spread, zip(*scores[method], strict=True)), strict=True)
            )
            yield (
                _heading(table, key)
                | {"Method": method}
                | ours
                | {"Printed": " / ".join(f"{one:.2f}" for one in theirs)}
            )


def _means(scores: Iterable[Sequence[float]]) -> str:
    return " / ".join(f"{mean(column):.2f}" for column in zip(*scores, strict=True))


def _summary(tables: dict[str, dict]) -> Iterator[Row]:
    for table, cells in tables.items():
        names = {method: title.replace("Ours", "The paper's") for method, title in _OURS[table].items()} | _RIVALS
        for method, title in names.items():
            theirs = [printed.SCORES[table, *key, method.split()[0]] for key in cells]
            ours = [mean(_f1(scores[method])) for _, scores in cells.values()]
            near = sum(abs(one - other) <= _NEAR for one, other in zip(ours, _f1(theirs), strict=True))
            yield {
                "Finding": "Rounds" if table == "II" else "Attackers",
                "Method": title,
                "Ours": _means(one for _, scores in cells.values() for one in scores[method]),
                "Printed": _means(theirs),
                "Cells within 0.10": f"{near} of {len(cells)}",
            }


def _default_repairs(study: Study) -> Iterator[Row]:
    for (attack, data), runs in grouped(main_runs(study), attack_and_data).items():
        repaired = _behaviour(one["behaviour"] for one in study.measure(measures.default_repair, runs))
        yield {"Attack": f"{attack.upper()}, {_DATA[data]}", "Accuracy / attack success, %": repaired}


def _readings(tables: dict[str, dict]) -> Iterator[Row]:
    def overall(table: str, method: str) -> float:
        return mean(one for _, scores in tables[table].values() for one in _f1(scores[method]))

    names = {"paper": "The ensemble as it is"} | {one: f"`{one}`" for one in measures.READINGS}
    for method, title in (names | {"true rounds": "The true rounds"}).items():
        attackers = {f"Attacker F1, {count} times": overall("III", f"{method} {count}") for count in (3, 2)}
        yield {"Rounds from": title, "Round F1": overall("II", method)} | attackers


def _misses(study: Study) -> Iterator[Row]:
    """Where the ensemble goes wrong, in the runs of Table II."""
    runs, caught, false = _trapped(study.runs("shots")), defaultdict(list), []
    for run, result in zip(runs, study.measure(measures.published, runs), strict=True):
        shots = read_truth(run.truth).rounds
        false += [number for number in result["flagged"] if number not in shots]
        for at, number in enumerate(shots, 1):
            caught[f"Shot {at}" if at < 6 else "Later shots"].append(number in result["flagged"])
    row = {f"{name} found": f"{mean(hits):.0%}" for name, hits in caught.items()}
    yield row | {f"False rounds up to round {_EARLY}": f"{sum(one <= _EARLY for one in false)} of {len(false)}"}


def _stealth_cells(study: Study) -> dict[tuple[str, str], list[SweptRun]]:
    def key(one: Variant) -> tuple[str, str]:
        return "Unboosted" if one.attack.boost == 1 else "Boosted", "IID" if one.federation.dirichlet > 1 else "non-IID"

    return dict(sorted(grouped(study.runs("stealth"), key).items()))


def _table_1(study: Study) -> Iterator[Row]:
    for measure, digits in (("cosine", 4), ("euclidean", 2)):
        for (attack, data), runs in _stealth_cells(study).items():
            results = [one["likeness"] for one in study.measure(measures.stealthiness, runs)]
            benign, backdoored, p_values = zip(*(one[f"{measure} all"] for one in results), strict=True)
            alike, _, alike_p = zip(*(one[f"{measure} same-rounds"] for one in results), strict=True)
            yield {
                "Measure": f"{measure.capitalize()}, {data}",
                "Attack": attack,
                "Printed": " / ".join(map(str, printed.TABLE_I[measure, data])),
                "Benign": _spread(benign, digits),
                "Backdoored": _spread(backdoored, digits),
                "p": f"{median(p_values):.1g}",
                "Benign, same rounds": _spread(alike, digits),
                "p, same rounds": f"{median(alike_p):.1g}",
            }


def _stealth(study: Study) -> Iterator[Row]:
    for (attack, data), runs in _stealth_cells(study).items():
        results = study.measure(measures.stealthiness, runs)
        shots = [read_truth(run.truth).rounds for run in runs]
        alarms = [number in true for one, true in zip(results, shots, strict=True) for number in one["abnormal"]]
        row = {"Attack": f"{attack}, {data}", "Success, %": _spread(_success(runs), 0)}
        row |= {"FedCav: shots found": f"{sum(alarms)} of {sum(map(len, shots))}", "False alarms": alarms.count(False)}
        for kind in ("global", "local"):
            together, chance = map(mean, zip(*(one["maps"][kind] for one in results), strict=True))
            row[f"HFLens, {kind} (chance)"] = f"{together:.0%} ({chance:.0%})"
        rounds = _scores(study, _trapped(runs), "rounds")
        both = (f"{mean(_f1(rounds[one])):.2f}" for one in ("paper", "krum"))
        yield row | {"Round F1: paper's / Krum": " / ".join(both)}


def _behaviour(pairs: Iterable[Sequence[float]]) -> str:
    return " / ".join(_spread((100 * one for one in column), 1) for column in zip(*pairs, strict=True))


def _table_4(study: Study) -> Iterator[Row]:
    titles = {
        "clean": "Clean",
        "backdoored": "Backdoored",
        "subtract": "Subtraction",
        "scaled": "with rho = 10/7",
        "every round": "of all the accused's updates",
        "told": "of the true attack's updates",
    }
    clean, rows = grouped(study.runs("clean"), lambda one: one.federation.dataset), defaultdict(dict)
    for (attack, data), runs in grouped(main_runs(study), attack_and_data).items():
        pairs = defaultdict(list)
        for name, chosen in {"clean": clean[data], "backdoored": runs}.items():
            pairs[name] = [
                (truth.accuracy, truth.attack_success) for truth in (read_truth(run.truth) for run in chosen)
            ]
        for result in study.measure(measures.subtraction, runs):
            for name, one in result.items():
                pairs[name].append(one["behaviour"])
        column = f"{attack.upper()}, {_DATA[data]}"
        for name, title in titles.items():
            if theirs := printed.TABLE_IV[data, attack].get(name):
                rows[f"{title}, printed"][column] = " / ".join(f"{one:.1f}" for one in theirs)
            rows[title][column] = _behaviour(pairs[name])
    return ({"Model": title} | row for title, row in rows.items())


def _causes(study: Study) -> Iterator[Row]:
    """The paper's method on MNIST with CBA, as the model and the attackers' effort vary."""
    usual = grouped(main_runs(study), attack_and_data)["cba", "mnist"]
    larger = study.varied(usual, architecture="cnn")
    cells = {
        "As above": usual,
        "`--architecture cnn`": larger,
        "Unboosted": _stealth_cells(study)["Unboosted", "non-IID"],
    }
    for title, runs in cells.items():
        runs = _trapped(runs)
        truths, scores = [read_truth(run.truth) for run in runs], study.measure(measures.published, runs)
        repairs = study.measure(measures.subtraction, runs)
        yield {
            "Run": title,
            "Round F1": _spread(_f1(one["rounds"]["paper"] for one in scores)),
            "Attacker F1, 3 times": _spread(_f1(one["clients"]["paper 3"] for one in scores)),
            "Backdoored": _behaviour((one.accuracy, one.attack_success) for one in truths),
            "Subtraction": _behaviour(one["subtract"]["behaviour"] for one in repairs),
            "Of the true attack's updates": _behaviour(one["told"]["behaviour"] for one in repairs),
        }


def _bounds(study: Study) -> Iterator[Row]:
    results = study.measure(measures.subtraction, main_runs(study))
    for name, rho in {"subtract": "1", "scaled": "10/7"}.items():
        bounds = [one[name]["bound"] for one in results if one[name]["bound"]["theorem"]]  # Else nobody was accused.
        row = {"rho": rho, "Distance": _spread(one["distance"] for one in bounds)}
        for key, title in {"theorem": "Theorem 1", "corrected": "Corrected bound"}.items():
            holds = sum(one["distance"] <= one[key] for one in bounds)
            row[title] = f"{_spread(one[key] for one in bounds)}; holds in {holds} of {len(bounds)}"
        yield row


def _table_5(study: Study) -> Iterator[Row]:
    runs = grouped(_trapped(study.runs("shots")), attack_and_data)["cba", "mnist"]
    whole = [one["rounds"]["paper"] for one in study.measure(measures.published, runs)]
    results = [one | {"": all_in} for one, all_in in zip(study.measure(measures.ablation, runs), whole, strict=True)]
    five = [one for run, one in zip(runs, results, strict=True) if run.variant.attack.shots == 5]
    for option, theirs in (printed.TABLE_V | {"": printed.SCORES["II", "cba", "mnist", 5, "paper"][2]}).items():
        yield {
            "Option": f"`{option}`" if option else "Everything",
            "Printed F1": theirs,
            "Ours": _spread(_f1(one[option] for one in five)),
            "Over 3 to 10 shots": _means(one[option] for one in results),
        }


def sweep_cells(study: Study, sweep: str) -> dict[str, list[SweptRun]]:
    """Return the runs of one of the appendix's sweeps, by the name of their value."""
    _, varied, title = FIGURE_SWEEPS[sweep]
    return grouped(study.runs(sweep), lambda one: title.format(getattr(one.attack, varied)))


def _sweeps(study: Study) -> Iterator[Row]:
    for sweep, (figure, *_) in FIGURE_SWEEPS.items():
        for title, runs in sweep_cells(study, sweep).items():
            truths, drops, peaks = [read_truth(run.truth) for run in runs], [], []
            for truth, curve in zip(truths, study.measure(measures.curve, runs), strict=True):
                last, accuracy = truth.rounds[-1], curve["accuracy"]
                drops.append(100 * max(0, *(accuracy[shot - 1] - accuracy[shot] for shot in truth.rounds)))
                peaks.append(100 * curve["success"][last])
            yield {
                "Figure": figure,
                "Run": title,
                "Success after the last shot, %": _spread(peaks, 0),
                "At the end": _spread(_success(runs), 0),
                "Took": f"{sum(one.attack_success >= TOOK for one in truths)} of {len(runs)}",
                "Most accuracy lost in a shot, points": _spread(drops, 1),
            }
