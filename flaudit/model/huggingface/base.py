"""Finding a model's files on this machine. Nothing is ever downloaded."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from flaudit.errors import InsufficientEvidenceError, InvalidInputError
from flaudit.model.tensors import load_pt
from flaudit.roundlog.arrays import as_stored
from flaudit.support.cpus import usable_cpus
from flaudit.support.tables import read_text

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
TIMM = "timm_wrapper"
"""The type under which transformers runs the models of the library timm."""
_LIBRARY_FIELDS = {"architectures", "pretrained_cfg", "transformers_version"}
_MAX_JSON_BYTES = 16 * 2**20
_HASHED_VALUES = 2**15  # At a time, so that no 16-bit tensor is widened whole.
_HUB_NAME = re.compile(r"(?:\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_REVISION = re.compile(r"\w[\w.-]{0,95}", re.ASCII)


def find_base(name: str, revision: str | None = None, *, may_be_folder: bool = True) -> Path | None:
    """Return the folder of that name, or else that model's folder in the local Hugging Face cache."""
    from huggingface_hub import try_to_load_from_cache  # It reads only the disk.

    if may_be_folder and 0 < len(name.encode(errors="replace")) < 4096 and _holds_config(Path(name)):
        return Path(name).absolute()
    if not _HUB_NAME.fullmatch(name) or re.search(r"\.\.|--|[.-]($|/)|\.git$", name):
        return None
    revisions = [revision, None] if revision and _REVISION.fullmatch(revision) else [None]
    cached = (try_to_load_from_cache(name, CONFIG, revision=wanted) for wanted in revisions)
    return next((Path(path).parent for path in cached if isinstance(path, str)), None)


def require_base(given: str | None, name: str | None, revision: str | None = None) -> Path:
    """Return the folder of the base that the operator gave, or else of the one that the evidence names."""
    wanted = given or name
    if wanted and (folder := find_base(wanted, revision)):
        return folder
    if not wanted:
        raise InsufficientEvidenceError("the checkpoints need a base model, and name none; pass its folder as --base")
    advice = "pass the base's folder as --base"
    if _HUB_NAME.fullmatch(wanted) and not Path(wanted).exists():
        pinned = f" --revision {revision}" if wanted == name and revision and _REVISION.fullmatch(revision) else ""
        advice = f"flaudit never downloads one. If you trust the name, run `hf download {wanted}{pinned}`; or {advice}"
    raise InsufficientEvidenceError(
        f"the base model {wanted!r} is neither a folder with a {CONFIG} nor in the local Hugging Face cache; {advice}"
    )


def read_weights(folder: Path) -> dict[str, torch.Tensor]:
    """Return a saved model's tensors. Those in safetensors files are mapped, and take no memory until used."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        index = read_json(folder / f"{name}.index.json").get("weight_map")
        shards = {name} if (folder / name).is_file() or not isinstance(index, dict) else {*map(str, index.values())}
        paths = [folder / Path(shard).name for shard in sorted(shards)]
        if paths and all(path.is_file() for path in paths):
            return {key: tensor for path in paths for key, tensor in _read_shard(path).items()}
    raise InsufficientEvidenceError(
        f"the base in {folder} has no model.safetensors or pytorch_model.bin, or lacks a shard; fetch all of its files"
    )


def read_json(path: Path) -> dict[str, Any]:
    """Return the fields in a configuration file, or none if it is not there."""
    if not path.is_file():
        return {}
    try:
        fields = json.loads(read_text(path, _MAX_JSON_BYTES), parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is damaged or not JSON: {error}") from error
    if not isinstance(fields, dict):
        raise InvalidInputError(f"{path} must hold a JSON object")
    return fields


def read_config(folder: Path) -> dict[str, Any]:
    """Return a saved model's configuration. One that timm wrote states no model type."""
    fields = read_json(folder / CONFIG)
    return {"model_type": TIMM} | fields if "pretrained_cfg" in fields else fields


def model_config(folders: Iterable[Path]) -> dict[str, Any]:
    """Return the nearest configuration that a library wrote. A run's own settings often have the same name."""
    for folder in folders:
        with suppress(InvalidInputError):
            if "model_type" in (fields := read_config(folder)) and fields.keys() & _LIBRARY_FIELDS:
                return fields
    return {}


def first_with(name: str, folders: Iterable[Path | None]) -> Path | None:
    """Return the file of this name in the first folder that has one."""
    return next((folder / name for folder in folders if folder and (folder / name).is_file()), None)


def digests_of(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Return each tensor's SHA-256 as float32, which does not depend on the files that it came in."""
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    with ThreadPoolExecutor(usable_cpus()) as pool:
        digests = dict(zip(distinct, pool.map(_digest, distinct.values()), strict=True))
    return {name: digests[id(tensor)] for name, tensor in tensors.items()}


def _digest(tensor: torch.Tensor) -> str:
    digest = hashlib.sha256()
    for piece in tensor.detach().flatten().split(_HASHED_VALUES):
        digest.update(as_stored(piece.float().numpy()).data)
    return digest.hexdigest()


def _holds_config(folder: Path) -> bool:
    try:
        return (folder / CONFIG).is_file()
    except OSError:  # A name from another machine may be too long, or lead to a folder that is closed to us.
        return False


def _read_shard(path: Path) -> Mapping[str, torch.Tensor]:
    try:
        tensors = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else load_pt(path)
    except safetensors.SafetensorError as error:
        raise InvalidInputError(f"{path} is cut short or damaged: {error}") from error
    if not isinstance(tensors, Mapping) or not all(map(torch.is_tensor, tensors.values())):
        raise InvalidInputError(f"{path} must hold a state dict")
    return tensors
