"""Options that do nothing in some runs. A sweep may set them, as long as one of its runs has a use for them."""

from collections.abc import Sequence

from flaudit.datasets.catalogue import IN_FOLDERS
from flaudit.datasets.idx import PUBLISHED
from flaudit.errors import UsageError
from flaudit.simulation.attacks import attack_named
from flaudit.simulation.settings import Attack, Federation, Server
from flaudit.support.options import flag_of


def idle_options(federation: Federation, attack: Attack, server: Server) -> dict[str, str]:
    """Return the options that are set but have no effect on this run, each with the choice that makes it so."""
    name, rule, optimizer = federation.dataset.lower(), server.aggregator, server.within(federation).server_optimizer
    cases: list[tuple[bool, str, Sequence[str]]] = [
        (name not in IN_FOLDERS, f"--dataset {federation.dataset}", ["data_dir"]),
        (name not in PUBLISHED, f"--dataset {federation.dataset}", ["download"]),
        (federation.has_sessions, "click sessions", ["dirichlet", "trigger_size", "trigger_offset", "opacity"]),
        (federation.recipe == "central", "--recipe central", ["clients", "per_round", "momentum"]),
        (federation.training.optimizer == "adam", "--optimizer adam", ["momentum"]),
        (federation.architecture in ("tiny", "resnet"), f"--architecture {federation.architecture}", ["width"]),
        (rule in ("mean", "median"), f"--aggregator {rule}", ["trim"]),
        (rule in ("median", "trimmed-mean"), f"--aggregator {rule}", ["weighting"]),
        (optimizer == "sgd", "--server-optimizer sgd", ["server_momentum"]),
        (True, f"--attack {attack.attack}", attack_named(attack.attack).ignores),
    ]
    given = {*federation.changed(), *attack.changed(), *server.changed()}
    return {option: cause for applies, cause, options in cases if applies for option in options if option in given}


def refuse(idle: dict[str, str]) -> None:
    """Raise a usage error for the first of these options, if there is any."""
    for option, cause in idle.items():
        raise UsageError(f"{flag_of(option)} does nothing with {cause}")
