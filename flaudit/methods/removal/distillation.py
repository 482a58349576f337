"""Training one set of weights to answer as a teacher does, whatever the task."""

from collections.abc import Callable

import torch

from flaudit.behaviour.reference import ReferenceData
from flaudit.methods.removal.accusation import History
from flaudit.model.descent import Adam
from flaudit.model.network import Network
from flaudit.support.progress import tracked

TEMPERATURE = 2.0
_STEPS, _BATCH, _WARM_UP = 60, 48, 5
_RULED_OUT = 6.0  # Logits behind the leader, beyond which an answer's place does not matter.
_SMALL, _LEAST_EFFORT = 3e5, 1 / 8  # The values that one input's gradient needs.


class Student:
    """An architecture, read in the same way for every task.

    Args:
        network: The architecture.
        task: What its outputs mean.
        example: A batch of inputs.
        weights: Any model of the log, for measuring what a run costs.

    Attributes:
        is_choice: Whether the outputs' last axis holds the logits of one choice.
        is_large: Whether it is given about the fewest inputs.
        generator: The source of all chance, so that a rerun gives the same model.
    """

    def __init__(self, network: Network, task: str, example: torch.Tensor, weights: torch.Tensor) -> None:
        self.network, self.task, self.example = network, task, example
        self.is_choice = task in ("classification", "generation")
        self.generator = torch.Generator().manual_seed(0)
        sizes: list[int] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.numel()), lambda _: example):
            self.run(weights.detach().requires_grad_(), example[:1])
        self._effort = max(_LEAST_EFFORT, min(1, _SMALL / sum(sizes)) ** 0.6)
        self.is_large = self.afford(8) == 1

    def afford(self, count: int) -> int:
        """Return how many inputs this model is given where a small one gets `count`."""
        return max(1, round(count * self._effort))

    def draw(self, among: int, count: int) -> torch.Tensor:
        """Return some random indices."""
        return torch.randint(among, (count,), generator=self.generator)

    def run(self, weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """Return the outputs, differentiably. Those of a choice are log-probabilities."""
        if self.task == "classification":
            return self.network.logits(weights, inputs).log_softmax(dim=1)
        outputs = self.network.outputs(weights)(inputs)
        return outputs.log_softmax(dim=-1) if self.is_choice else outputs.reshape(len(inputs), -1)

    @torch.no_grad()
    def answer(self, weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """Return the same for any number of inputs."""
        return torch.cat([self.run(weights, batch) for batch in inputs.split(self.afford(256))])

    def drift(self, given: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        """Return how far some outputs are from others, as a share of how much those differ between inputs."""
        if self.is_choice:
            given, wanted = (
                outputs.maximum(outputs.amax(dim=-1, keepdim=True) - _RULED_OUT) for outputs in (given, wanted)
            )
            given, wanted = (outputs - outputs.mean(dim=-1, keepdim=True) for outputs in (given, wanted))
        # A model may give all of them nearly the same choice.
        spread = wanted.var(dim=0).mean() + self.is_choice * wanted.square().mean() / 10
        return ((given - wanted).square().mean() / (spread.detach() + 1e-30) + 1e-12).sqrt()

    def blend(self, inputs: torch.Tensor, others: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """Move each value some of the way to the other's. A token goes all the way, with that chance."""
        if inputs.is_floating_point():
            return inputs.lerp(others, shares)
        shape = (len(inputs), *[1] * (inputs.ndim - 2), inputs.shape[-1])
        return torch.where(shares > torch.rand(shape, generator=self.generator), others, inputs)

    def with_mixtures(self, data: ReferenceData, count: int) -> torch.Tensor:
        """Return the inputs, and then mixtures of two, which lie nearer to the borders between answers."""
        first, second = (data.inputs[self.draw(len(data.inputs), self.afford(count))] for _ in range(2))
        shares = torch.rand(len(first), *[1] * (first.ndim - 1), generator=self.generator) / 2
        return torch.cat([data.inputs, self.blend(first, second, shares)])


class Lesson:
    """Inputs, and what a model should say to them."""

    def __init__(self, student: Student, inputs: torch.Tensor, answers: torch.Tensor) -> None:
        self.student, self.inputs, self.answers = student, inputs, answers
        self._variance = answers.var(dim=0).mean() + 1e-30

    def loss(self, weights: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Return how far a model is from the answers to some of the inputs."""
        given, wanted = self.student.run(weights, self.inputs[chosen]), self.answers[chosen]
        if not self.student.is_choice:
            return (given - wanted).square().mean() / self._variance
        given, wanted = ((logits / TEMPERATURE).log_softmax(dim=-1) for logits in (given, wanted))
        return TEMPERATURE**2 * (wanted.exp() * (wanted - given)).sum(dim=-1).mean()

    def distil(
        self,
        history: History,
        weights: torch.Tensor,
        rate: float,
        penalty: Callable[[torch.Tensor], torch.Tensor] | None = None,
        *,
        is_aimed: bool = True,
    ) -> torch.Tensor:
        """Return the weights after descent by Adam, in steps of `rate` times an honest change's.

        An aimed descent moves along the new part of each direction. That spares real inputs which the lesson lacks.
        """
        aim: Callable[[torch.Tensor], torch.Tensor] = history.new_part if is_aimed else lambda change: change
        adam = Adam(rate)
        for step in tracked(range(1, 1 + _STEPS), "distilling", _STEPS):
            weights = weights.detach().requires_grad_()
            loss = self.loss(weights, self.student.draw(len(self.inputs), self.student.afford(_BATCH)))
            gradient = aim(torch.autograd.grad(loss + (penalty(weights) if penalty else 0), weights)[0].nan_to_num())
            schedule = min(step / _WARM_UP, 1, 2 * (_STEPS + 1 - step) / _STEPS)
            weights = weights.detach() - schedule * history.pace * aim(adam.stride(gradient))
        return weights
