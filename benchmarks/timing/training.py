"""A server's loop without the training, which saves checkpoints or records: python -m timing.training HOW WIDTH DIR."""

import sys
from contextlib import closing
from pathlib import Path

import torch

from flaudit.record import Recorder
from timing.resnet import resnet18

ROUNDS, CLIENTS = 2, 5


def run(folder: Path, width: int, *, records: bool) -> None:
    """Write each round's replies and global model, with the recorder or with `torch.save`."""
    state = resnet18(width).state_dict()
    with closing(Recorder(folder / "log")) as recorder:
        if not records:
            torch.save(state, folder / "global_0.pt")
        for number in range(1, ROUNDS + 1):
            if records:
                recorder.begin_round(state)
            for client in range(CLIENTS):
                if records:
                    recorder.add_update(client, _shifted(state, client + 1), 1)
                else:
                    torch.save(_shifted(state, client + 1), folder / f"client_{number}_{client}.pt")
            state = _shifted(state, (CLIENTS + 1) / 2)
            if records:
                recorder.end_round(state)
            else:
                torch.save(state, folder / f"global_{number}.pt")


def _shifted(state: dict[str, torch.Tensor], steps: float) -> dict[str, torch.Tensor]:
    return {name: value + steps * 1e-3 if value.is_floating_point() else value for name, value in state.items()}


if __name__ == "__main__":
    run(Path(sys.argv[3]), int(sys.argv[2]), records=sys.argv[1] == "record")
