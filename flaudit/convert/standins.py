"""Reading the NumPy arrays and the settings that scripts pass to `torch.save`, without unpickling them.

NumPy's own constructors would believe whatever a file says about memory, so torch is given these in their place.
"""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from flaudit.roundlog.arrays import AnyArray

_SETTINGS = ("argparse.Namespace", "pathlib.PosixPath", "pathlib.WindowsPath")


class _Ignored:
    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


class _Type:
    def __init__(self, code: str, *_: object) -> None:
        self.code = code

    def __setstate__(self, state: Any) -> None:
        self.code = f"{state[1]}{self.code}"  # The byte order.

    def read(self, raw: bytes) -> AnyArray:
        return np.frombuffer(raw, np.dtype(self.code))  # This refuses a type that holds pointers.


class PickledArray:
    """Stands for an array."""

    values: AnyArray = np.empty(0)

    def __init__(self, *_: object) -> None: ...

    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, is_by_column, raw = state
        self.values = _Type.read(dtype, raw).reshape(shape, order="F" if is_by_column else "C")


def standing_in() -> AbstractContextManager[None]:
    """Return a context in which `torch.load` builds the stand-ins."""
    standins: dict[str, Any] = dict.fromkeys((*_SETTINGS, "numpy.ndarray"), _Ignored) | {"numpy.dtype": _Type}
    for module in ("numpy.core.multiarray", "numpy._core.multiarray"):
        standins |= {f"{module}._reconstruct": PickledArray, f"{module}.scalar": _scalar}
    return torch.serialization.safe_globals([(standin, name) for name, standin in standins.items()])


def _scalar(dtype: _Type, raw: bytes) -> object:
    return _Type.read(dtype, raw).item()
