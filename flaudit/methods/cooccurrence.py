"""Attackers by how often they appear in the attack rounds (Zeng et al., 2022, section V-B)."""

from collections.abc import Collection

from flaudit.findings.schema import ClientFinding
from flaudit.forensics.cooccurrence import attendance
from flaudit.roundlog import RoundLog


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
            evidence={"attack_rounds_attended": len(hits), "rounds_attended": rounds},
        )
        for client, (hits, rounds, _) in attendance(log, released, attack_rounds).items()
    ]
