"""Reading trapped samples as the model's input."""

import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from flaudit.errors import InvalidInputError
from flaudit.model.arrayfiles import SUFFIXES, load_arrays
from flaudit.model.huggingface import check_installed
from flaudit.model.huggingface.rows import checked_rows, rows_of
from flaudit.model.parts import joined
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import NO_GRAPH, Input, Run

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

_COLOUR_NOISE = 2  # Levels by which lossy compression tints a grey image.
_MAX_PIXELS, _MAX_RATIO = 2**26, 32
TEXT_SUFFIXES = (".txt", ".json")
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".pgm", ".ppm")


def load_samples(path: Path, run: Run, base: str | None = None) -> AnyArray:
    """Return a file's input, or batch of inputs, with a batch axis.

    Args:
        path: An array file; an image, if the log states its preprocessing; or text, for a Hugging Face model.
        run: The log's run record. If it says nothing of the input, a first axis of length 1 is taken for the batch's.
        base: The base that the operator named, for a tokenizer or a chat template that the log lacks.

    Raises:
        InvalidInputError: The file is not an input of this model.
    """
    suffix, what, described = path.suffix.lower(), f"the sample {path}", run.pretrained
    if described is not None:
        check_installed()
    if suffix in TEXT_SUFFIXES:
        if described is None or not described.reads_text:
            cause = f" ({run.source[NO_GRAPH]})" if NO_GRAPH in run.source else ""
            raise InvalidInputError(
                f"{what} is text, and the log has no tokenizer{cause}; save the model's input as an array"
            )
        from flaudit.model.huggingface.samples import load_text

        return load_text(path, described, base)
    if suffix in IMAGE_SUFFIXES:
        return as_inputs(_load_image(path, run), run.input, what)
    if suffix not in SUFFIXES:
        raise InvalidInputError(f"{what} must be one of {', '.join((*SUFFIXES, *IMAGE_SUFFIXES, *TEXT_SUFFIXES))}")
    return inputs_among(load_arrays(path), run, what)


def inputs_among(arrays: Mapping[str, AnyArray], run: Run, what: str, expected: Input | None = None) -> AnyArray:
    """Return a file's arrays as a batch. None is left out: each must be an input of the model."""
    if run.pretrained is not None and run.pretrained.reads_text:
        return checked_rows(rows_of(arrays, run.pretrained, what), run.pretrained, what)
    if run.input is not None and run.input.parts:
        return joined(arrays, run.input.parts, what)
    if len(arrays) != 1:
        raise InvalidInputError(
            f"{what} must hold one array, but holds {len(arrays)}; "
            "if the model takes several, convert the run with such a file as --example"
        )
    return as_inputs(next(iter(arrays.values())), run.input or expected, what)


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


def _load_image(path: Path, run: Run) -> AnyArray:
    """Only the model's own processor resizes: ours could wipe out a trigger, and would guess at the deployment."""
    expected = run.input
    if expected is None or expected.preprocessing is None or expected.shape[:-2] not in ((1,), (3,)):
        raise InvalidInputError(f"the log states no preprocessing for images; save {path} as the model's input")
    if run.pretrained is not None:
        from flaudit.model.huggingface.photos import processed

        return processed(_pixels(path, None)[..., :3], run.pretrained)
    scaled = _pixels(path, expected.shape)[..., : expected.shape[0]].astype(np.float32) / 255
    return ((scaled - expected.preprocessing.mean) / expected.preprocessing.std).transpose(2, 0, 1)


def _pixels(path: Path, shape: tuple[int, ...] | None) -> AnyArray:
    """Return an upright image as RGBA, if it has the model's channels and size, or without those if it is a photo."""
    from PIL import Image, ImageOps  # Deferred: most samples are arrays.

    def refuse_if(problem: str | None) -> None:
        if problem:
            kind = f"{shape[2]}x{shape[1]} 8-bit {'grey' if shape[0] == 1 else 'RGB'}" if shape else "8-bit RGB"
            raise InvalidInputError(f"the sample {path} {problem}; save the {kind} image that the model received")

    with path.open("rb") as file:
        try:
            image = Image.open(file, formats=["PNG", "JPEG", "BMP", "TIFF", "WEBP", "PPM"])
            refuse_if(_header_problem(image, shape))
            pixels = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))
        except (OSError, SyntaxError, ValueError, TypeError, struct.error, Image.DecompressionBombError) as error:
            raise InvalidInputError(f"the sample {path} is damaged or not an image") from error
    refuse_if(_pixel_problem(pixels, shape or (3, *pixels.shape[:2])))
    return pixels


def _header_problem(image: "ImageFile", shape: tuple[int, ...] | None) -> str | None:
    if shape and sorted(image.size) != sorted(shape[1:]):  # Before decoding what may be enormous.
        return f"is {image.width}x{image.height}"
    if not shape and (image.width * image.height > _MAX_PIXELS or max(image.size) > _MAX_RATIO * min(image.size)):
        return f"is {image.width}x{image.height}, past the limit of {_MAX_PIXELS:,} pixels or of {_MAX_RATIO} to 1"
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
