"""The models that the default repair weighs."""

from collections.abc import Iterator, Sequence

import numpy as np

from flaudit.aggregation import Vector, weighted_sum
from flaudit.methods.interface import Candidate, Case
from flaudit.methods.removal.accusation import Accusation, Located
from flaudit.methods.removal.checks import Checker
from flaudit.methods.removal.tuning import distil, recalibrate
from flaudit.roundlog import Layout
from flaudit.support.progress import tracked

_DAMPINGS = {"new directions": 0.01, "rare directions": 0.1}
_STRENGTHS = (0.5 * 1.1 ** np.arange(27)).round(2).tolist()
"""As multiples of how much of a direction the model gained from just before the attack."""
_LARGE, _STRIDE = 10**6, 3  # With so many weights, every third strength is tried first.
_OVERSHOOT = 1.1  # Other triggered inputs may hold their label more firmly than the samples.


def default_candidates(case: Case, accusation: Accusation, checker: Checker) -> Iterator[Candidate]:
    """Yield each removal at just enough strength, and the rollback; with clean data, tuned ones too."""
    layout, data = case.log.layout, checker.tuning
    for candidate in _plain(layout, checker.located, checker):
        yield candidate
        name, weights, strength = candidate
        if data is not None and layout.size > layout.parameter_count:
            yield Candidate(f"{name}, recalibrated", recalibrate(checker.probe, weights, data), strength)
        if data is not None:
            yield Candidate(f"{name}, distilled", distil(checker.probe, weights, data), strength)


def _plain(layout: Layout, located: Located, checker: Checker) -> Iterator[Candidate]:
    changes, guilty = located.changes, np.flatnonzero(located.guilty)
    if len(guilty) and located.honest.any():
        vectors = tracked(map(changes.vector, guilty.tolist()), "isolating the backdoor", len(guilty))
        # Buffers stay as they are: subtracting from running statistics wrecks a model.
        sent = weighted_sum(vectors, changes.weights[guilty], layout.parameter_count)
        sent = np.pad(sent, (0, layout.size - layout.parameter_count))
        if not checker.probe.behaviour.inputs.is_floating_point():
            # A token's trigger lies in a few rows of a table. Going back there also undoes what Adam made of them.
            gained = checker.probe.released.numpy() - checker.before
            yield _removal("rows rolled back", checker.whitening.singled_out(sent) * gained, checker)
        for name, damping in _DAMPINGS.items():
            yield _removal(name, checker.whitening.new_part(sent, damping), checker)
        yield _removal("all directions", sent, checker)
    yield Candidate("rollback", checker.before)


def _removal(name: str, direction: Vector, checker: Checker) -> Candidate:
    released = checker.probe.released.numpy()
    gained = float(direction @ (released - checker.before) / max(direction @ direction, 1e-30))

    def at(strength: float) -> Vector:
        weights: Vector = np.float32(-strength * gained) * direction
        weights += released
        return weights

    def first_dead(strengths: Sequence[float], otherwise: float) -> float:
        return next((strength for strength in strengths if checker.is_dead(at(strength))), otherwise)

    stride = 1 if len(released) < _LARGE else _STRIDE
    enough = first_dead(_STRENGTHS[stride - 1 :: stride], _STRENGTHS[-1])
    enough = first_dead(_STRENGTHS[: _STRENGTHS.index(enough) + 1][-stride:-1], enough)
    strength = _OVERSHOOT * enough if checker.is_dead(at(_OVERSHOOT * enough)) else enough
    return Candidate(name, at(strength), strength)
