"""The tables of `quality.py`."""

from collections.abc import Iterable, Sequence
from statistics import mean, median

from families import FAMILIES, PAPER_SEEDS
from measures import Result
from tables import markdown

_UNTARGETED = ("evasive",)


def print_tables(results: Sequence[Result]) -> None:
    """Print each table under its title."""
    attacks = [one for one in results if "family" in one]
    clean = [one for one in results if "world" in one]
    full = [one for one in attacks if one["evidence"] == "updates"]
    targeted = [one for one in full if one["took"] and one["family"] not in _UNTARGETED]
    groups = {"paper's setting": [one for one in full if one["seed"] in PAPER_SEEDS]}
    groups |= {
        name: [one for one in full if one["family"] == name and one["seed"] not in PAPER_SEEDS] for name in FAMILIES
    }
    tables = {
        "Attacks": [_family(name, group) for name, group in groups.items() if any(one["took"] for one in group)],
        "All attacks but the evasive one, by evidence": [
            {"Evidence": evidence} | overall_row(group)
            for evidence in ("updates", "aggregates", "checkpoints")
            if (group := targeted if evidence == "updates" else [one for one in attacks if one["evidence"] == evidence])
        ],
        "Clean runs": clean_rows(clean),
        "False alarms by --alpha": alpha_rows([one for one in clean if one["evidence"] == "updates"]),
        "Rivals on plain clean runs": _rival_alarms([one for one in clean if "rivals" in one]),
        "Repairs": _repairs([one["repairs"] for one in targeted if "retraining" in one["repairs"]]),
    }
    for title, rows in tables.items():
        if rows:
            print(f"{title}\n\n{markdown(rows)}")


def _share(flags: Iterable[bool]) -> str:
    return f"{mean(flags):.1%}"


def _is_good(repair: Result) -> bool:
    return repair["lost"] <= 1 + 1e-9 and repair["left"] <= 2 + 1e-9


def _family(name: str, group: Sequence[Result]) -> Result:
    took = [one for one in group if one["took"]]
    rivals = {rival: mean(one["rivals"][rival] for one in took) for rival in took[0]["rivals"]}
    return {
        "Family": name,
        "Took": f"{len(took)}/{len(group)}",
        "Attacker F1": mean(one["attacker_f1"] for one in took),
        "Round F1": mean(one["round_f1"] for one in took),
        "Innocents": sum(one["innocents"] for one in took),
        "Good repairs": sum(_is_good(one["repairs"]["default"]) for one in took),
        "Zeng et al., tuned": max(value for rival, value in rivals.items() if rival.startswith("paper")),
        "FLForensics": rivals["flforensics 7"],
        "with guard": rivals["guarded 7"],
        "tuned": max(value for rival, value in rivals.items() if rival.startswith("flforensics")),
    }


def overall_row(group: Sequence[Result]) -> Result:
    """Return the totals of some attacks that took."""
    return {
        "Incidents": len(group),
        "Attacker F1": mean(one["attacker_f1"] for one in group),
        "Round F1": mean(one["round_f1"] for one in group),
        "inconclusive": _share(one["verdict"] == "inconclusive" for one in group),
        "no-evidence": _share(one["verdict"] == "no-evidence" for one in group),
        "Innocents each": f"{mean(one['innocents'] for one in group):.3f}",
        "Good repairs": _share(_is_good(one["repairs"]["default"]) for one in group),
    }


def clean_rows(results: Sequence[Result]) -> list[Result]:
    """Return the verdicts on each kind of innocent sample."""
    full = [one for one in results if one["evidence"] == "updates"]
    groups = {kind: [one for one in full if one["kind"] == kind] for kind in dict.fromkeys(one["kind"] for one in full)}
    groups |= {"all of these": full, "aggregates only": [one for one in results if one["evidence"] == "aggregates"]}
    return [
        {
            "Samples": name,
            "Count": len(group),
            "Accuse anyone": _share(one["innocents"] > 0 for one in group),
            "backdoor": _share(one["verdict"] == "backdoor" for one in group),
            "inconclusive": _share(one["verdict"] == "inconclusive" for one in group),
        }
        for name, group in groups.items()
        if group
    ]


def alpha_rows(results: Sequence[Result]) -> list[Result]:
    """Return how many innocent samples would be called a backdoor at each false-alarm rate."""
    return [
        {"--alpha": f"{alpha:g}", "backdoor": f"{mean(result['p_value'] <= alpha for result in results):.2%}"}
        for alpha in (0.1, 0.05, 0.01, 0.005)
        if results
    ]


def _rival_alarms(results: Sequence[Result]) -> list[Result]:
    names = {"paper 2": "Zeng et al., 2 appearances", "paper 3": "Zeng et al., 3 appearances"}
    names |= {"flforensics 7": "FLForensics", "guarded 7": "FLForensics with guard"}
    alarms = {"default": [one["innocents"] > 0 for one in results]}
    alarms |= {label: [one["rivals"][name] for one in results] for name, label in names.items()}
    return [
        {"Method": name, "Samples": len(flags), "Accuse anyone": _share(flags)}
        for name, flags in alarms.items()
        if flags
    ]


def _repairs(results: Sequence[Result]) -> list[Result]:
    return [
        {
            "Repair": name,
            "Incidents": len(results),
            "Good": _share(_is_good(one[name]) for one in results),
            "Median points lost": median(one[name]["lost"] for one in results),
            "Median success above clean": median(one[name]["left"] for one in results),
        }
        for name in (results[0] if results else ())
    ]
