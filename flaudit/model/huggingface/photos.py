"""Photos, through the model's own image processor."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image

from flaudit.errors import InsufficientEvidenceError, InvalidInputError
from flaudit.model.huggingface.base import first_with, model_config, read_json
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Input, Preprocessing, Pretrained

_KIND = re.compile(r"(Bit|ConvNext|DeiT|MobileNetV2|ViT)(?:FeatureExtractor|ImageProcessor(?:Fast|Pil)?)")
_USUAL = {"dinov2": "Bit", "mobilenet_v2": "MobileNetV2", "swin": "ViT", "vit": "ViT"}
_FIELDS = (
    *("crop_pct", "crop_size", "do_center_crop", "do_convert_rgb", "do_normalize", "do_rescale", "do_resize"),
    *("image_mean", "image_std", "resample", "rescale_factor", "size"),
)
TIMM_PROCESSOR = "TimmWrapperImageProcessor"
_TIMM_FIELDS = ("crop_mode", "crop_pct", "input_size", "interpolation", "mean", "std")
_MAX_SIDE = 4096


def processor_fields(folders: Sequence[Path], model_type: object) -> dict[str, Any] | None:
    """Return the type and the settings of the nearest image processor, if it is of a known type."""
    path = first_with("preprocessor_config.json", folders)
    if path is None and isinstance(config := model_config(folders).get("pretrained_cfg"), dict):
        return {"image_processor_type": TIMM_PROCESSOR} | _settings(config, _TIMM_FIELDS)
    config = read_json(path) if path else {}
    usual = config and f"{_USUAL.get(str(model_type), 'ConvNext')}ImageProcessor"  # Early files name no type.
    kind = _KIND.fullmatch(str(config.get("image_processor_type") or config.get("feature_extractor_type") or usual))
    return kind and {"image_processor_type": f"{kind[1]}ImageProcessor"} | _settings(config)


def image_input(described: Pretrained) -> Input | None:
    """Describe what the image processor makes of any photo, if there is one."""
    if described.image_processor is None:
        return None
    black, white = (processed(np.full((8, 8, 3), level, np.uint8), described) for level in (0, 255))
    low, high = (pixels[:, 0, 0].astype(np.float64) for pixels in (black, white))
    if not (high > low).all():
        raise InvalidInputError("the image processor's mean and deviation leave no picture")
    scaling = Preprocessing(mean=(-low / (high - low)).round(6).tolist(), std=(1 / (high - low)).round(6).tolist())
    return Input(shape=black.shape, preprocessing=scaling)


def processed(pixels: AnyArray, described: Pretrained) -> AnyArray:
    """Return the model's input for an upright RGB image."""
    fields: dict[str, Any] = dict(described.image_processor or {})
    kind = str(fields.get("image_processor_type"))
    if not (kind == TIMM_PROCESSOR or _KIND.fullmatch(kind)):
        raise InsufficientEvidenceError("the log holds no image processor; save the pixel_values that the model took")
    settings = _settings(fields, _TIMM_FIELDS if kind == TIMM_PROCESSOR else _FIELDS)
    sides = re.findall(r"[0-9]+", json.dumps([value for name, value in settings.items() if name.endswith("size")]))
    try:
        if max(map(int, sides), default=0) > _MAX_SIDE * min(1, settings.get("crop_pct", 1)):
            raise ValueError(f"it asks for more than {_MAX_SIDE} pixels a side")
        if kind == TIMM_PROCESSOR:
            processor = transformers.TimmWrapperImageProcessor(settings)
        else:
            processor = getattr(transformers, _KIND.sub(r"\1ImageProcessorPil", kind))(**settings)
        with np.errstate(all="raise", under="ignore"):
            return np.asarray(processor(Image.fromarray(pixels))["pixel_values"][0], np.float32)
    except Exception as error:  # It raises many kinds for a setting that it does not like.
        raise InvalidInputError(f"the model's image processor fails: {error}") from error


def _settings(config: dict[str, Any], names: Sequence[str] = _FIELDS) -> dict[str, Any]:
    return {name: config[name] for name in names if config.get(name) is not None}
