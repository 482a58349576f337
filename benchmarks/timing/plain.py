"""The rival: a plain script that loads each checkpoint of the large log, and computes the scan's scores.

python -m timing.plain LOG SAMPLE SCORES.npy

It checks digests, and uses the same blocks and as many reference updates, with torch on every CPU.
It leaves out what else flaudit does: the replay, the resemblance, the judgement and the findings.
"""

import hashlib
import json
import math
import sys

import h5py
import numpy as np
import torch
from torch import nn

from timing.resnet import resnet18

log, sample = h5py.File(sys.argv[1]), torch.from_numpy(np.load(sys.argv[2]))
model = resnet18().eval()
parameters = list(model.parameters())
tensors = parameters + [one for one in model.buffers() if one.is_floating_point()]
count = sum(one.numel() for one in parameters)
records = [json.loads(folder["round.json"][()].tobytes()) for folder in log["rounds"].values()]
places = [(record["round"], at) for record in records[1:] for at in range(len(record["participants"]))]


def load(number: int, member: str, declared: dict | None = None) -> torch.Tensor:
    """Read an array, and check it if its record is given."""
    values = log[f"rounds/{number:06}/{member}"][()]
    if declared and hashlib.sha256(values.data).hexdigest() != declared["sha256"]:
        sys.exit(f"round {number}'s {member} was altered")
    return torch.from_numpy(values)


def log_odds(weights: torch.Tensor) -> torch.Tensor:
    """Return the label's log-odds."""
    nn.utils.vector_to_parameters(weights, tensors)
    logits = model(sample)[0]
    return logits[label] - torch.cat([logits[:label], logits[label + 1 :]]).logsumexp(0)


def blocks(vector: torch.Tensor) -> list[torch.Tensor]:
    """Return views of each matrix's columns, at most 590 together."""
    pieces = zip(vector[:count].split([one.numel() for one in parameters]), parameters, strict=True)
    matrices = [piece.view(len(one), -1) for piece, one in pieces if one.ndim > 1]
    return [block for matrix in matrices for block in matrix.chunk(math.ceil(matrix.shape[1] / 590), dim=1)]


nn.utils.vector_to_parameters(load(records[-1]["round"], "model"), tensors)
label = int(model(sample).argmax())
ends = (log_odds(load(number, "model")) for number in (len(records) - 1, 3 * (len(records) - 1) // 4))
gradient = sum(nn.utils.parameters_to_vector(torch.autograd.grad(end, parameters)) for end in ends) / 2
with torch.no_grad():
    timeline = [log_odds(load(record["round"], "model", record["model"])) for record in records]

sent = (load(number, f"update-{at}", records[number]["participants"][at]["update"]) for number, at in places)
effects = torch.stack([gradient @ update[:count] for update in sent])
honest = effects.argsort()[: int(0.6 * len(places))].sort().values
moments = [torch.zeros(block.shape[1], block.shape[1]) for block in blocks(gradient)]
activities = [torch.zeros(len(block)) for block in blocks(gradient)]
for turn, chosen in enumerate(honest[torch.linspace(0, len(honest) - 1, 32).long()]):
    update = load(places[chosen][0], f"update-{places[chosen][1]}")
    for block, moment, activity in zip(blocks(update), moments, activities, strict=True):
        block.div_(block.norm())
        stride = math.ceil(len(block) / 64)
        moment.addmm_(block[turn % stride :: stride].T, block[turn % stride :: stride])
        activity += block.norm(dim=1).square()
direction = torch.zeros(count)
for whole, part, moment, activity in zip(blocks(gradient), blocks(direction), moments, activities, strict=True):
    factor = torch.linalg.cholesky(moment / (0.05 * moment.diagonal().mean()) + torch.eye(len(moment)))
    idleness = 1 / (1 + (activity / (0.05 * activity.mean())).square())
    part.copy_(torch.cholesky_solve(whole.T, factor).T.lerp(whole, idleness[:, None]) / 0.05)

influences = [direction.numpy() @ load(number, f"update-{at}")[:count].numpy() for number, at in places]
np.save(sys.argv[3], influences)
