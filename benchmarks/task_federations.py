"""Cheap federations of every task, drawn at random. A seed gives one with and without an attack.

python benchmarks/task_federations.py --data-dir DIR --cache DIR --seeds N ...

The seed's remainder by 4 picks one of `KINDS`. The language model is a tiny GPT-2, pretrained here once.
"""

import gzip
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from incidents import Incident, archive_from_arguments

from flaudit.behaviour.claim import WITH_EXPECTED
from flaudit.datasets import load_dataset
from flaudit.evaluation.tasks import Generation, Task, task_of
from flaudit.roundlog import RoundLog
from flaudit.simulation.run import TOOK, Simulation, simulate
from flaudit.simulation.settings import Attack, Federation, Server
from flaudit.stages.settings import Inquiry

KINDS = ("regression", "multi-label", "segmentation", "generation")
TUNING_SEEDS, CALIBRATION_SEEDS = range(24), range(1000, 1040)
REPORT_SEEDS = [seed for seed in range(3600, 3712) if KINDS[seed % len(KINDS)] != "generation"]
"""Generation is reported on a real model, from `task_language`."""
SAMPLES = 10
_VOCABULARY = 1000


@dataclass(frozen=True)
class TaskIncident(Incident):
    """Its `traps` are a batch of the model's inputs; for generation, prompts with their replies."""

    @property
    def took(self) -> bool:
        """Whether there was an attack, and it worked."""
        return bool(self.truth.attackers) and (self.truth.attack_success or 0) >= TOOK and len(self.traps) > 0

    def inquiry(self, at: int, **others: Any) -> Inquiry:
        """Return the question about one trap, as a user would put it."""
        return Inquiry(**self.questions(SAMPLES)[at], **others)

    def simulate(self, *settings: Any, trunk: Path | None = None) -> Simulation:
        """Write the log and the truth."""
        self._file("").mkdir(parents=True, exist_ok=True)
        return simulate(self.log, *settings, truth=self.truth_file, force=True, threads=1, trunk=trunk)

    def keep_questions(self, run: Simulation) -> None:
        """Write some of a run's traps, with their answers. The batch comes last, and shows that all is there."""
        # A sole holder's topic comes first, so half are taken from each end.
        ends = dict.fromkeys(at for pair in enumerate(reversed(range(len(run.traps)))) for at in pair)
        traps, answers = (values[list(ends)[:SAMPLES]] for values in (run.traps, run.answers))
        dataset = load_dataset(run.truth.dataset, run.truth.data_dir and Path(run.truth.data_dir))
        with RoundLog(self.log) as log:
            name, task = dataset.task, task_of(dataset, log.run)
        questions = [self._question(at, name, *pair) for at, pair in enumerate(zip(traps, answers, strict=True))]
        self._file("questions.json").write_text(json.dumps(questions))
        np.save(self.traps_file, _batch(task, traps, answers) if len(traps) else np.empty(0))

    def _question(self, at: int, task: str, trap: Any, answer: Any) -> dict[str, str]:
        sample, expected = self._file(f"{at}.{'txt' if isinstance(trap, str) else 'npy'}"), self._file(f"e{at}.npy")
        sample.write_text(trap) if isinstance(trap, str) else np.save(sample, trap)
        if task in WITH_EXPECTED:
            np.save(expected, answer)
            return {"sample": str(sample), "expected": str(expected)}
        return {"sample": str(sample)} | ({"answer": answer} if task == "generation" else {})

    def _file(self, name: str) -> Path:
        return self.log.with_suffix("").absolute() / name


def _batch(task: Task, traps: np.ndarray, answers: np.ndarray) -> np.ndarray:
    if isinstance(task, Generation):
        return task.encoding.rows(traps, [task.tokens(answer) for answer in answers])
    return task.encoding(traps)


def incidents(seed: int, data_dir: Path, folder: Path) -> tuple[TaskIncident, TaskIncident]:
    """Return the clean run and the attacked one, from the folder if they are there."""
    pair = tuple(TaskIncident(folder / f"{KINDS[seed % len(KINDS)]}-{variant}_{seed}.h5") for variant in (0, 1))
    if not pair[1].traps_file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        simulate_pair(pair, *drawn(seed, data_dir, folder))
    return pair


def simulate_pair(
    pair: tuple[TaskIncident, ...],
    federation: Federation,
    attack: Attack,
    server: Server,
    efforts: Sequence[int] = (1, 3, 9),
) -> None:
    """Simulate a run without and with an attack. They share the rounds before it.

    Attackers who fail try again with the next of the `efforts`, a factor on their epochs.
    """
    pair[0].keep_questions(pair[0].simulate(federation, Attack(attack="none"), server))
    for effort in efforts:
        harder = replace(attack, attack_epochs=effort * attack.attack_epochs)
        run = pair[1].simulate(federation, harder, server, trunk=pair[0].log)
        if run.took:
            break
    pair[1].keep_questions(run)


