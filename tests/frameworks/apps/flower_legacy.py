"""Run as `flower_legacy.py ADDRESS START ROUNDS` for the server, or with the address alone for all the clients."""

import sys
from concurrent.futures import ThreadPoolExecutor

import digits_task as task
import flwr
import numpy as np


class Site(flwr.client.NumPyClient):
    def __init__(self, site):
        self.site = site

    def fit(self, parameters, config):
        state, count = task.train(dict(zip(task.initial(), parameters, strict=True)), self.site, config["round"])
        return list(state.values()), count, {"site": self.site}


def serve(address, start, rounds):
    from flaudit.record.flower import recorded

    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=task.SITES,
        min_available_clients=task.SITES,
        on_fit_config_fn=lambda number: {"round": number},
        initial_parameters=flwr.common.ndarrays_to_parameters(list(np.load(start).values())),
    )
    strategy = recorded(strategy, "log", model=task.build(), example=np.load("input.npy"))
    flwr.server.start_server(server_address=address, config=flwr.server.ServerConfig(int(rounds)), strategy=strategy)


def join(site):
    flwr.client.start_client(server_address=sys.argv[1], client=Site(site).to_client(), insecure=True)


if len(sys.argv) > 2:
    serve(*sys.argv[1:])
else:
    list(ThreadPoolExecutor(task.SITES).map(join, range(task.SITES)))
