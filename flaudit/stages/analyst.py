"""Rounds and clients that an analyst names: checked against the log, and as findings."""

from collections.abc import Collection, Container, Iterable

from flaudit.errors import UsageError
from flaudit.findings.schema import ClientFinding, Finding, RoundFinding, Verdict
from flaudit.methods.interface import Case
from flaudit.roundlog import RoundLog
from flaudit.roundlog.attendance import attendance_of


def check_rounds(named: Iterable[int], log: RoundLog, released: int) -> None:
    """Refuse the first round that did not lead to the released model."""
    first = min(log.rounds)
    if outside := [number for number in named if not first < number <= released]:
        raise UsageError(f"--rounds names round {outside[0]}, but the log has rounds {first + 1} to {released}")


def check_clients(named: Iterable[str], senders: Container[str], released: int) -> None:
    """Refuse the first client that is not among the senders."""
    if unknown := [client for client in named if client not in senders]:
        raise UsageError(f"--clients names {unknown[0]!r}, who sent nothing up to round {released}")


def named_rounds(log: RoundLog, released: int, rounds: Iterable[int]) -> list[Finding]:
    """Return a record for each round, flagged if it is named, and the verdict."""
    named, first = set(rounds), min(log.rounds)
    check_rounds(sorted(named), log, released)
    numbers = sorted(named | {number for number in log.rounds if first < number <= released})
    judged = [
        RoundFinding(round=number, flagged=number in named, score=float(number in named), evidence={"basis": "analyst"})
        for number in numbers
    ]
    return [*judged, _decision("the attack rounds")]


def named_clients(case: Case, clients: Iterable[str], attack_rounds: Collection[int]) -> list[Finding]:
    """Return a record for each sender, flagged if it is named, and the verdict."""
    named, sent = dict.fromkeys(clients), attendance_of(case.log, case.released).sent
    check_clients(named, sent, case.released)
    judged = [
        ClientFinding(
            client=client,
            flagged=client in named,
            score=float(client in named),
            rounds=([number for number in numbers if number in attack_rounds] or numbers) if client in named else [],
            evidence={"basis": "analyst"},
        )
        for client, numbers in sent.items()
    ]
    verdict = _decision("the clients")
    if case.is_untargeted({one.client: one.rounds for one in judged if one.flagged}):
        reason = f"{verdict.reason} A screen of their updates shows untargeted damage, and not a trigger."
        verdict = verdict.model_copy(update={"reason": reason, "evidence": verdict.evidence | {"kind": "untargeted"}})
    return [*judged, verdict]


def _decision(named: str) -> Verdict:
    """The verdict lets later stages run. Its evidence says whose it is."""
    reason = f"An analyst named {named}. That is the analyst's decision, and not a finding of flaudit."
    return Verdict(verdict="backdoor", reason=reason, evidence={"basis": "analyst"})
