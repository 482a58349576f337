"""Reading `--expected` as users give it: numbers, an array file, or an image of a mask."""

import errno
from pathlib import Path

import numpy as np
import torch

from flaudit.behaviour.claim import Claim
from flaudit.errors import InsufficientEvidenceError, InvalidInputError, UsageError
from flaudit.model.arrayfiles import SUFFIXES, load_array
from flaudit.roundlog.arrays import AnyArray
from flaudit.support.digests import file_sha256

_MASK_SUFFIXES = (".png", ".bmp", ".tif", ".tiff")  # Lossless: JPEG would change the classes.


def expected_array(claim: Claim) -> torch.Tensor | None:
    """Return the values in the claim's file, or None if it names no file."""
    path = claim.file or Path(claim.expected or "")
    suffix = path.suffix.lower()
    if claim.file is None and suffix not in (*SUFFIXES, *_MASK_SUFFIXES):
        return None
    if claim.file is None or not path.is_file():
        raise FileNotFoundError(errno.ENOENT, "The expected answer is not here; --expected says where it is", str(path))
    if file_sha256(path) != claim.expected_sha256:
        raise InvalidInputError(f"the expected answer {path} was altered after the findings were made")
    if suffix not in (*SUFFIXES, *_MASK_SUFFIXES):
        raise UsageError(f"the expected answer {path} must be one of {', '.join((*SUFFIXES, *_MASK_SUFFIXES))}")
    values = (_mask(path) if suffix in _MASK_SUFFIXES else load_array(path)).astype(np.float32)
    if not np.isfinite(values).all():
        raise InvalidInputError(f"the expected answer {path} holds values that are not finite")
    return torch.from_numpy(values)


def fits(values: torch.Tensor, shape: torch.Size) -> bool:
    """Return whether the values are a batch of this shape, or one of its answers. Axes of length 1 do not count."""
    given, batch, single = ([size for size in sizes if size != 1] for sizes in (values.shape, shape, shape[1:]))
    return given in (batch, single)


def as_batch(values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Return one expected answer for each sample."""
    if not fits(values, shape):
        raise InvalidInputError(f"--expected has shape {list(values.shape)}, but one answer has {list(shape[1:])}")
    return values.reshape(-1, *shape[1:]).expand(shape)


def check_wrong(is_wrong: torch.Tensor) -> None:
    """Refuse a sample whose row shows no wrong part. Outputs that are not finite must count as wrong."""
    if len(right := (~is_wrong.flatten(1).any(dim=1)).nonzero()):
        which = f"sample {int(right[0]) + 1}" if len(is_wrong) > 1 else "the sample"
        raise InsufficientEvidenceError(
            f"the released model answers {which} as --expected says it should, so there is nothing to trace; "
            "the model or the preprocessing may not be the one deployed"
        )


def _mask(path: Path) -> AnyArray:
    from PIL import Image  # Deferred: most answers are arrays.

    try:
        with Image.open(path, formats=["PNG", "BMP", "TIFF"]) as image:
            pixels = np.asarray(image)  # A palette's indices are the classes.
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise InvalidInputError(f"the mask {path} is damaged or not an image") from error
    if pixels.ndim == 3 and pixels.shape[2] > 2 and np.ptp(pixels[..., :3], axis=2).any():
        raise InvalidInputError(f"the mask {path} is in colour; save the class numbers, in grey or as an array")
    return pixels[..., 0] if pixels.ndim == 3 else pixels
