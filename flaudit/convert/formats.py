"""Reading one checkpoint, whatever its name: a file, or a folder as Hugging Face saves it."""

import json
import re
import zipfile
from pathlib import Path

from flaudit.convert.contents import Checkpoint, checkpoint_in
from flaudit.convert.openfl import load_pbuf
from flaudit.convert.standins import standing_in
from flaudit.errors import InvalidInputError
from flaudit.model.arrayfiles import load_contents
from flaudit.roundlog.arrays import AnyArray
from flaudit.support.tables import read_text

_INDEX = ".index.json"
# In the order in which from_pretrained prefers them, then whatever else a folder may hold alone.
_IN_FOLDER = (
    *(f"{name}{index}" for name in ("*model.safetensors", "*model.bin") for index in ("", _INDEX)),
    *("*.safetensors", "*.pt", "*.pth", "*.ckpt", "*.npz", "*.keras", "*.h5", "*.onnx", "saved_model.pb", "*-of-*.bin"),
)
_SHARD = re.compile(r"-[0-9]{5}-of-(?!00001)[0-9]{5}\.\w+$")
_EXPORT = "flaudit runs PyTorch models: {}, and save that model's state_dict() with torch.save"
_KERAS = _EXPORT.format("copy the arrays from get_weights() into the same model in PyTorch")
_FOREIGN = {
    "keras": f"a Keras or TensorFlow model. {_KERAS}",
    "hdf5": f"an HDF5 file, as Keras saves its weights. {_KERAS}",
    "onnx": "an ONNX model. " + _EXPORT.format("use the model from which it was exported, or convert it (onnx2torch)"),
    "script": "a TorchScript program, which flaudit never runs. If you trust it, load it with torch.jit.load, "
    "and save its state_dict() with torch.save",
}


def load_checkpoint(path: Path, key: str | None = None) -> Checkpoint:
    """Return a checkpoint's state. No code in it is run.

    Args:
        path: A folder, an index of shards, or a file. A file's first bytes give its format, since names such as
            `model.pt.tar.epoch_3` do not.
        key: The entry that holds the state, or the prefix of its names, where there are several.
    """
    if path.is_dir():
        path = _file_in(path)
    if path.name.endswith(_INDEX):
        return Checkpoint(_joined_shards(path))
    if _is_shard(path):
        raise InvalidInputError(
            f"{path} is only one shard of a model; name the folder that holds all the shards and their {_INDEX} file"
        )
    return _load_file(path, key)


def _load_file(path: Path, key: str | None = None) -> Checkpoint:
    if path.suffix.lower() == ".pbuf":
        return checkpoint_in(path, load_pbuf(path), key)
    if (kind := _format_of(path)) in _FOREIGN:
        raise InvalidInputError(f"{path} is {_FOREIGN[kind]}")
    with standing_in():
        return checkpoint_in(path, load_contents(path, kind), key)


def _format_of(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(9)
    if head.startswith(b"PK\x03\x04"):
        try:
            with zipfile.ZipFile(path) as archive:
                members = {name.rpartition("/")[2] for name in archive.namelist()}
        except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
            raise InvalidInputError(f"{path} is cut short or damaged") from error
        if all(name.endswith(".npy") for name in members):
            return ".npz"
        if "data.pkl" in members:
            return "script" if "constants.pkl" in members else ".pt"
        return "keras" if "config.json" in members or path.suffix == ".keras" else ".pt"
    if head[4:] == b"\0\0\0\0{":
        return ".safetensors"
    if path.name == "saved_model.pb":
        return "keras"
    # An ONNX file has no signature, but starts with its first field, a version number.
    for start, kind in {b"\x80": ".pt", b"\x93NUMPY": ".npy", b"\x89HDF": "hdf5", b"\x08": "onnx"}.items():
        if head.startswith(start) or path.suffix.lower() == ".onnx" == f".{kind}":
            return kind
    hint = "; without a PyTorch persistor, NVFlare writes its own FOBS format" if "FL_global" in path.name else ""
    raise InvalidInputError(f"{path} is damaged, or not from torch.save, numpy.savez or safetensors{hint}")


def _file_in(folder: Path) -> Path:
    for pattern in _IN_FOLDER:
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) > 1 and not _SHARD.search(found[0].name):
            raise InvalidInputError(f"{folder} holds both {found[0].name} and {found[1].name}; name the file itself")
        if found:
            return found[0]
    inner = min(folder.glob("*/adapter_model.*"), default=None)  # peft gives a named adapter a folder of its own.
    hint = f"; for the adapter in it, end the template with /{inner.parent.name}" if inner else ""
    raise InvalidInputError(f"{folder} holds no checkpoint, such as model.safetensors or pytorch_model.bin{hint}")


def _shards_of(index: Path) -> dict[str, str]:
    """Return the name of each tensor's file."""
    try:
        return {name: shard + "" for name, shard in json.loads(read_text(index))["weight_map"].items()}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidInputError(f"{index} is damaged: it must hold a weight_map from tensors to files") from error


def _is_shard(path: Path) -> bool:
    indexes = (path.with_name(name + _INDEX) for name in ("model.safetensors", "pytorch_model.bin"))
    sets = ({*_shards_of(index).values()} for index in indexes if index.is_file())
    return bool(_SHARD.search(path.name)) or any({path.name} < shards for shards in sets)


def _joined_shards(index: Path) -> dict[str, AnyArray]:
    shards, parts = _shards_of(index), {}
    beside = {path.name for path in index.parent.iterdir() if path.is_file()}
    for shard in dict.fromkeys(shards.values()):
        if shard not in beside:
            raise InvalidInputError(f"{index} names the shard {shard!r}, which is not a file in the same folder")
        parts[shard] = _load_file(index.with_name(shard)).arrays
        listed = {name for name, holder in shards.items() if holder == shard}
        if odd := sorted(listed ^ parts[shard].keys()):
            raise InvalidInputError(f"{index} and its shard {shard!r} disagree about the tensor {odd[0]!r}")
    if not shards:
        raise InvalidInputError(f"{index} lists no tensors")
    return {name: parts[shard][name] for name, shard in shards.items()}
