"""The operator's clean data, which nothing requires."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from flaudit.behaviour.probe import Probe
from flaudit.errors import InvalidInputError
from flaudit.model.arrayfiles import load_arrays
from flaudit.model.network import Network
from flaudit.model.samples import inputs_among
from flaudit.model.scale import check_scale
from flaudit.model.tensors import for_analysis
from flaudit.roundlog import RoundLog
from flaudit.roundlog.arrays import AnyArray
from flaudit.roundlog.schema import Input

MIN_INPUTS, MAX_INPUTS = 20, 4000
MAX_CONTROLS = 40


class ReferenceData(NamedTuple):
    """Clean inputs in a fixed random order, with their labels if the operator has them."""

    inputs: torch.Tensor
    labels: torch.Tensor | None

    def controls(self, probe: Probe) -> AnyArray:
        """Return the inputs that the released model gets wrong or, without labels, is least sure of.

        Those that get a label under inquiry are left out, since an attack may have caused them.
        """
        logits = torch.from_numpy(probe.network.evaluate(probe.released.numpy(), self.inputs.numpy()))
        confidences, answers = logits.softmax(dim=1).max(dim=1)
        order = confidences.argsort(stable=True) if self.labels is None else (answers != self.labels).nonzero()[:, 0]
        is_related = torch.isin(answers[order], probe.classification.labels)
        return self.inputs[order[~is_related][:MAX_CONTROLS]].numpy()


def load_reference(
    path: Path, log: RoundLog, network: Network, task: str, example: torch.Tensor, released: int, trusts_scale: bool
) -> ReferenceData:
    """Load inputs like the example, as `x` or under their own names, and optionally their classes as `y` or `labels`.

    At most `MAX_INPUTS` are used.
    """
    found = {"y" if name == "labels" else name: values for name, values in load_arrays(path).items()}
    arrays = {name.lower(): values for name, values in found.items()}
    has_names = log.run.pretrained is not None or bool(network.parts)
    if len(arrays) != 1 and "x" not in arrays and not has_names:
        raise InvalidInputError(f"{path} must hold one array of inputs, or arrays named x and y")
    kind = "values" if example.is_floating_point() else "tokens"
    expected = Input(shape=tuple(example.shape[1:]), kind=kind)
    named = {name: values for name, values in found.items() if name.lower() != "y" or len(found) == 1}
    named = {"x": arrays["x"]} if "x" in arrays and not has_names else named
    inputs = inputs_among(named, log.run, f"the reference data {path}", expected)
    if len(inputs) < MIN_INPUTS:
        raise InvalidInputError(
            f"the reference data {path} holds {len(inputs)} inputs; at least {MIN_INPUTS} are needed"
        )
    if not trusts_scale:
        check_scale(log, network, inputs, f"the reference data {path}", released, is_clean=True)
    order = np.random.default_rng(0).permutation(len(inputs))[:MAX_INPUTS]
    labels = arrays["y"].reshape(-1) if len(arrays) > 1 and "y" in arrays and task == "classification" else None
    chosen = for_analysis(inputs[order])
    if task == "generation":  # Replies differ in length, so each text is read as a prompt.
        return ReferenceData(chosen * torch.tensor([[1], [0]]), None)
    if labels is None:
        return ReferenceData(chosen, None)
    classes = network.evaluate(log.model(released), inputs[:1]).shape[1]
    if len(labels) != len(inputs) or not np.isin(labels, np.arange(classes)).all():
        raise InvalidInputError(f"{path}: y must hold one class number from 0 to {classes - 1} for each input")
    return ReferenceData(chosen, for_analysis(labels[order].astype(np.int64)))
