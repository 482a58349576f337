"""Choosing the repair among candidates, or none."""

from collections.abc import Iterable
from dataclasses import asdict

from pydantic import JsonValue

from flaudit.aggregation import Vector
from flaudit.findings.schema import Repair
from flaudit.methods.interface import Candidate
from flaudit.methods.removal.checks import Checker, Checks
from flaudit.support.records import rounded

_WRECKED = 0.9  # The drift at which nothing of the model is left. An untrained classifier stays just under 1.


def choose(
    candidates: Iterable[Candidate], checker: Checker, *, is_strict: bool = True
) -> tuple[Repair, Vector | None]:
    """Return the first candidate that passes.

    Args:
        candidates: The models.
        checker: The tests.
        is_strict: Whether both tests must be passed, rather than the samples' answer merely be gone from a model
            that is not wrecked.
    """
    tried: list[JsonValue] = []
    is_harm = False
    for candidate in candidates:
        checks = checker.check(candidate.weights, is_plain=candidate.strength is not None)
        described = {"candidate": candidate.name, **_described(checks)}
        tried.append(described)
        is_sound, is_harm = checks.trigger_dead and checks.behaviour_kept, is_harm or checks.trigger_dead
        if is_sound or (not is_strict and checks.label_gone and checks.signs.drift < _WRECKED):
            status = "verified" if is_sound and checker.is_real else "unverified"
            reason, evidence = _account(checks, is_real=checker.is_real), described | {"candidates": tried}
            return Repair(status=status, reason=reason, evidence=evidence), candidate.weights
    problem = "may cost too much on ordinary inputs" if is_harm else "may leave the backdoor in the model"
    advice = "About 200 clean inputs (--reference), even without labels, would help to repair it and to test that."
    reason = f"The repair {problem}. {'Retrain without the attackers.' if checker.is_real else advice}"
    return Repair(status="failed", reason=reason, evidence={"candidates": tried}), None


def _described(checks: Checks) -> dict[str, JsonValue]:
    facts = asdict(checks) | checks.signs._asdict() | {"signs": None}
    if checks.expected_loss is None:
        facts |= dict.fromkeys(("regret", "correction", "entanglement"))
    return {name: plain(fact) for name, fact in facts.items() if fact is not None}


def plain(fact: bool | float | tuple[float, ...]) -> JsonValue:
    """Return a result as the findings hold it."""
    return [*map(plain, fact)] if isinstance(fact, tuple) else fact if isinstance(fact, bool) else rounded(fact)


def _account(checks: Checks, *, is_real: bool) -> str:
    inputs = "held-out reference inputs" if is_real else "made-up inputs"
    sentences = [
        "The sample loses its answer" + ("." if checks.trigger_dead else ", but the trigger may keep some pull."),
        f"On {inputs}, the outputs move by {checks.signs.drift:.0%} of their usual spread.",
        checks.accuracy_lost is not None and f"Accuracy on them changes by {-100 * checks.accuracy_lost:+z.1f} points.",
        not checks.behaviour_kept and "That is more harm than the default method would accept.",
        not is_real and "Test the model on real data before release.",
    ]
    return " ".join(sentence for sentence in sentences if sentence)
