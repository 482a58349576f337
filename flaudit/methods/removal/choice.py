"""Choosing the repair among candidates, or none."""

from collections.abc import Iterable
from dataclasses import asdict

from pydantic import JsonValue

from flaudit.aggregation import Vector
from flaudit.findings.schema import Repair
from flaudit.methods.interface import Candidate
from flaudit.methods.removal.checks import Checker, Checks
from flaudit.support.records import rounded


def choose(
    candidates: Iterable[Candidate], checker: Checker, *, is_strict: bool = True
) -> tuple[Repair, Vector | None]:
    """Test every candidate, and return the least harmful that passes.

    Args:
        candidates: The models.
        checker: The tests.
        is_strict: Whether the trigger must be dead, rather than the samples' label merely gone.
    """
    tried: list[JsonValue] = []
    best: tuple[Candidate, Checks] | None = None
    for candidate in candidates:
        checks = checker.check(candidate.weights, is_aimed=candidate.strength is not None)
        tried.append(_described(candidate, checks))
        passes = checks.behaviour_kept and (checks.trigger_dead if is_strict else checks.label_gone)
        if passes and (best is None or checks.damage < best[1].damage):
            best = candidate, checks
    if best is None:
        lacks_data = checker.has_trigger and checker.testing is None
        advice = "Clean data (--reference) may allow one." if lacks_data else "Retrain without the attackers."
        reason = f"No candidate both ended the backdoor and kept the model's other behaviour. {advice}"
        return Repair(status="failed", reason=reason, evidence={"candidates": tried}), None
    candidate, checks = best
    status = "verified" if checker.testing is not None and checks.trigger_dead else "unverified"
    evidence = _described(candidate, checks) | {"candidates": tried}
    return Repair(status=status, reason=_account(candidate, checks), evidence=evidence), candidate.weights


def _described(candidate: Candidate, checks: Checks) -> dict[str, JsonValue]:
    facts = {"candidate": candidate.name, "strength": candidate.strength} | asdict(checks)
    return {
        name: rounded(fact) if isinstance(fact, float) else fact for name, fact in facts.items() if fact is not None
    }


def _account(candidate: Candidate, checks: Checks) -> str:
    sample = (
        "fares as it did before the attack"
        if checks.trigger_dead
        else "loses its label, but the trigger keeps some pull"
    )
    if checks.agreement is None:
        kept = (
            f"no layer's output on usual inputs changes by more than about {checks.disturbance:.0%}. "
            "Test it on real data before release."
        )
    elif checks.accuracy_lost is None:
        kept = f"{checks.agreement:.1%} of held-out reference inputs keep their answer."
    else:
        kept = f"accuracy on held-out reference data changes by {-100 * checks.accuracy_lost:+.1f} points."
    return f"With the candidate '{candidate.name}', the sample {sample}, and {kept}"
