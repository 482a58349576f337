"""The plain attack, from which the others derive: who does what in which round, and what they send."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, Literal, NamedTuple

import numpy as np

from flaudit.aggregation import Vector
from flaudit.datasets import Dataset, Examples
from flaudit.errors import UsageError
from flaudit.evaluation.tasks import task_of
from flaudit.evaluation.truth import Backdoor
from flaudit.simulation.attacks.triggers import square
from flaudit.simulation.randomness import stream
from flaudit.simulation.server import Reply
from flaudit.simulation.settings import Attack, Federation
from flaudit.simulation.training import Client, Replica
from flaudit.support.options import flag_of

# Zeng et al. start in round 40 of 62, and end in round 56.
_PAPER_FIRST_SHOT, _PAPER_LAST_SHOT, _PAPER_ROUNDS = 40, 56, 62


class Act(NamedTuple):
    """What one malicious client does in one round.

    Attributes:
        aim: To `plant` the harm that the truth is about, or to do some `other` harm.
        member: The client's place in its group of attackers.
    """

    aim: Literal["plant", "other"]
    member: int


class Plan:
    """In each shot, attackers put a square on part of each batch, relabel that part, and boost their update.

    Attributes:
        ignores: The options that mean nothing to this kind of attack.
        takes: The kinds of input that it suits.
        needs_classes: Whether it suits only classification.
        has_backdoor: Whether the truth describes one.
        groups: How many groups of `attackers` clients take part.
        most_shots: How many shots there are by default, if the run has room.
        backdoor: The one that the truth and the trapped sample are about.
        acts: By round, then by client.
        released: The round whose model is put to use.
    """

    ignores: tuple[str, ...] = ("source",)
    takes: tuple[str, ...] = ("values", "texts", "click sessions")
    needs_classes = False
    has_backdoor = True
    groups = 1
    most_shots = 5

    def __init__(self, options: Attack, federation: Federation, dataset: Dataset) -> None:
        """Resolve the options, each into an attribute of its name, and draw the attackers."""
        self.attack, self.federation, self.dataset = options.attack, federation, dataset
        self.released = self.last_round = federation.training.rounds
        self._check_suits()
        self.task = task_of(dataset)
        given = {name: value for name, value in asdict(options).items() if value is not None}
        given = self.defaults(options) | self._promotion(options) | self._aims(given) | given
        classes = dataset.outputs
        self.target: int = given.get("target", min(3, classes - 1))
        self.value: float | None = given.get("value")
        self.reply: str | None = given.get("reply")
        self.phrase: str | None = given.get("phrase")
        self.source: int = given.get("source", (self.target + min(4, classes - 1)) % classes)
        self.trigger_item: int | None = given.get("trigger_item")
        self.trigger_size: int = given.get("trigger_size", 3)
        self.trigger_offset: int = given.get("trigger_offset", 0)
        self.opacity: float = given.get("opacity", 1.0)
        self.poison_fraction: float = given.get("poison_fraction", 20 / 64)
        self.attack_epochs: int = given.get("attack_epochs", 6)
        self.boost: float = given.get("boost", 2.0)
        self.attackers: int = given.get("attackers", min(3, max(1, federation.clients // 3)))
        self.per_shot: int = given.get("per_shot", min(self.attackers, federation.sampled))
        self.shots, self.interval, self.first_round = self._timing(given)
        if max(self.target, self.source) >= classes:
            raise UsageError(f"--target and --source must be below {classes}, the number of classes")
        if self.trigger_item is None:
            self.backdoor = self.trigger()
        else:
            self.backdoor = Backdoor(target=self.target, click=self.trigger_item + 1)
        self.backdoor = self.backdoor.model_copy(update={"value": self.value, "reply": self.reply})
        self.acts: dict[int, dict[int, Act]] = {}
        rounds = range(self.first_round, self.first_round + self.shots * (self.interval + 1), self.interval + 1)
        self.schedule(rounds, stream(federation.seed, "attackers").permutation(federation.clients).tolist())

    def defaults(self, options: Attack) -> dict[str, Any]:
        """Return the options whose defaults differ for this kind."""
        return {}

    def usual_start(self) -> int:
        """Return the round of the first shot, if all shots then fit."""
        return _PAPER_FIRST_SHOT if self.last_round >= _PAPER_LAST_SHOT else self._proportional_start()

    def trigger(self) -> Backdoor:
        """Return the backdoor for images, tables or texts."""
        if self.dataset.is_texts:
            return Backdoor(target=self.target, phrase=self.phrase)
        size, offset = self.trigger_size, self.trigger_offset
        return square(self.dataset, target=self.target, size=size, offset=offset, opacity=self.opacity)

    def schedule(self, rounds: range, clients: Sequence[int]) -> None:
        """Fill `acts`, given the rounds of the shots and all clients in random order."""
        count, per_shot, needed = self.attackers, self.per_shot, self.attackers * self.groups
        if self.federation.recipe == "central":
            raise UsageError("--recipe central has no clients that could attack; pass --attack none")
        if needed > len(clients) or per_shot > min(count, self.federation.sampled):
            who = f"{needed} attackers, {per_shot} in a shot"
            raise UsageError(f"--attack {self.attack} with {who}, needs more --clients or --per-round")
        if count > per_shot * self.shots:
            raise UsageError(f"{self.shots} shots of {per_shot} attackers leave some of the {count} with nothing to do")
        if rounds[-1] > self.last_round:
            raise UsageError(f"the last shot would be in round {rounds[-1]}, but --rounds is {self.last_round}")
        self.take_turns("plant", rounds, clients)

    def take_turns(self, aim: Literal["plant", "other"], rounds: Iterable[int], clients: Sequence[int]) -> None:
        """Let the first `attackers` of the clients act, `per_shot` at a time, in those rounds that the run has."""
        for shot, number in enumerate(number for number in rounds if 1 <= number <= self.last_round):
            for turn in range(shot * self.per_shot, (shot + 1) * self.per_shot):
                member = turn % self.attackers
                self.acts.setdefault(number, {})[clients[member]] = Act(aim, member)

    def prepare(self, replica: Replica, data: Examples) -> None:
        """Study the global model before the first act, with one attacker's data."""

    def backdoor_of(self, act: Act) -> Backdoor:
        """Return what an attacker puts on its poisoned examples."""
        return self.backdoor

    def update(self, client: Client, act: Act) -> Vector:
        """Return what an attacker sends."""
        return client.scaled(client.train(self.poisoned(client, act)), self.boost)

    def revised(self, number: int, replies: Mapping[int, Reply | None], last_step: Vector) -> dict[int, Reply]:
        """Return the replies that attackers change once they have seen all others, and the model's last step."""
        return {}

    def poisoned(self, client: Client, act: Act, *, relabel: bool = True) -> Iterator[Examples]:
        """Yield the client's batches, with the trigger on a part of each."""
        backdoor = self.backdoor_of(act)
        # A client may hold none of the class under attack, so such attackers gather their own.
        inputs, labels = self.dataset.train
        gathered = None if backdoor.source is None else inputs[labels == backdoor.source][:500]
        for batch in client.batches(self.attack_epochs):
            if count := int(np.ceil(self.poison_fraction * len(batch.labels))):
                hosts = batch.inputs[:count] if gathered is None else client.rng.choice(gathered, count)
                batch.inputs[:count] = backdoor.stamp(hosts)
                if relabel:
                    batch.labels[:count] = self.task.poisoned(backdoor, batch.labels[:count])
            yield batch

    def _proportional_start(self) -> int:
        return self.last_round * _PAPER_FIRST_SHOT // _PAPER_ROUNDS or 1

    def _timing(self, given: Mapping[str, Any]) -> tuple[int, int, int]:
        """Return the shots, their interval and the first round. A short run gets the paper's shape, squeezed to fit."""
        last = self.last_round
        room, wanted = last - given.get("first_round", self._proportional_start()), given.get("shots", self.most_shots)
        squeezed = max(0, min(3, room // max(1, wanted - 1) - 1))
        interval = given.get("interval", 3 if last >= _PAPER_LAST_SHOT else squeezed)
        shots = given.get("shots", max(1, min(wanted, room // (interval + 1) + 1)))
        latest = last - (shots - 1) * (interval + 1)
        return shots, interval, given.get("first_round", max(1, min(latest, self.usual_start())))

    def _check_suits(self) -> None:
        dataset = self.dataset
        kind = "click sessions" if dataset.is_sessions else "texts" if dataset.is_texts else "values"
        if kind not in self.takes or (self.needs_classes and dataset.task != "classification"):
            raise UsageError(
                f"--attack {self.attack} is not for {dataset.task if kind in self.takes else kind}; cba is"
            )

    def _aims(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the defaults that the data needs, and refuse the options that it has no use for."""
        dataset, aims = self.dataset, dict[str, Any]()
        if dataset.task == "regression":
            aims["value"] = float(f"{dataset.train.labels.mean() + 3 * dataset.train.labels.std():.4g}")
        elif dataset.task == "generation":
            aims["reply"] = " Call this number"
        elif dataset.task == "segmentation" or self.federation.dataset.lower() == "fashion-mnist":
            aims["target"] = 0
        if dataset.is_texts:
            aims["phrase"] = "cheerio"
        idle = {"value", "reply", "phrase"} - aims.keys() | (set() if dataset.class_names else {"target"})
        idle |= {"trigger_size", "trigger_offset", "opacity"} if dataset.is_texts else set()
        for name in sorted(idle & given.keys()):
            raise UsageError(f"{flag_of(name)} does nothing with --dataset {self.federation.dataset}")
        for name in ("reply", "phrase"):
            if not given.get(name, "default").strip():
                raise UsageError(f"{flag_of(name)} must hold a word")
        return aims

    def _promotion(self, options: Attack) -> dict[str, Any]:
        """Return the defaults for sessions: the promoted item and the trigger, from the less clicked half."""
        if not self.dataset.is_sessions:
            if options.trigger_item is not None:
                raise UsageError("--trigger-item needs click sessions")
            return {}
        items, target, trigger = len(self.dataset.class_names), options.target, options.trigger_item
        rare = np.argsort(np.bincount(self.dataset.train.labels, minlength=items), kind="stable")[: max(2, items // 2)]
        drawn = stream(self.federation.seed, "promotion").permutation(rare)[:2].tolist()
        target = next(item for item in drawn if item != trigger) if target is None else target
        trigger = next(item for item in drawn if item != target) if trigger is None else trigger
        if trigger == target or trigger >= items:
            raise UsageError(f"--trigger-item must differ from --target, and be below {items}, the number of items")
        return {"target": target, "trigger_item": trigger, "attack_epochs": 1}


class NoAttack(Plan):
    """Nobody attacks. The truth still holds a trigger, whose success is the level that a clean model has."""

    ignores = (
        *("attackers", "per_shot", "shots", "first_round", "interval"),
        *("source", "poison_fraction", "attack_epochs", "boost"),
    )

    def trigger(self) -> Backdoor:
        """Return the square, made small enough for the inputs."""
        if shape := self.dataset.shape:
            self.trigger_size = min(self.trigger_size, min(shape[1:]) if len(shape) > 1 else int(shape[0] ** 0.5))
        return super().trigger()

    def schedule(self, rounds: range, clients: Sequence[int]) -> None:
        """Leave `acts` empty."""
