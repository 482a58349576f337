"""The models that simulations train. `flaudit.simulation.catalogue` lists them."""

import torch

from flaudit.datasets import Dataset
from flaudit.errors import UsageError
from flaudit.simulation.catalogue import ARCHITECTURES, imported
from flaudit.simulation.models.model import Model
from flaudit.simulation.settings import Federation


def default_architecture(dataset: Dataset) -> str:
    """Return the model that suits the data."""
    if dataset.is_sessions:
        return "niser"
    return "cnn" if dataset.is_images and min(dataset.shape[1:]) >= 16 else "mlp"


def build_model(architecture: str, dataset: Dataset, seed: int, federation: Federation = Federation()) -> Model:
    """Return a freshly initialised model."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            model: Model = imported(ARCHITECTURES[architecture])(dataset, federation)
        except UsageError as error:
            raise UsageError(f"--architecture {architecture} {error}") from error
    return model.train()
