"""Refusing inputs that are on another scale than those which the model was trained on.

A wrong scale moves the bulk of an input's values. A trigger moves a few of them, or all of them a little.
"""

from collections.abc import Iterator
from enum import StrEnum

import numpy as np

from flaudit.errors import InsufficientEvidenceError, InvalidInputError
from flaudit.model.input_moments import Trace, estimate_moments
from flaudit.model.network import Network
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Input

_CHECKED = 128  # Inputs of a batch.
_FEW = 3  # So many values of a sample may be anything.
_MIN_PIXELS = 48  # Fewer values can look like an image's by chance.
_ODD_REFERENCE = 0.1  # The share of clean inputs that may misfit.


class Mistake(StrEnum):
    """The likely cause of a misfit."""

    UNSURE = "it seems to be saved as 0 to 255, and the log does not show whether the model took such values"
    BYTES = "it seems to be saved as 0 to 255"
    LARGE = "its values are far too large, as if a scaling was left out"
    COLUMNS = "some of its columns seem not to be scaled"
    SMALL = "its values are far too small, as if they were scaled once too often"
    SIGNED = "it seems to be scaled to -1 to 1"
    NORMALISED = "it seems to be normalised once too often, or with another mean and deviation"
    PLAIN = "it seems to be saved as 0 to 1, without the normalisation"


