"""Attacks without a backdoor. `untargeted` says what each sends."""
# Plan describes each method.
# ruff: noqa: D102

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from flaudit.aggregation import Vector
from flaudit.errors import UsageError
from flaudit.evaluation.truth import Backdoor
from flaudit.simulation.attacks.plan import Act, Plan
from flaudit.simulation.attacks.untargeted import CHEATS
from flaudit.simulation.attacks.untargeted.knowledge import Knowledge
from flaudit.simulation.partition import sampling_order
from flaudit.simulation.randomness import stream
from flaudit.simulation.server import Reply
from flaudit.simulation.settings import Attack
from flaudit.simulation.training import Client


class Cheating(Plan):
    """From their first round on, the attackers cheat whenever they are sampled."""

    ignores = (
        *("per_shot", "shots", "interval", "target", "source", "value", "reply", "phrase", "poison_fraction"),
        *("attack_epochs", "boost", "trigger_item", "trigger_size", "trigger_offset", "opacity"),
    )
    has_backdoor = False

    def defaults(self, options: Attack) -> dict[str, Any]:
        if CHEATS[self.attack].flips_labels and self.dataset.task != "classification":
            raise UsageError(f"--attack {self.attack} is not for {self.dataset.task}")
        return {"first_round": 1, "attack_epochs": self.federation.training.epochs}

    def trigger(self) -> Backdoor:
        return Backdoor()

    def schedule(self, rounds: range, clients: Sequence[int]) -> None:
        if self.attackers >= len(clients) or self.first_round > self.last_round:
            raise UsageError(
                f"--attack {self.attack} needs more --clients than --attackers, and --first-round in the run"
            )
        members = {client: member for member, client in enumerate(clients[: self.attackers])}
        for number in range(self.first_round, self.last_round + 1):
            sampled = sampling_order(self.federation, number)[: self.federation.sampled]
            if acts := {client: Act("plant", members[client]) for client in sampled if client in members}:
                self.acts[number] = acts

    def update(self, client: Client, act: Act) -> Vector:
        if not CHEATS[self.attack].flips_labels:
            return client.honest_update()
        batches = client.batches(self.attack_epochs)
        return client.train(batch._replace(labels=self.dataset.outputs - 1 - batch.labels) for batch in batches)

    def revised(self, number: int, replies: Mapping[int, Reply | None], last_step: Vector) -> dict[int, Reply]:
        cheat, acts, count = CHEATS[self.attack], self.acts[number], len(last_step)
        sent = {client: reply for client, reply in sorted(replies.items()) if reply}
        others = [client for client in sent if client not in acts]
        honest = np.stack([sent[client].update[:count] for client in others or acts])
        for client in acts:
            own, rng = sent[client].update[:count], stream(self.federation.seed, "cheat", number, client)
            own[:] = cheat.forge(Knowledge(own, honest, len(acts), last_step, rng))
        return {client: sent[client]._replace(claim=cheat.claim) for client in acts}
