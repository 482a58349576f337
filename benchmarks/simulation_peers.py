"""A federation without an attack, in other simulators at their best settings. `simulation_speed.py` runs this.

The data, the split, the starting model, each round's clients and the way to cut batches are flaudit's.
"""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from flaudit.aggregation import Aggregation
from flaudit.datasets import load_dataset
from flaudit.evaluation.performance import accuracy, spot_check
from flaudit.evaluation.tasks import task_of
from flaudit.simulation.models import build_model
from flaudit.simulation.partition import deal, sampling_order
from flaudit.simulation.randomness import stream
from flaudit.simulation.settings import Federation
from flaudit.support.cpus import usable_cpus

State = dict[str, torch.Tensor]


class Job:
    """What every peer trains."""

    def __init__(self, settings: Federation) -> None:
        dataset, self.recipe = load_dataset(settings.dataset, settings.data_dir), settings.training
        self.shards, self.test = deal(dataset, settings), spot_check(dataset, is_pretrained=bool(settings.base))
        self.rounds = [sampling_order(settings, 1 + at)[: settings.sampled] for at in range(self.recipe.rounds)]
        seed = int(stream(settings.seed, "model").integers(2**63))
        self.model = build_model(settings.architecture, dataset, seed, settings).to(memory_format=torch.channels_last)
        facts = {"aggregation": Aggregation(rule="mean"), "source": {}, "task": dataset.task, "class_names": None}
        self.task = task_of(dataset, settings.base and self.model.preamble(dataset, **facts).run)  # For its tokenizer.
        self.state = {name: tensor.detach() for name, tensor in self.model.tensors().items()}
        self._trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        self._rng = np.random.default_rng(0)

    def size(self, client: int) -> int:
        """Return how many examples a client has."""
        return len(self.shards[client].labels)

    def epoch(self, client: int) -> Iterator[list[torch.Tensor]]:
        """Yield the batches of one pass over a client's data."""
        for rows in self.model.epoch(self.shards[client], self.recipe.batch_size, self._rng):
            yield list(map(torch.from_numpy, self.task.encoded(self.shards[client].take(rows))))

    def loss(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return the mean loss on a batch."""
        return torch.nn.functional.cross_entropy(self.model(inputs), labels)

    def optimizer(self, *_: object, lr: float) -> torch.optim.Optimizer:
        """Return a client's fresh optimiser."""
        return (torch.optim.Adam if self.recipe.optimizer == "adam" else torch.optim.SGD)(self._trained, lr, fused=True)

    def load(self, state: State) -> None:
        """Take on a global model. A frozen base is not part of it."""
        for name, tensor in self.state.items():
            tensor.copy_(state[name])

    def train(self, start: State, client: int) -> State:
        """Return a client's model after its local epochs."""
        self.load(start)
        optimizer = self.optimizer(lr=self.recipe.lr)
        for _ in range(self.recipe.epochs):
            for batch in self.epoch(client):
                optimizer.zero_grad()
                self.loss(*batch).backward()
                optimizer.step()
        return {name: tensor.clone() for name, tensor in self.state.items()}

    @torch.no_grad()
    def accuracy(self) -> float:
        """Return the model's test accuracy."""
        self.model.eval()
        return accuracy(lambda inputs: self.model(torch.from_numpy(inputs)).numpy(), self.test, self.task)


def loop(job: Job) -> None:
    """Train one client after the other, each on all CPUs."""
    torch.set_num_threads(usable_cpus())
    state = {name: tensor.clone() for name, tensor in job.state.items()}
    for sampled in job.rounds:
        models = [job.train(state, client) for client in sampled]
        state = {name: sum(model[name] for model in models) / len(models) for name in state}
    job.load(state)


def flower(job: Job) -> None:
    """Run Flower's FedAvg and a ClientApp, with a process for each CPU in place of its simulation engine.

    That engine starts Ray, which contacts cloud metadata addresses. Leaving it out only saves Flower time.
    """
    os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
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

    class Grid:
        def get_node_ids(self) -> list[int]:
            return rounds[0]

        def send_and_receive(self, messages: list[Message], timeout: float) -> list[Message]:
            if not messages:
                return []
            rounds.pop(0)
            return pool.map(_reply, sorted(messages, key=lambda sent: -job.size(sent.metadata.dst_node_id)), 1)

    job.optimizer(lr=0)  # Its imports are then made once, not in each process.
    with multiprocessing.get_context("fork").Pool(usable_cpus()) as pool:
        result = FedAvg(fraction_evaluate=0).start(Grid(), ArrayRecord(job.state), num_rounds=len(rounds))
    job.load(result.arrays.to_torch_state_dict())


def pfl(job: Job) -> None:
    """Run pfl-research's FederatedAveraging, as two workers that talk over loopback."""
    central = torch.optim.SGD(job.model.parameters(), 1.0)
    if usable_cpus() > 1:
        meeting, rank = Path("meeting").resolve().as_uri(), int(os.fork() == 0)
        os.environ.update(TORCHELASTIC_RUN_ID="0", RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
        # By default, workers would meet at a port that is open on every interface.
        torch.distributed.init_process_group = partial(
            torch.distributed.init_process_group, init_method=meeting, rank=rank, world_size=2
        )
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.data import FederatedDataset
    from pfl.data.dataset import Dataset
    from pfl.hyperparam import NNTrainHyperParams
    from pfl.metrics import Metrics
    from pfl.model.pytorch import PyTorchModel

    def data_of(client: int) -> Dataset:
        data = Dataset([job.shards[client].labels])
        data.iter = lambda _: job.epoch(client)
        return data

    recipe, job.model.loss, job.model.metrics = job.recipe, job.loss, None
    model = PyTorchModel(job.model, job.optimizer, central)
    model.evaluate = lambda *_: Metrics()  # It would test every client of the first round, which the others do not.
    sizes = {client: job.size(client) for client in range(len(job.shards))}
    FederatedAveraging().run(
        NNAlgorithmParams(len(job.rounds), len(job.rounds), len(job.rounds[0]), None),
        SimulatedBackend(FederatedDataset(data_of, partial(next, chain(*job.rounds), 0), sizes), None),
        model,
        NNTrainHyperParams(
            local_num_epochs=recipe.epochs, local_learning_rate=recipe.lr, local_batch_size=recipe.batch_size
        ),
        send_metrics_to_platform=False,
    )
    if os.environ.get("RANK") == "1":
        sys.exit()


def run(peer: str, data_dir: str, **settings: object) -> None:
    """Train with one peer, and print the final test accuracy."""
    torch.set_num_threads(1)  # A fork of a process that has used torch's threads can hang.
    job = Job(Federation(data_dir=Path(data_dir), **settings))
    {"loop": loop, "flower": flower, "pfl": pfl}[peer](job)
    torch.set_num_threads(usable_cpus())
    print(f"accuracy is {job.accuracy():.1%}")
