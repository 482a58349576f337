"""Who the clients are, and the contracts that their roles need."""

from collections.abc import Iterator

from flaudit.compliance.checks.declared import each_client_gives
from flaudit.compliance.facts import Facts, Observation, missing


def registered_clients(facts: Facts) -> Iterator[Observation]:
    """Every client in the log is in the manifest."""
    if not facts.manifest.operator.all_clients_listed:
        yield Observation("unknown", "The manifest does not set operator.all_clients_listed.")
        return
    yield Observation("evidenced", "Every client in the log is listed in the manifest.")
    for client, rounds in facts.attendance.sampled.items():
        if client not in facts.manifest.clients:
            yield Observation("gap", "Was sampled, but is not listed in the manifest.", client, rounds)


def joint_controllers(facts: Facts) -> Iterator[Observation]:
    """Each joint controller has an arrangement."""
    return _contracts(facts, "joint-controller", "A joint controller took part with no arrangement declared.")


def processors(facts: Facts) -> Iterator[Observation]:
    """There is a contract wherever the client or the operator is a processor."""
    return _contracts(facts, "processor", "One side is a processor, and no contract is declared.")


def business_associates(facts: Facts) -> Iterator[Observation]:
    """Each client has an agreement with the operator."""
    return each_client_gives(facts, "business_associate_agreement", "Took part with no agreement declared.")


def _contracts(facts: Facts, role: str, fault: str) -> Iterator[Observation]:
    operator = facts.manifest.operator
    if operator.setting == "cross-device":
        yield Observation("not_applicable", "The clients are people's own devices.")
        return
    if operator.role is None and role == "processor":
        yield missing("operator.role")
    for client, terms, rounds in facts.senders():
        if terms.role == role or operator.role == role == "processor":
            if terms.contract:
                yield Observation("declared", "The manifest gives a reference for each.")
            else:
                yield Observation("gap", fault, client, rounds)
        elif terms.role is None:
            yield missing("role", client)
