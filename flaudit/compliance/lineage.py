"""The models that descend from an update, and who was sent them."""

from dataclasses import dataclass

from flaudit.compliance.facts import Facts


@dataclass(frozen=True)
class Lineage:
    """Each global model builds on the one before, so an update is in every model from its round on.

    Attributes:
        cause: `backdoor` or `erasure`.
        clients: Whose updates are meant.
        first_round: The first round whose model holds one.
        checkpoints: The stored models that do.
        recipients: The clients that were sampled for a later round, and so were sent such a model.
        is_complete: False if the log does not say who took part in some later round.
    """

    cause: str
    clients: list[str]
    first_round: int
    checkpoints: list[int]
    recipients: list[str]
    is_complete: bool


def backdoor_lineage(facts: Facts) -> Lineage | None:
    """Return what descends from the attack. A round in which the server rejected every shot taints nothing."""
    landed = {
        number for suspect in facts.suspects for number in suspect.rounds if number not in (suspect.attempts or ())
    }
    stopped = {number for suspect in facts.suspects for number in suspect.attempts or ()} - landed
    rounds = [number for number in facts.attack_rounds if number not in stopped]
    return _from(facts, "backdoor", [suspect.client for suspect in facts.suspects], rounds[0]) if rounds else None


def erasure_lineage(facts: Facts) -> Lineage | None:
    """Return what descends from the clients for which erasure was requested, or that an analyst took out."""
    asked = [request.client for request in facts.manifest.requests if request.kind == "erasure"]
    clients = [client for client in dict.fromkeys([*asked, *facts.removals]) if client in facts.attendance.aggregated]
    return (
        _from(facts, "erasure", clients, min(facts.attendance.aggregated[client][0] for client in clients))
        if clients
        else None
    )


def _from(facts: Facts, cause: str, clients: list[str], first: int) -> Lineage:
    checkpoints = [number for number in facts.log.checkpoints if number >= first]
    recipients = [client for client, rounds in facts.attendance.sampled.items() if rounds[-1] > first]
    return Lineage(cause, clients, first, checkpoints, recipients, max(facts.unattended_rounds, default=0) <= first)
