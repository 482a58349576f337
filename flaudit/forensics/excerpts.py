"""The coordinates on which a server rule that is not linear is replayed. Sketches cannot follow such a rule."""

import numpy as np
from numpy.typing import NDArray

from flaudit.roundlog import RoundLog
from flaudit.roundlog.replay import excerpt_stride

_SMALL_TENSOR = 1024
_KEPT_SHARE = 64


def excerpt_places(log: RoundLog) -> NDArray[np.int64]:
    """Return evenly spaced parameters, from a start that the digest picks, and all of each small tensor."""
    layout, stride = log.layout, excerpt_stride(log.layout.parameter_count)
    spans = (layout.spans[one.name] for one in layout.tensors if one.role == "parameter" and one.name in layout.spans)
    small = [np.arange(span.start, span.stop) for span in spans if span.stop - span.start <= _SMALL_TENSOR]
    spaced = np.arange(int(log.digest[-8:], 16) % stride, layout.parameter_count, stride)
    return np.unique(np.concatenate([spaced, *small]))


def kept_places(log: RoundLog) -> NDArray[np.int64]:
    """Return those that the scan keeps. Of a small model they would be much of the log, so there it keeps none."""
    server = log.run.aggregation
    places = excerpt_places(log) if server.can_replay and not server.is_linear else np.empty(0, np.int64)
    return places if _KEPT_SHARE * len(places) <= log.layout.parameter_count else places[:0]
