"""The paper's federation, without an attack, in other simulators. Prints the final test accuracy.

`simulation_speed.py` runs this. Data, split, starting model and each round's clients are flaudit's.
Untuned, the model and its loop are written as the frameworks' tutorials write them.
"""

import argparse
import multiprocessing
import os
import tempfile
from collections.abc import Iterable
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from flaudit.datasets import load_dataset
from flaudit.simulation.models import build_model
from flaudit.simulation.partition import deal
from flaudit.simulation.randomness import stream
from flaudit.simulation.settings import Federation

WORKERS = 2


class Job:
    """What every peer trains."""

    def __init__(self, data_dir: Path, rounds: int, device: str, *, is_tuned: bool) -> None:
        settings, dataset = Federation(), load_dataset("mnist", data_dir)
        self.recipe, self.is_tuned = settings.training, is_tuned
        parts = [dataset.test, *deal(dataset, settings)]
        self.test, *self.shards = ([torch.from_numpy(column).to(device) for column in part] for part in parts)
        self.rounds = [
            stream(settings.seed, "sampling", number).permutation(settings.clients)[: settings.sampled].tolist()
            for number in range(1, rounds + 1)
        ]
        self.model = build_model("cnn", dataset, int(stream(settings.seed, "model").integers(2**63))).to(device)
        if is_tuned:
            self.model.to(memory_format=torch.channels_last)
        else:
            for at in [at for at, layer in enumerate(self.model) if isinstance(layer, nn.MaxPool2d)]:
                self.model[at], self.model[at + 1] = self.model[at + 1], self.model[at]

    def size(self, client: int) -> int:
        """Return how many examples a client has."""
        return len(self.shards[client][1])

    def train(self, start: dict[str, torch.Tensor], client: int) -> dict[str, torch.Tensor]:
        """Return a client's model after its local epochs."""
        self.model.load_state_dict(start)
        optimizer = torch.optim.SGD(self.model.parameters(), self.recipe.lr)
        for _ in range(self.recipe.epochs):
            for inputs, labels in self._batches(*self.shards[client]):
                optimizer.zero_grad()
                nn.functional.cross_entropy(self.model(inputs), labels).backward()
                optimizer.step()
        return {name: tensor.clone() for name, tensor in self.model.state_dict().items()}

    @torch.no_grad()
    def accuracy(self) -> float:
        """Return the model's test accuracy."""
        inputs, labels = self.test
        return (torch.cat([self.model(batch) for batch in inputs.split(256)]).argmax(1) == labels).float().mean().item()

    def _batches(self, inputs: torch.Tensor, labels: torch.Tensor) -> Iterable:
        if not self.is_tuned:
            return DataLoader(TensorDataset(inputs, labels), self.recipe.batch_size, shuffle=True)
        order = torch.randperm(len(labels), device=labels.device)
        return ((inputs[rows], labels[rows]) for rows in order.split(self.recipe.batch_size))


def loop(job: Job) -> None:
    """Train one client after the other."""
    state = {name: tensor.clone() for name, tensor in job.model.state_dict().items()}
    for sampled in job.rounds:
        models = [job.train(state, client) for client in sampled]
        state = {name: torch.stack([model[name] for model in models]).mean(0) for name in state}
    job.model.load_state_dict(state)


def flower(job: Job) -> None:
    """Run Flower's FedAvg and a ClientApp, with calls or local processes in place of its simulation engine.

    That engine starts Ray, which contacts cloud metadata addresses. Leaving it out only saves Flower time.
    """
    from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp.strategy import FedAvg
    from flwr.supercore.task_identity import TaskIdentity

    TaskIdentity._run_id = TaskIdentity._node_id = TaskIdentity._task_id = 1
    app, rounds = ClientApp(), list(job.rounds)

    @app.train()
    def train(message: Message, context: Context) -> Message:
        trained = job.train(message.content["arrays"].to_torch_state_dict(), context.node_id)
        content = {"arrays": ArrayRecord(trained), "metrics": MetricRecord({"num-examples": 1})}  # Equal weights.
        return Message(RecordDict(content), reply_to=message)

    global _reply  # Where forked workers find it by name.

    def _reply(message: Message) -> Message:
        return app(message, Context(1, message.metadata.dst_node_id, {}, RecordDict(), {}))

    spread = partial(multiprocessing.get_context("fork").Pool(WORKERS).map, chunksize=1) if job.is_tuned else map

    class Grid:
        def get_node_ids(self) -> list[int]:
            return rounds[0]

        def send_and_receive(self, messages: list[Message], timeout: float) -> list[Message]:
            if not messages:
                return []
            rounds.pop(0)
            return list(spread(_reply, sorted(messages, key=lambda sent: -job.size(sent.metadata.dst_node_id))))

    result = FedAvg(fraction_evaluate=0).start(Grid(), ArrayRecord(job.model.state_dict()), num_rounds=len(rounds))
    job.model.load_state_dict(result.arrays.to_torch_state_dict())


def pfl(job: Job) -> None:
    """Run pfl-research's FederatedAveraging; tuned, as two workers that talk over loopback."""
    if job.is_tuned:
        meeting, rank = Path(tempfile.mkdtemp(dir=".")).resolve() / "meeting", int(os.fork() == 0)
        os.environ.update(TORCHELASTIC_RUN_ID="0", RANK=str(rank), WORLD_SIZE=str(WORKERS), GLOO_SOCKET_IFNAME="lo")
        # By default, workers would meet at a port that is open on every interface.
        torch.distributed.init_process_group = partial(
            torch.distributed.init_process_group, init_method=meeting.as_uri(), rank=rank, world_size=WORKERS
        )
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    def data_of(client: int) -> Dataset:
        order = torch.randperm(job.size(client))
        return Dataset([column[order] for column in job.shards[client]])

    module, recipe = job.model, job.recipe
    module.loss, module.metrics = lambda inputs, labels: nn.functional.cross_entropy(module(inputs), labels), None
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0))
    model.evaluate = lambda *_: Metrics()  # It would test every client of the first round, which the others do not.
    sizes = {client: job.size(client) for client in range(len(job.shards))}
    data = FederatedDataset(data_of, partial(next, chain(*job.rounds), 0), sizes)
    FederatedAveraging().run(
        NNAlgorithmParams(len(job.rounds), len(job.rounds), len(job.rounds[0]), None),
        SimulatedBackend(data, None),
        model,
        NNTrainHyperParams(
            local_num_epochs=recipe.epochs, local_learning_rate=recipe.lr, local_batch_size=recipe.batch_size
        ),
        send_metrics_to_platform=False,
    )


def main() -> None:
    """Train with one peer."""
    peers = {peer.__name__: peer for peer in (loop, flower, pfl)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--rounds", type=int, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tuned", action="store_true")
    options = parser.parse_args()
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
    if options.tuned and options.peer != "loop":
        torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    job = Job(options.data_dir, options.rounds, options.device, is_tuned=options.tuned)
    peers[options.peer](job)
    if os.environ.get("RANK", "0") == "0":
        print(f"accuracy is {job.accuracy():.1%}")


if __name__ == "__main__":
    main()