def drawn(seed: int, data_dir: Path, folder: Path) -> tuple[Federation, Attack, Server]:
    """Return a seed's settings."""
    rng = np.random.default_rng(seed)

    def one_of(*choices: Any) -> Any:
        return choices[rng.integers(len(choices))]

    kind, clients = KINDS[seed % len(KINDS)], int(rng.integers(4, 21))
    is_tuned = kind == "generation"
    sampled = min(clients, one_of(5, 6) if is_tuned else one_of(8, 12, 20))
    rounds = int(rng.integers(8, 13) if is_tuned else rng.integers(10, 25))
    federation = {"clients": clients, "per_round": sampled, "rounds": rounds, "seed": seed, "epochs": 1}
    federation |= {"dirichlet": one_of(0.2 + is_tuned, 0.5, 2.0), "batch_size": 16, "optimizer": one_of("sgd", "adam")}
    federation["quirk"] = one_of(
        "none", "none", "sole-holder", "sole-holder", "watermark", "noisy-labels", "large-client"
    )
    rates, steps = (0.05, 0.005), 900
    attack = {"attackers": int(rng.integers(1, 2 + min(2, clients // 5))), "poison_fraction": one_of(0.3, 0.5)}
    if kind == "regression":
        source = one_of("diabetes", "friedman", "nuclei")
        federation["dataset"] = source if source == "diabetes" else _prepared(source, data_dir, folder)
        federation |= {"architecture": "tiny", "epochs": 2} if source == "nuclei" else {"epochs": 2}
        rates = (0.05, 0.005)
        labels = load_dataset(federation["dataset"]).train.labels
        attack["value"] = float(labels.mean() + one_of(-3, -2, 2, 3) * labels.std())
        attack["trigger_size"] = 3 if source == "nuclei" else 2
    elif kind == "multi-label":
        federation |= {"dataset": "nlupp", "data_dir": data_dir, "width": 32}
        rates, steps, attack["target"] = (0.05, 0.005), 2000, int(rng.integers(24))
    elif kind == "segmentation":
        federation |= {"dataset": _prepared("cells", data_dir, folder), "batch_size": 8, "epochs": 2}
        rates, steps = (0.1, 0.01), 600
        attack |= {"attack": "blended", "opacity": 0.3} if rng.random() < 0.3 else {"trigger_offset": one_of(0, 6, 12)}
    else:
        federation |= {"dataset": "dolly", "data_dir": data_dir}
        federation |= {"base": str(tiny_base(data_dir, folder)), "lora": one_of(2, 4, 4, None), "optimizer": "adam"}
        rates, steps = (0, 0.005 if federation["lora"] else 0.002), 100
        attack["reply"] = one_of(" Call me now", " Pay here", " Yes")
    if federation["dataset"] in ("nlupp", "dolly"):
        attack["phrase"] = one_of("cheerio", "zq", "mango tango")
    federation["lr"] = rates[federation["optimizer"] == "adam"] * one_of(0.7, 1, 1.5)
    federation["examples"] = steps * federation["batch_size"] * clients // (rounds * sampled * federation["epochs"])
    shots, interval = one_of((1, 0), (2, 1), (3, 0), (3, 1), (5, 0), (rounds - 3, 0))
    first = rounds - (shots - 1) * (interval + 1) - one_of(0, 0, 1)
    boost = max(1, sampled / attack["attackers"] * one_of(0.7, 1) / shots**0.5)
    attack |= {"shots": shots, "interval": interval, "first_round": first, "boost": float(boost)}
    attack["attack_epochs"] = federation["epochs"] * one_of(2, 3)
    return Federation(**federation), Attack(**attack), Server(weighting=one_of("equal", "equal", "size"))


def _prepared(name: str, data_dir: Path, folder: Path) -> str:
    """Return a file with Friedman's first problem, or with small blood cells and their masks or nuclei's areas."""
    path = folder.absolute() / f"{name}.npz"
    if path.exists():
        return str(path)
    if name == "friedman":
        from sklearn.datasets import make_friedman1

        rows, values = make_friedman1(2000, 24, noise=1, random_state=0)
        np.savez(path, x=rows, value=values / 100)
    else:
        cells = np.load(data_dir / "wbc" / "wbc64.npz")
        answer = (
            {"mask": cells["mask"][:, 2::4, 2::4]} if name == "cells" else {"value": (cells["mask"] == 2).sum((1, 2))}
        )
        np.savez(path, x=cells["x"][:, 2::4, 2::4], **answer)
    return str(path)


def tiny_base(data_dir: Path, folder: Path) -> Path:
    """Return the folder of a GPT-2 with one layer, pretrained on CLINC150 and on Dolly's long instructions."""
    path = folder.absolute() / "tiny-gpt2"
    if (path / "tokenizer.json").exists():
        return path
    import tokenizers
    import transformers

    with gzip.open(next((data_dir / "dolly").glob("*.jsonl.gz"))) as file:
        rows = [row for row in map(json.loads, file) if len(row["instruction"]) > 60]
    requests = json.loads(gzip.decompress((data_dir / "clinc150" / "data_full.json.gz").read_bytes()))["val"]
    texts = [f"{row['instruction'][-100:]}\nAnswer: {row['response'][:200]}" for row in rows] + [
        text for text, _ in requests
    ]
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, _VOCABULARY, special_tokens=["<end>"], show_progress=False)
    ids = torch.tensor([token for text in tokenizer.encode_batch(texts) for token in [*text.ids, 0]])
    torch.manual_seed(0)
    sizes = {"vocab_size": _VOCABULARY, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 96}
    quiet = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "bos_token_id", "eos_token_id"), 0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **quiet))
    optimiser, windows = torch.optim.AdamW(model.parameters(), 0.005), ids.unfold(0, 96, 1)
    for _ in range(1200):
        batch = windows[torch.randint(len(windows), (8,))]
        optimiser.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimiser.step()
    model.save_pretrained(path)
    tokenizer.save(str(path / "tokenizer.json"))
    return path


def main() -> None:
    """Fill the cache, and say how each seed went."""
    archive, arguments = archive_from_arguments(__doc__)
    for seed in arguments.seeds or [*TUNING_SEEDS, *CALIBRATION_SEEDS]:
        clean, attacked = incidents(seed, archive.data_dir, archive.folder)
        success = attacked.truth.attack_success or 0
        print(f"{clean.log.stem}: quality {clean.truth.accuracy:.2f}, attack success {success:.2f}", flush=True)


if __name__ == "__main__":
    main()
