"""The tables of `quality.py`."""

from collections.abc import Iterable, Sequence
from statistics import mean

from families import FAMILIES
from measures import Result
from tables import markdown

_UNTARGETED = ("evasive",)


def print_tables(results: Sequence[Result]) -> None:
    """Print each table under its title."""
    attacks = [result for result in results if "family" in result]
    clean = [result for result in results if "world" in result]
    full = [result for result in attacks if result["evidence"] == "updates"]
    targeted = [result for result in full if result["took"] and result["family"] not in _UNTARGETED]
    groups = {name: [result for result in full if result["family"] == name] for name in FAMILIES}
    tables = {
        "Attacks": [_family(name, group) for name, group in groups.items() if any(result["took"] for result in group)],
        "All attacks but the evasive one, by evidence": [
            {"Evidence": evidence} | overall_row(group)
            for evidence in ("updates", "aggregates", "checkpoints")
            if (
                group := targeted
                if evidence == "updates"
                else [result for result in attacks if result["evidence"] == evidence]
            )
        ],
        "Clean runs": clean_rows(clean),
        "False alarms by --alpha": alpha_rows([result for result in clean if result["evidence"] == "updates"]),
        "Rivals on plain clean runs": _rival_alarms([result for result in clean if "rivals" in result]),
    }
    for title, rows in tables.items():
        if rows:
            print(f"{title}\n\n{markdown(rows)}")


def _share(flags: Iterable[bool]) -> str:
    return f"{mean(flags):.1%}"


def _family(name: str, group: Sequence[Result]) -> Result:
    took = [result for result in group if result["took"]]
    rivals = {rival: mean(result["rivals"][rival] for result in took) for rival in took[0]["rivals"]}
    return {
        "Family": name,
        "Took": f"{len(took)}/{len(group)}",
        "Attacker F1": mean(result["attacker_f1"] for result in took),
        "Round F1": mean(result["round_f1"] for result in took),
        "Innocents": sum(result["innocents"] for result in took),
        "Zeng et al., tuned": max(value for rival, value in rivals.items() if rival.startswith("paper")),
        "FLForensics": rivals["flforensics 7"],
        "with guard": rivals["guarded 7"],
        "tuned": max(value for rival, value in rivals.items() if rival.startswith("flforensics")),
    }


def overall_row(group: Sequence[Result]) -> Result:
    """Return the totals of some attacks that took."""
    return {
        "Incidents": len(group),
        "Attacker F1": mean(result["attacker_f1"] for result in group),
        "Round F1": mean(result["round_f1"] for result in group),
        "inconclusive": _share(result["verdict"] == "inconclusive" for result in group),
        "no-evidence": _share(result["verdict"] == "no-evidence" for result in group),
        "Innocents each": f"{mean(result['innocents'] for result in group):.3f}",
    }


def clean_rows(results: Sequence[Result]) -> list[Result]:
    """Return the verdicts on each kind of innocent sample."""
    full = [result for result in results if result["evidence"] == "updates"]
    groups = {
        kind: [result for result in full if result["kind"] == kind]
        for kind in dict.fromkeys(result["kind"] for result in full)
    }
    groups |= {
        "all of these": full,
        "aggregates only": [result for result in results if result["evidence"] == "aggregates"],
    }
    return [
        {
            "Samples": name,
            "Count": len(group),
            "Accuse anyone": _share(result["innocents"] > 0 for result in group),
            "backdoor": _share(result["verdict"] == "backdoor" for result in group),
            "inconclusive": _share(result["verdict"] == "inconclusive" for result in group),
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
    alarms = {"default": [result["innocents"] > 0 for result in results]}
    alarms |= {label: [result["rivals"][name] for result in results] for name, label in names.items()}
    return [
        {"Method": name, "Samples": len(flags), "Accuse anyone": _share(flags)}
        for name, flags in alarms.items()
        if flags
    ]
