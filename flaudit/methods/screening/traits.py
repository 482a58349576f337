"""What a trained update does, beside the others of its time. No trait judges, and none needs the architecture."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flaudit.aggregation import Vector
from flaudit.methods.screening.history import History, cosines, places_by
from flaudit.methods.screening.originality import unit
from flaudit.scan.changes import Indices, Mask, Numbers, evenly

Traits = dict[str, NDArray[Any]]
_ERA = 400  # Updates. Only those of one era are compared in pairs, so memory does not grow with their square.
_REFERENCE, _ORDINARY = 128, 0.7  # Of so many updates, the least novel share shows which inputs are usual.
_BLOCK = 256  # Inputs that are whitened together.
_RARE, _DAMPING = 0.2, 0.1  # No input, and no direction, counts as having less than this share of the mean energy.


@np.errstate(all="ignore")
def traits_of(history: History, is_trained: Mask) -> tuple[list[str], Vector]:
    """Return the traits' names, and their values for each update. NaN means that nothing can be said."""
    names: list[str] = []
    rows = []
    starts = np.array([group.start for group in history.groups])[history.peers]
    trained = np.flatnonzero(is_trained)
    eras = [trained[era] for era in places_by(starts[trained] * -(-len(history) // _ERA) // len(history))]
    for era in eras:
        pairs = _Pairs(history, era)
        traits = _motion(history, pairs) | _answers(history, pairs) | _inputs(history, pairs)
        names = list(traits)
        rows.append(np.array(list(traits.values()), np.float32).T)
    values = np.full((len(history), len(names)), np.nan, np.float32)
    if rows:
        values[trained] = np.concatenate(rows)
    return names, np.where(np.isfinite(values), values, np.nan)


class _Pairs:
    """The updates of one era, and which of them are each one's `own` others, `foreign`, or its foreign `peers`."""

    def __init__(self, history: History, places: Indices) -> None:
        senders, groups = history.senders[places], history.peers[places]
        self.places, self.foreign = places, senders[:, None] != senders
        self.own = ~self.foreign & ~np.eye(len(places), dtype=bool)
        self.peers, self.near = (self.foreign & (np.abs(groups[:, None] - groups) <= gap) for gap in (0, 3))


def _motion(history: History, pairs: _Pairs) -> Traits:
    """When the model moves, descent on any data pushes back. And what harms the model, the other clients undo."""
    places, models = pairs.places, history.profiles.rows["sketch"]
    previous, norms, sketches = (
        history.previous[places],
        history.column("norm", places),
        history.column("sketch", places),
    )
    directions, earlier, start = unit(sketches), history.column("sketch", previous), models[history.starts[places]]
    moved, alike = (start - models[history.starts[previous]]) * (previous >= 0)[:, None], directions @ directions.T
    (sizes, growth, focus), balance = history.column("layers", places).T, history.column("balance", places)
    return {
        "length": np.log(norms),
        "weight": np.log(history.weights[places]),
        "structure": np.log(history.compared["structure"][places].clip(min=0.02)),
        "balance": np.log(balance[:, 0]),
        "balance_cosine": balance[:, 1],
        "curvature": cosines(sketches - earlier, moved),
        "turning": cosines(directions - unit(earlier), moved),
        "progress": cosines(sketches, start - models[history.models[0]]),
        "accord": _mean(alike, pairs.peers),
        "nearby_accord": _mean(alike, pairs.near),
        "lasting_accord": _mean(alike, pairs.foreign),
        "likeness": _highest(alike, pairs.peers),
        "constancy": _mean(alike, pairs.own),
        "echo": _highest(alike, pairs.own & (2 * norms >= norms[:, None])),
        **{f"growth_{at}": growth[at] for at in range(3)},
        **{f"focus_{at}": focus[at] for at in range(3)},
        **{f"share_{at}": np.log(sizes[at] / norms) for at in (0, 2)},
    }


def _answers(history: History, pairs: _Pairs) -> Traits:
    """A row of the last layer moves toward the features of what its sender calls that class.

    Having more or less of a class moves its row along the mean feature, so that direction is judged apart.
    """
    places, models = pairs.places, history.profiles.rows["head"]
    heads = history.column("head", places)
    shape, heads = heads.shape, unit(_centred(heads).reshape(len(heads), -1))
    rows = heads.reshape(-1, shape[2])
    variances, axes = np.linalg.eigh(rows.T @ rows)
    common = axes[:, -1] * np.sign(axes[:, -1].sum())
    shifts = heads.reshape(shape) @ common
    white = unit(
        (rows @ (axes / np.sqrt(variances.clip(min=0) + 0.3 * variances.mean() + 1e-9))).reshape(len(heads), -1)
    )

    def specific(matrices: Vector) -> Vector:
        rest: Vector = matrices - (matrices @ common)[..., None] * common
        return rest

    own = unit(specific(heads.reshape(shape)).reshape(len(heads), -1)).reshape(shape)
    learned = models[history.models[-1]] - 0.7 * models[history.models[0]]
    others = (pairs.foreign / np.sqrt((~pairs.foreign).sum(axis=1))).astype(np.float32) @ white
    traits = {"shift": np.vecdot(shifts, shifts), "skew": (unit(shifts) ** 3).sum(axis=1)}
    for name, taught, known in [
        ("model", own, specific(_centred(models[history.starts[places]]))),
        ("last_model", own, specific(_centred(learned))),
        ("others", white.reshape(shape), others.reshape(shape)),
    ]:
        fit = taught @ unit(known).mT  # How far each class's row moves toward what is known as each class.
        kept = np.diagonal(fit, axis1=1, axis2=2)
        traits[f"{name}_agreement"] = kept.sum(axis=1) / shape[1] ** 0.5
        traits[f"{name}_swap"] = np.minimum(fit, -kept[:, None]).max(axis=(1, 2))
        traits[f"{name}_lift"] = kept.max(axis=1)
    return traits


def shifts_of(heads: Vector) -> Numbers:
    """Return how far each of these last layers moves the answers along the features that most of them share."""
    heads = _centred(heads)
    rows = unit(heads.reshape(len(heads), -1)).reshape(-1, heads.shape[2])
    common = np.linalg.eigh(rows.T @ rows)[1][:, -1]
    shifts: Numbers = np.linalg.norm((heads @ common).astype(np.float64), axis=1)
    return shifts


def _inputs(history: History, pairs: _Pairs) -> Traits:
    """A trigger is one input that honest updates seldom hold, and that comes back in an accomplice's."""
    mixes = history.column("inputs", pairs.places).astype(np.float32)
    count, depth, width = mixes.shape
    energies = np.einsum("ijk,ijk->ik", mixes, mixes) / depth
    reference = evenly(np.arange(count), _REFERENCE)
    rarity = np.log((energies + _RARE) / (np.quantile(energies[reference], 0.7, axis=0) + _RARE))
    rarest = rarity.T[rarity.argmax(axis=1)]  # How much each update uses each one's rarest input.
    novelty = np.vecdot(_whitened(sample := mixes[reference], sample), sample).sum(axis=1)
    white = _whitened(mixes, sample[novelty <= np.quantile(novelty, _ORDINARY)])
    variances, axes = np.linalg.eigh(white @ mixes.mT)
    filters, newest = ((axes[:, None, :, -1] @ rows)[:, 0] for rows in (white, mixes))
    alike = np.abs(filters @ newest.T) / np.sqrt(variances[:, -1] * variances[:, -1:])
    usual = np.square(sample[::3].reshape(-1, width) @ filters.T).reshape(-1, depth, count).sum(axis=1)
    products = mixes @ mixes.mT
    return {
        "rarity": rarity.max(axis=1),
        "shared_rarity": _highest(rarest, pairs.peers),
        "repeated_rarity": _highest(rarest, pairs.own),
        "lasting_rarity": _mean(rarest, pairs.own),
        "novelty": np.log(variances.sum(axis=1)),
        "concentration": np.log(variances[:, -1] / variances.sum(axis=1)),
        "prominence": np.log(variances[:, -1] ** 2 / np.median(usual, axis=0)),
        "shared_novelty": _highest(alike, pairs.peers),
        "foreign_novelty": _highest(alike, pairs.foreign),
        "repeated_novelty": _highest(alike, pairs.own),
        "coarseness": np.log(np.square(products).sum(axis=(1, 2)) / (depth * width) ** 2),
    }


def _whitened(mixes: Vector, reference: Vector) -> Vector:
    """Divide by the reference's second moments, block by block. Its values have a mean square of 1."""
    rows, usual = (part.reshape(-1, mixes.shape[2]) for part in (mixes, reference))
    white = np.empty_like(rows)
    for start, stop in pairwise(np.linspace(0, mixes.shape[2], 2 + (mixes.shape[2] - 1) // _BLOCK, dtype=int)):
        moments = usual[:, start:stop].T @ usual[:, start:stop] / len(usual)
        moments[np.diag_indices_from(moments)] += _DAMPING
        np.matmul(rows[:, start:stop], np.linalg.inv(moments), out=white[:, start:stop])
    return white.reshape(mixes.shape)


def _centred(heads: Vector) -> Vector:
    """What all answers share decides nothing."""
    centred: Vector = heads - heads.mean(axis=-2, keepdims=True) * (heads.shape[-2] > 1)
    return centred


def _mean(values: Vector, where: Mask) -> Numbers:
    mean: Numbers = values.sum(axis=1, where=where) / where.sum(axis=1)
    return mean


def _highest(values: Vector, where: Mask) -> Vector:
    highest: Vector = values.max(axis=1, where=where & np.isfinite(values), initial=-np.inf)
    return highest
