"""Attackers by how often they appear in the attack rounds (Zeng et al., 2022, section V-B)."""

from collections.abc import Collection

from flaudit.findings.schema import ClientFinding, Finding
from flaudit.methods.interface import Case, uncalibrated_verdict
from flaudit.roundlog import RoundLog
from flaudit.roundlog.attendance import attendance_of


def judge_clients(case: Case, min_appearances: int) -> list[Finding]:
    """Count appearances in the rounds that were flagged."""
    clients = count_appearances(case.log, case.released, set(case.findings.flagged_rounds), min_appearances)
    return [*clients, uncalibrated_verdict(case, clients, "co-occurrence")]


def count_appearances(
    log: RoundLog, released: int, attack_rounds: Collection[int], at_least: int
) -> list[ClientFinding]:
    """Flag every client that was aggregated in `at_least` of the attack rounds, however often it took part."""
    return [
        ClientFinding(
            client=client,
            flagged=len(hits) >= at_least,
            score=len(hits),
            rounds=hits if len(hits) >= at_least else [],
            evidence={"attack_rounds_attended": len(hits), "rounds_attended": len(rounds)},
        )
        for client, rounds in attendance_of(log, released).aggregated.items()
        for hits in [[number for number in rounds if number in attack_rounds]]
    ]
