"""The default repair: distil the model, so that ordinary inputs keep their answers and stamped ones lose theirs."""

from collections.abc import Iterator

import torch

from flaudit.aggregation import Vector
from flaudit.methods.interface import Candidate, Case
from flaudit.methods.removal.accusation import NEWEST, Accusation
from flaudit.methods.removal.checks import Checker

_SHARES, _WEIGHT, _RATE = (0.7, 1.0, 1.4, 2.0), 0.08, 1.4
"""How much of what the accused planted may be taken out first, the weight of stamped inputs, and the size of a step."""
_STRENGTHS, _OVERSHOOT = (1.0, 1.3, 1.6, 1.9, 2.2, 2.7), 1.1
_TRIAL, _TRIAL_WEIGHT, _DOUBTFUL = 128, 0.3, 0.04


def default_candidates(case: Case, accusation: Accusation, checker: Checker) -> Iterator[Candidate]:
    """Yield the repairs, with the likeliest to be good first.

    A large model has room for the plain removal, which is quick. Without real inputs, distillation can learn the
    stamps and miss the trigger, unseen by the tests. So it is taken alone only if no plain removal works.
    """
    is_large = checker.student.is_large
    plain = _plain(checker) if is_large or not checker.is_real else None
    if plain and is_large:
        yield plain
    taught = distilled(checker)
    if plain is None or checker.is_real:
        yield Candidate("distilled", taught)
        return
    yield Candidate("halfway", (plain.weights + taught) / 2, plain.strength)
    if not is_large:
        yield plain


def _plain(checker: Checker) -> Candidate | None:
    """Return the cleaner model without just enough of what was planted, if a moderate strength ends the trigger."""
    planted = checker.history.planted(checker.cleaner, NEWEST)
    for strength in _STRENGTHS:
        checks = checker.check((checker.cleaner - strength * planted).numpy())
        if checks.trigger_dead and checks.trigger_success <= _DOUBTFUL:
            strength *= _OVERSHOOT
            return Candidate("plain removal", (checker.cleaner - strength * planted).numpy(), strength)
    return None


def distilled(checker: Checker) -> Vector:
    """Return the cleaner model after it has lost what was planted, and learned the lesson and the stamps."""
    history, lesson, stamps, cleaner = checker.history, checker.lesson, checker.stamps(), checker.cleaner
    trial, planted = torch.arange(min(len(lesson.inputs), lesson.student.afford(_TRIAL))), history.planted(cleaner)

    @torch.no_grad()
    def misfit(weights: torch.Tensor) -> float:
        loss = lesson.loss(weights, trial) + _TRIAL_WEIGHT * _WEIGHT * stamps.loss(weights, len(trial))
        return float(loss.nan_to_num(torch.inf))

    scrubbed = cleaner - history.new_part(cleaner - history.before)
    start = min((scrubbed, *(cleaner - share * planted for share in _SHARES)), key=misfit)
    return lesson.distil(history, start, _RATE, lambda weights: _WEIGHT * stamps.loss(weights)).numpy()
