"""Where a model runs. Importing this module does not load torch."""

import re
from typing import TYPE_CHECKING

from flaudit.errors import UsageError

if TYPE_CHECKING:
    import torch


def check_device(name: str) -> None:
    """Refuse a `--device` that is unknown or absent. Only a GPU's name loads torch."""
    if name == "cpu":
        return
    if not (named := re.fullmatch(r"cuda(?::(0|[1-9][0-9]?))?", name)):
        raise UsageError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    import torch

    if int(named[1] or 0) >= (count := torch.cuda.device_count()):
        cause = f"torch finds {count} GPUs" if torch.backends.cuda.is_built() else "this build of torch has no CUDA"
        raise UsageError(f"--device {name} is not available: {cause}")


def device_named(name: str) -> "torch.device":
    """Return the device for `--device`. A GPU is set to full float32 and to repeatable kernels, for the whole process.

    Raises:
        UsageError: The name is unknown, or there is no such GPU.
    """
    import torch

    check_device(name)
    if name == "cpu":
        return torch.device(name)
    # TensorFloat-32 keeps ten bits of a weight, and an update is often smaller than the last of them.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    return torch.device("cuda", torch.device(name).index or 0)
