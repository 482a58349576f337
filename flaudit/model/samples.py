"""Reading trapped samples as the model's input."""

import re
import struct
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from flaudit.errors import InvalidInputError
from flaudit.model.arrayfiles import SUFFIXES, load_array
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Input

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_COLOUR_NOISE = 2  # Levels by which lossy compression tints a grey image.
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm")


def load_samples(path: Path, expected: Input | None) -> AnyArray:
    """Return a file's input, or batch of inputs, with a batch axis.

    Args:
        path: An array file or, if the log states its preprocessing, an image.
        expected: What the log says of one input. If it says nothing, a first axis of length 1
            is taken for the batch axis.

    Raises:
        InvalidInputError: The file is not an input of this model.
    """
    if path.suffix.lower() not in (*SUFFIXES, *IMAGE_SUFFIXES):
        raise InvalidInputError(f"the sample {path} must be one of {', '.join((*SUFFIXES, *IMAGE_SUFFIXES))}")
    values = _load_image(path, expected) if path.suffix.lower() in IMAGE_SUFFIXES else load_array(path)
    return as_inputs(values, expected, f"the sample {path}")


def as_inputs(values: AnyArray, expected: Input | None, what: str) -> AnyArray:
    """Return one input or a batch of them as a batch, or say why `what` is neither."""
    if not values.ndim or not values.size:
        raise InvalidInputError(f"{what} has shape {list(values.shape)}, which holds no input")
    is_integer = values.dtype.kind in "biu"
    if expected is None:
        expected = Input(shape=values.shape[values.shape[:1] == (1,) :], kind="tokens" if is_integer else "values")
    shape = expected.shape
    is_batch = values.shape[1:] == shape
    if not is_batch and values.shape != shape and (1, *values.shape) != shape:
        raise InvalidInputError(f"{what} has shape {list(values.shape)}, but the model takes {list(shape)}")
    if expected.kind == "tokens":
        if not is_integer or values.min() < 0 or values.max() >= (expected.vocabulary or 2**63):
            raise InvalidInputError(f"{what} must hold token ids that the model knows")
        return values.astype(np.int64).reshape(-1, *shape)
    if values.dtype == np.uint8 and len(shape) == 3:
        raise InvalidInputError(f"{what} holds 8-bit pixels; save the model's input as floats, or a PNG")
    with np.errstate(over="ignore"):
        batch = values.astype(np.float32).reshape(-1, *shape)
    if not np.isfinite(batch).all():
        raise InvalidInputError(f"{what} holds values that are not finite")
    return batch


def _load_image(path: Path, expected: Input | None) -> AnyArray:
    """Nothing is resized, blended or mixed: that could wipe out a trigger, and would guess what the deployment did."""
    from PIL import Image, ImageOps  # Deferred: most samples are arrays.

    if expected is None or expected.preprocessing is None or expected.shape[:-2] not in ((1,), (3,)):
        raise InvalidInputError(f"the log states no preprocessing for images; save {path} as the model's input")
    channels, height, width = expected.shape

    def refuse_if(problem: str | None) -> None:
        if problem:
            advice = (
                f"save the {width}x{height} 8-bit {'grey' if channels == 1 else 'RGB'} image that the model received"
            )
            raise InvalidInputError(f"the sample {path} {problem}; {advice}")

    with path.open("rb") as file:
        try:
            image = Image.open(file, formats=["PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM"])
            refuse_if(_header_problem(image, width, height))
            pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))
        except (OSError, SyntaxError, ValueError, TypeError, struct.error, Image.DecompressionBombError) as error:
            raise InvalidInputError(f"the sample {path} is damaged or not an image") from error
    refuse_if(_pixel_problem(pixels, expected.shape))
    scaled = pixels[..., :channels].astype(np.float32) / 255
    return ((scaled - expected.preprocessing.mean) / expected.preprocessing.std).transpose(2, 0, 1)


def _header_problem(image: "ImageFile", width: int, height: int) -> str | None:
    if sorted(image.size) != sorted((width, height)):  # Before decoding what may be enormous.
        return f"is {image.width}x{image.height}"
    # Pillow narrows deep colour to 8 bits as it decodes, so only its decoder's arguments tell.
    if image.mode[0] in "IF" or any(re.search(r";16[BLN]|'RGB', 65535", str(tile.args)) for tile in image.tile):
        return "has more than 8 bits a channel"
    if image.mode in ("CMYK", "LAB"):
        return f"is in {image.mode}, which programs turn into RGB in different ways"
    frames = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)  # A camera's further images are previews.
    return f"holds {frames} frames" if frames > 1 else None


def _pixel_problem(rgba: AnyArray, shape: tuple[int, ...]) -> str | None:
    if rgba.shape[:2] != shape[1:]:
        return f"is {rgba.shape[1]}x{rgba.shape[0]} when it is upright"
    if rgba[..., 3].min() < 255:
        return "has transparent pixels, and what lay behind them is unknown"
    is_coloured = np.ptp(rgba[..., :3], axis=2).max() > _COLOUR_NOISE
    return "is in colour, which programs turn into grey in different ways" if is_coloured and shape[0] == 1 else None