@np.errstate(all="ignore")  # What is not finite passes every comparison here, and is reported elsewhere.
def check_scale(
    log: RoundLog, network: Network, inputs: AnyArray, what: str, released: int | None = None, *, is_clean: bool = False
) -> None:
    """Refuse a batch that does not fit what the log states or, failing that, what training left in the model.

    Args:
        log: The log.
        network: Its architecture.
        inputs: A batch from `as_inputs`. Tokens have no scale, and pass, as do several inputs that are joined.
        what: Names the batch in the message.
        released: The round whose model is asked; by default the last one that is stored.
        is_clean: Whether this is reference data, which may hold some odd inputs but no trigger.

    Raises:
        InvalidInputError: It names the likely cause.
        InsufficientEvidenceError: The batch looks like 0 to 255, and the log shows neither that this fits nor that it
            does not. Such a sample could accuse an innocent client as well as hide an attack.
    """
    if inputs.dtype.kind != "f" or network.parts:
        return
    inputs, few = inputs[:: 1 + (len(inputs) - 1) // _CHECKED], 0 if is_clean else _FEW
    released = log.checkpoints[-1] if released is None else released
    if stated := _stated_range(log, network, released):
        low, high, source = stated
        mistakes = [_against_range(values, low, high, few) for values in inputs]
        basis = f"{source} ({low.min():.3g} to {high.max():.3g})"
    else:
        mistakes, basis = list(_against_training(log, network, inputs, released, few)), "what the model was trained on"
    misfits = [(mistake, values) for mistake, values in zip(mistakes, inputs, strict=True) if mistake]
    if len(misfits) > (_ODD_REFERENCE * len(inputs) if is_clean else 0):
        mistake, values = min(misfits, key=lambda misfit: misfit[0] is Mistake.UNSURE)
        advice = "Save it exactly as the model received it or, if it already is, pass --trust-scale"
        if mistake is Mistake.UNSURE:
            raise InsufficientEvidenceError(f"{what} may be on the wrong scale: {mistake}. {advice}")
        raise InvalidInputError(
            f"{what} is not on the scale of the model's inputs: {mistake}. Its values, from {values.min():.3g} to "
            f"{values.max():.3g}, do not fit {basis}. {advice}"
        )


def _stated_range(log: RoundLog, network: Network, released: int) -> tuple[AnyArray, AnyArray, str] | None:
    described = log.run.input or Input(shape=())
    if scaling := described.preprocessing:
        mean, std = np.reshape(scaling.mean, (-1, 1, 1)), np.reshape(scaling.std, (-1, 1, 1))
        return -mean / std, (1 - mean) / std, "the log's preprocessing"
    if described.range is None:
        return None
    low, high = np.array(described.range.low), np.array(described.range.high)
    # An example may itself have lacked its scaling, and must not then turn real inputs away.
    ramp = np.resize(np.linspace(0, 1, 6), (1, *described.shape))
    mistake = next(_against_training(log, network, (low + (high - low) * ramp).astype(np.float32), released, _FEW))
    is_credible = mistake in (None, Mistake.SIGNED, Mistake.UNSURE)
    return (low, high, "the example that the log was written with") if is_credible else None


def _against_range(values: AnyArray, low: AnyArray, high: AnyArray, few: int) -> Mistake | None:
    beyond = np.where(high > low, np.maximum(low - values, values - high) / (high - low), 0)
    is_by_column = values.ndim == 1 and low.size > 1  # Such a range is four deviations wide, and no bound.
    if is_by_column:
        if _are_columns_far(values, beyond / 2, few):
            return _named(values, Mistake.COLUMNS)
    elif _is_bulk_outside(values, beyond) or (low.min() >= 0 and _is_signed_image(values, 0.15)):
        return _named(values, Mistake.NORMALISED if values.min() < low.min() else Mistake.LARGE)
    if _is_tiny(values, max(abs(low).max(), abs(high).max()) / 2):
        return Mistake.SMALL
    is_signed = low.mean() < -(0.45 if is_by_column else 0.05) * (high - low).mean()
    return Mistake.PLAIN if is_signed and _is_plain_image(values) else None


def _against_training(
    log: RoundLog, network: Network, inputs: AnyArray, released: int, few: int
) -> Iterator[Mistake | None]:
    weights, is_table = log.model(released), inputs.ndim == 2
    trace = Trace(network, weights, inputs)
    usual = estimate_moments(log, weights, trace)

    def is_untamed(at: int, values: AnyArray) -> bool:
        """Training on such inputs would have shrunk their logits. Shifted copies join it, since it may be a tie."""
        shifted = np.stack([np.roll(inputs[at], shift) for shift in range(0, inputs[at].size, 1 + values.size // 9)])
        spread = np.ptp(network.evaluate(weights, shifted).reshape(len(shifted), -1), axis=1).mean()
        gain = 0.75 if _is_bytes(values) else 5  # Models of raw tables often keep logits as large as their inputs.
        limit = max(50, gain * np.sqrt(np.mean(values.astype(float) ** 2)))
        return log.run.task != "regression" and bool(spread > limit)

    def unsigned_lead(at: int) -> float:
        """Weigh the sign of real inputs, and how much more this one resembles them when -1 to 1 becomes 0 to 1."""
        dense = Trace(network, weights, np.stack([inputs[at], (inputs[at] + 1) / 2])).dense
        if usual.direction is None or dense is None:
            return usual.sign / 3
        before, after = dense.inputs @ usual.direction / (np.linalg.norm(dense.inputs, axis=1) + 1e-30)
        return float(usual.sign / 3 + after - before)

    for at, values in enumerate(trace.first.inputs if trace.first else inputs):
        distance = abs(values) / (10 * np.fmax(usual.size, 0.5))
        is_foreground = (values != 0) & (values > values.min())  # The model itself may have shifted the zeros.
        is_far = _are_columns_far(values, distance, few) if is_table else _is_most(distance[is_foreground] > 1)
        # A normalised image that is dim also lies within -1 to 1, but its black is elsewhere.
        is_signed = values.min() < -0.95 and values.max() > 0 and _is_signed_image(values, 0.3)
        if is_far and (usual.is_size_known or is_untamed(at, values)):
            yield _named(inputs[at], Mistake.COLUMNS if is_table else Mistake.LARGE)
        elif is_far and _is_bytes(values):
            yield Mistake.UNSURE
        elif usual.is_size_known and _is_tiny(values, usual.size):
            yield Mistake.SMALL
        elif is_signed and unsigned_lead(at) > 0.2:
            yield Mistake.SIGNED
        else:
            yield Mistake.PLAIN if usual.sign < -0.5 and _is_plain_image(values) else None


def _is_most(flags: AnyArray) -> bool:
    return bool(flags.sum() > max(_FEW, 0.6 * flags.size))


def _is_bulk_outside(values: AnyArray, beyond: AnyArray) -> bool:
    """`beyond` is in widths of the range. No factor moves a zero, so the first count leaves those out."""
    return _is_most(beyond[values != 0] > 0.1) or bool(np.sum(beyond > 0.35) > max(_FEW, 0.3 * values.size))


def _are_columns_far(values: AnyArray, distance: AnyArray, few: int) -> bool:
    """A distance of 1 is about ten deviations. Heavy tails get there, but seldom ten times as far."""
    return bool(distance.max() > 10 and np.sum(distance > 1) > (few and max(few, np.count_nonzero(values) / 4)))


def _is_tiny(values: AnyArray, size: float) -> bool:
    """Skewed tables have rows far below their usual size, so there only scaled values against raw units count."""
    return bool((values.size >= _MIN_PIXELS or size > 10) and 0 < abs(values).max() < min(size / 50, 10))


def _is_signed_image(values: AnyArray, share: float) -> bool:
    """Tell an image on [-1, 1] from one on [0, 1] with a negative patch, which has few shades, or with mild noise."""
    negative = values[values < -0.1]
    is_in_bounds = values.size >= _MIN_PIXELS and -1 <= values.min() < -0.5 and values.max() <= 1
    return bool(is_in_bounds and negative.size > share * values.size and np.unique(negative).size > _FEW)


def _is_plain_image(values: AnyArray) -> bool:
    """Tell pixels / 255 from a bright image that was normalised: only they are often 0, or an even count of 255ths."""
    if values.size < _MIN_PIXELS or not 0 <= values.min() < values.max() <= 1:
        return False
    counts = (255 * values).round()
    is_8_bit = abs(255 * values - counts).max() < 0.01 and np.mean(counts % 2 == 0) > 0.25
    return bool(is_8_bit or np.mean(values == 0) > 0.1)


def _is_bytes(values: AnyArray) -> bool:
    return bool(values.size >= _MIN_PIXELS and values.min() >= 0 and 50 < values.max() <= 255)


def _named(values: AnyArray, otherwise: Mistake) -> Mistake:
    if _is_bytes(values):
        return Mistake.BYTES
    return Mistake.SIGNED if -1 <= values.min() < 0 and values.max() <= 1 else otherwise
