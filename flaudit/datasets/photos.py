"""Small photos in a tar archive, with a folder for each class."""

import io
import lzma
import tarfile
from pathlib import Path, PurePosixPath

import numpy as np
from numpy.typing import NDArray

from flaudit.datasets.dataset import Dataset, Examples
from flaudit.errors import InvalidInputError

_SIDE, _MAX_BYTES = 32, 2**16


def load_photos(train: Path, test: Path) -> Dataset:
    """Load two archives of 32x32 photos, with values from 0 to 1."""
    parts = [_photos(path) for path in (train, test)]
    names = sorted({name for _, folders in parts for name in folders})
    examples = [Examples(pixels, np.searchsorted(names, folders)) for pixels, folders in parts]
    return Dataset(examples[0], examples[1], tuple(names))


def _photos(path: Path) -> tuple[NDArray[np.float32], list[str]]:
    from PIL import Image  # Deferred: most data sets are arrays.

    photos, folders = [], []
    try:
        with tarfile.open(path) as archive:
            for entry in filter(tarfile.TarInfo.isfile, archive):
                raw = (archive.extractfile(entry) or io.BytesIO()).read(_MAX_BYTES)
                with Image.open(io.BytesIO(raw), formats=["JPEG", "PNG"]) as image:
                    if image.size != (_SIDE, _SIDE):
                        raise ValueError(f"{entry.name!r} has another size")
                    photos.append(np.asarray(image.convert("RGB")).transpose(2, 0, 1))
                folders.append(PurePosixPath(entry.name).parent.name)
        return np.stack(photos) / np.float32(255), folders
    except (tarfile.TarError, lzma.LZMAError, EOFError, OSError, ValueError, Image.DecompressionBombError) as error:
        raise InvalidInputError(f"{path} must be a tar archive of {_SIDE}x{_SIDE} photos: {error}") from error
