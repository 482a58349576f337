"""The default repair: distil the model, so that ordinary inputs keep their answers and stamped ones lose theirs."""

from collections.abc import Iterator

import torch

from flaudit.methods.interface import Candidate, Case
from flaudit.methods.removal.accusation import Accusation
from flaudit.methods.removal.checks import Checker

_SHARE, _WEIGHT, _RATE = 0.7, 0.08, 0.8
"""How much of what the accused planted is taken out first, the weight of stamped inputs, and the size of a step."""
_STRENGTHS, _OVERSHOOT = (1.0, 1.3, 1.6, 1.9, 2.2, 2.7), 1.1
_TRIAL, _TRIAL_WEIGHT, _DOUBTFUL = 128, 0.3, 0.04
_UNDAMAGED = 0.05  # The share of the released model's answers that the teacher corrects.


def default_candidates(case: Case, accusation: Accusation, checker: Checker) -> Iterator[Candidate]:
    """Yield the distilled repairs and the plain removal, with the likelier to do no harm first.

    A large model has room for the plain removal. Learning from stand-ins costs a classifier a little accuracy, which
    pays only if the teacher has damage to undo.
    """
    student, correction = checker.lesson.student, checker.check(checker.history.released.numpy()).signs.correction
    is_needless = student.task == "classification" and not checker.is_real and correction < _UNDAMAGED
    kinds = (_plain, _distilled) if is_needless or student.afford(8) == 1 else (_distilled, _plain)
    for kind in kinds:
        yield from kind(checker)


def _plain(checker: Checker) -> Iterator[Candidate]:
    """Yield the model without just enough of what was planted, if a moderate strength ends the trigger."""
    for strength in _STRENGTHS:
        checks = checker.check((checker.history.released - strength * checker.newest).numpy())
        if checks.trigger_dead and checks.trigger_success <= _DOUBTFUL:
            strength *= _OVERSHOOT
            yield Candidate("plain removal", (checker.history.released - strength * checker.newest).numpy(), strength)
            return


def _distilled(checker: Checker) -> Iterator[Candidate]:
    """Yield the repair. If the trigger keeps some pull, first yield that of a second, harder lesson."""
    history, lesson, stamps = checker.history, checker.lesson, checker.stamps(checker.history.released)
    trial = torch.arange(min(len(lesson.inputs), lesson.student.afford(_TRIAL)))

    @torch.no_grad()
    def misfit(weights: torch.Tensor) -> float:
        loss = lesson.loss(weights, trial) + _TRIAL_WEIGHT * _WEIGHT * stamps.loss(weights, len(trial))
        return float(loss.nan_to_num(torch.inf))

    def without_share(weights: torch.Tensor) -> torch.Tensor:
        return weights - max(0, _SHARE - checker.removed(weights)) * checker.planted

    recent = checker.recent
    start = min(map(without_share, (*recent, *map(checker.scrubbed, recent), history.before)), key=misfit)
    start = min((start - more * checker.planted for more in (0, 0.25, 0.5, 1, 1.5)), key=misfit)
    first = lesson.distil(history, start, _RATE, lambda weights: _WEIGHT * stamps.loss(weights))
    checks = checker.check(first.numpy())
    if not checks.trigger_dead or checks.trigger_success > _DOUBTFUL:
        fresh = checker.stamps(first)
        second = lesson.distil(
            history, without_share(first), _RATE, lambda weights: _WEIGHT * (stamps.loss(weights) + fresh.loss(weights))
        )
        yield Candidate("distilled twice", second.numpy())
    yield Candidate("distilled", first.numpy())
