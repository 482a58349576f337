"""The attacks. Each is a `Plan` with some parts changed; `flaudit.simulation.catalogue` lists them."""

from flaudit.simulation.attacks.plan import Plan
from flaudit.simulation.catalogue import ATTACKS, imported


def attack_named(name: str) -> type[Plan]:
    """Return the class of an attack."""
    kind: type[Plan] = imported(ATTACKS[name])
    return kind
