import os
from pathlib import Path

import digits_task as task
import numpy as np
import torch
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from flaudit.record.flower import recorded

app = ServerApp()


@app.main()
def main(grid, context):
    folder, model = Path(os.environ["TASK_FOLDER"]), task.build()
    model.load_state_dict(torch.load(folder / context.run_config["start"]), strict=True)
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=task.SITES, min_available_nodes=task.SITES)
    inputs = np.load(folder / "input.npy")
    strategy = recorded(strategy, folder / "log", model=model, example=inputs)
    strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=context.run_config["rounds"])
