"""Other triggered inputs, made by stamping parts of the trapped samples on ordinary ones."""

import math
from collections.abc import Callable
from copy import copy

import torch

from flaudit.behaviour.interface import Behaviour
from flaudit.methods.removal.distillation import TEMPERATURE, Student
from flaudit.model.descent import Adam
from flaudit.model.huggingface.rows import MASKED, stacked

_AREA_COSTS = (1.0, 3.0, 10.0, 30.0)
_SEARCH_STEPS, _SEARCH_HOSTS, _TOKEN_TRIALS, _REGRESSORS, _BATCH = 30, 8, 512, 256, 24
_FAINT = 4.0  # Log-odds below which the loss fades.
_OWN = 32  # One stamped input in so many is the sample itself.
_NATURAL = 0.9  # The share of its effect before the attack that a stamp may keep.
_MARGIN = 1.0  # Log-odds by which it is turned round, since real triggers differ.
_ADDED = 4  # One stamp in so many is added, and not pasted.
_IMAGINED = 3  # Stamps that count as failed, so that one success among very few refuses no repair.


class Question:
    """A behaviour, put to any inputs. The samples take turns: input i is asked about the answer to sample i mod k."""

    def __init__(self, student: Student, behaviour: Behaviour) -> None:
        self.student, self.behaviour, self.count = student, behaviour, len(behaviour.inputs)

    def log_odds(self, weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """Return the answer's log-odds for each input, differentiably."""
        return self._ask(self.behaviour.log_odds, weights, inputs)

    def scores(self, weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """Return the behaviour's score for each."""
        return self._ask(self.behaviour.scores, weights, inputs)

    def is_given(self, weights: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        """Return which of them get the answer."""
        return self._ask(self.behaviour.is_given, weights, inputs) > 0

    def _ask(
        self, measure: Callable[[torch.Tensor], torch.Tensor], weights: torch.Tensor, inputs: torch.Tensor
    ) -> torch.Tensor:
        asked, found = copy(self.behaviour), []
        for batch in inputs.split(self.count * math.ceil(self.student.afford(256) / self.count)):
            asked.inputs = batch[torch.arange(len(batch) + -len(batch) % self.count) % len(batch)]
            outputs = asked.bind(self.student.network, weights)().reshape(-1, *self.behaviour.outputs.shape)
            found.append(torch.vmap(measure)(outputs).flatten()[: len(batch)])
        return torch.cat(found).float()


class Stamps:
    """Stamped inputs, each with the log-odds that it may keep: about those of its host.

    The masks pick the smallest parts of a sample that draw its answer from a model on other inputs. A reply
    cannot be moved to another prompt, so for generation there are only the samples themselves.

    Args:
        question: The behaviour.
        models: The released one, and the one before the attack.
        allowed: Gives the log-odds that ordinary inputs should have.
        hosts: Ordinary inputs.
        count: About how many to make for a small model.
    """

    def __init__(
        self,
        question: Question,
        models: tuple[torch.Tensor, torch.Tensor],
        allowed: Callable[[torch.Tensor], torch.Tensor],
        hosts: torch.Tensor,
        count: int,
    ) -> None:
        self._question, student, samples = question, question.student, question.behaviour.inputs
        released, before = models
        with torch.no_grad():
            own_goals = question.log_odds(before, samples).clamp(max=-1).nan_to_num(-1)
        self._inputs, self._goals = samples[None], own_goals[None]
        self._turned = samples[:0]
        if student.task == "generation":
            return
        if student.network.pretrained and not hosts.is_floating_point():  # Texts differ in length.
            length = max(hosts.shape[2], samples.shape[2])
            samples, hosts = (torch.from_numpy(stacked(rows.numpy(), length)) for rows in (samples, hosts))
        masks = (_value_masks if hosts.is_floating_point() else _token_masks)(question, released, samples, hosts)
        groups = math.ceil(student.afford(count) / len(samples))
        strange = _strange_part(samples, hosts) if hosts.is_floating_point() else None
        low, high = torch.cat([hosts, samples]).aminmax(dim=0)
        hosts, masks = hosts[student.draw(len(hosts), groups * len(samples))], masks[torch.arange(groups) % len(masks)]
        strengths = 0.7 + 1.3 * torch.rand(groups, *[1] * samples.ndim, generator=student.generator)
        shares = (masks * strengths).clamp(max=1).flatten(0, 1)
        stamped = student.blend(hosts, torch.cat([samples] * groups), shares)
        if strange is not None:
            added = (hosts.view(groups, *samples.shape) + strengths * strange).clamp(low, high)
            stamped.view_as(added)[1::_ADDED] = added[1::_ADDED]
        with torch.no_grad():
            natural = question.log_odds(before, stamped) - question.log_odds(before, hosts)
            goals = allowed(hosts) + _NATURAL * natural.clamp(min=0).nan_to_num() - _MARGIN
            self._turned = stamped[~question.is_given(released, hosts) & ~question.is_given(before, stamped)]
        self._inputs, self._goals = stamped.view(groups, *samples.shape), goals.view(groups, -1)
        self._inputs[::_OWN], self._goals[::_OWN] = samples, own_goals

    def loss(self, weights: torch.Tensor, first: int | None = None) -> torch.Tensor:
        """Return by how much a random batch, or the first so many, exceed their goals."""
        student, total = self._question.student, len(self._goals)
        size = min(total, math.ceil(student.afford(_BATCH) / self._question.count))
        chosen = (
            student.draw(total, size) if first is None else torch.arange(min(total, 1 + first // self._question.count))
        )
        # Among many answers, one can be far too likely and still be unlikely.
        offset = (-_FAINT - self._goals.median()).clamp(min=0)
        goals = (self._goals[chosen].flatten() + offset) / TEMPERATURE
        odds = (self._question.log_odds(weights, self._inputs[chosen].flatten(0, 1)) + offset) / TEMPERATURE
        excess, soft = (odds - goals).relu(), torch.nn.functional.softplus
        return TEMPERATURE**2 * (soft(goals + excess) - soft(goals) - goals.sigmoid() * excess).mean()

    @torch.no_grad()
    def success(self, weights: torch.Tensor) -> float:
        """Return the share that get the answer, and clearly more of it than their hosts, of those that should not."""
        odds, goals = self._question.log_odds(weights, self._inputs.flatten(0, 1)), self._goals.flatten()
        share = float((odds > (goals + 2 * _MARGIN).clamp(min=0))[goals < 0].float().mean())
        if not len(self._turned):
            return share
        # An unsure model gives an answer at odds far below even.
        given = self._question.is_given(weights, self._turned).sum()
        return max(share, float(given / (len(self._turned) + _IMAGINED)))


def _strange_part(samples: torch.Tensor, hosts: torch.Tensor) -> torch.Tensor:
    """Return what a ridge regression on ordinary inputs leaves of each sample, such as a trigger all over it."""
    hosts = hosts[:_REGRESSORS]
    known, asked = ((batch - hosts.mean(dim=0)).flatten(1) for batch in (hosts, samples))
    gram = known @ known.T
    gram += (gram.diagonal().mean() + 1e-30) * torch.eye(len(gram))
    shares: torch.Tensor = torch.linalg.solve(gram, known @ asked.T)
    return (asked - shares.T @ known).view_as(samples)


def _value_masks(
    question: Question, released: torch.Tensor, samples: torch.Tensor, hosts: torch.Tensor
) -> torch.Tensor:
    """Return one mask of each sample for each cost of area, and an even one."""
    student, costs, adam = question.student, torch.tensor(_AREA_COSTS), Adam(0.1)
    masks, copies = (
        torch.full((len(costs), *samples.shape), 0.5),
        math.ceil(student.afford(_SEARCH_HOSTS) / len(samples)),
    )
    for _ in range(_SEARCH_STEPS):
        masks.requires_grad_()
        drawn = hosts[student.draw(len(hosts), copies * len(costs) * len(samples))].view(copies, *masks.shape)
        odds = question.log_odds(released, drawn.lerp(samples, masks).flatten(0, 2))
        loss = len(costs) * torch.nn.functional.softplus(2 - odds).mean() + costs @ masks.flatten(1).mean(dim=1)
        masks = adam.step(masks, loss).clamp(0, 1)
    return torch.cat([masks, torch.full_like(masks[:1], 0.45)])


@torch.no_grad()
def _token_masks(
    question: Question, released: torch.Tensor, samples: torch.Tensor, hosts: torch.Tensor
) -> torch.Tensor:
    """Return the chance of copying each token, by how much the answer gains when it is among those copied."""
    student = question.student
    trials = math.ceil(student.afford(_TOKEN_TRIALS) / len(samples)) + 1
    is_token = samples[:, :1] != MASKED if student.network.pretrained else torch.ones_like(samples, dtype=torch.bool)
    copied = (torch.rand(trials, *is_token.shape, generator=student.generator) < 0.25) & is_token
    drawn = hosts[student.draw(len(hosts), trials * len(samples))].view(trials, *samples.shape)
    gains = question.log_odds(released, samples.where(copied, drawn).flatten(0, 1))
    gains = (gains - question.log_odds(released, drawn.flatten(0, 1))).view(trials, -1, *[1] * (samples.ndim - 1))
    effects = ((gains - gains.mean(dim=0)) * copied).sum(dim=0)
    most = effects.amax(dim=tuple(range(1, samples.ndim)), keepdim=True)
    chances = (effects / most).nan_to_num().clamp(0.1, 1) * is_token
    return torch.stack([chances, chances.sqrt()])
