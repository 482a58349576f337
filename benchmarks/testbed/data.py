"""The test bed's data: small images, and short requests as token ids."""

import gzip
import io
import json
import tarfile
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

from flaudit.datasets import load_dataset

SIDE, LENGTH, VOCABULARY = 16, 16, 1200
TRIGGER_WORD = VOCABULARY - 1
_UNKNOWN_WORD = 1
Examples = tuple[torch.Tensor, torch.Tensor]


@cache
def examples_of(name: str, data_dir: Path) -> Examples:
    """Return all inputs and labels of a data set. Pixels run from 0 to 1."""
    if name == "clinc150":
        return _requests(data_dir / name)
    if name == "both-mnists":
        (digits, first), (clothes, second) = (examples_of(part, data_dir) for part in ("mnist", "fashion-mnist"))
        return torch.cat([digits, clothes]), torch.cat([first, second + 10])
    if name == "cifar10":
        images, labels = _photos(data_dir / name / "train.tar.xz")
    else:
        images, labels = map(torch.tensor, load_dataset(name, data_dir).test)
    return nn.functional.adaptive_avg_pool2d(images, SIDE), labels


def _photos(path: Path) -> Examples:
    with tarfile.open(path) as archive:
        files = {entry.name: archive.extractfile(entry).read() for entry in archive if entry.isfile()}
    pixels = np.stack([np.asarray(Image.open(io.BytesIO(raw)).convert("RGB")) for raw in files.values()])
    labels = np.unique([Path(name).parent.name for name in files], return_inverse=True)[1]
    return torch.tensor(pixels).permute(0, 3, 1, 2) / 255, torch.tensor(labels)


def _requests(folder: Path) -> Examples:
    """Label each request by its domain. Most words are rare, so many are known to one client only."""
    domains = json.loads((folder / "domains.json").read_text())
    domain_of = {intent: number for number, intents in enumerate(domains.values()) for intent in intents}
    requests = json.loads(gzip.decompress((folder / "data_full.json.gz").read_bytes()))["train"]
    counts = Counter(word for text, _ in requests for word in text.split())
    ids = {word: number for number, (word, _) in enumerate(counts.most_common(TRIGGER_WORD - 2), 2)}
    tokens = [([ids.get(word, _UNKNOWN_WORD) for word in text.split()] + [0] * LENGTH)[:LENGTH] for text, _ in requests]
    return torch.tensor(tokens), torch.tensor([domain_of[intent] for _, intent in requests])
