"""The models that simulations train. `flaudit.simulation.catalogue` lists them."""

import torch

from flaudit.datasets import Dataset
from flaudit.errors import UsageError
from flaudit.model.huggingface import check_installed
from flaudit.simulation.catalogue import ARCHITECTURES, PRETRAINED, imported
from flaudit.simulation.models.model import Model
from flaudit.simulation.settings import Federation


def default_architecture(dataset: Dataset) -> str:
    """Return the model that suits the data."""
    if dataset.is_sessions:
        return "niser"
    if dataset.task == "segmentation":
        return "unet"
    return "cnn" if dataset.is_images and min(dataset.shape[1:]) >= 16 else "mlp"


def build_model(architecture: str, dataset: Dataset, seed: int, federation: Federation = Federation()) -> Model:
    """Return a freshly initialised model, or the federation's base."""
    if federation.base:
        check_installed()
    elif dataset.task == "generation":
        raise UsageError("generation needs --base, a language model on this machine")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            model: Model = imported(PRETRAINED if federation.base else ARCHITECTURES[architecture])(dataset, federation)
        except UsageError as error:
            chosen = "--base" if federation.base else f"--architecture {architecture}"
            raise UsageError(f"{chosen} {error}") from error
    return model.train()
