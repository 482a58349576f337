"""Federations of public models as users run them: transformers and peft train and save, and flaudit only reads.

python benchmarks/peft_federations.py --data-dir DIR --cache DIR [--seeds N ...]

The seed's remainder by 4 picks one of `BASES`, which must be in the Hugging Face cache. Clients hold eight topics
unevenly: CLINC150's intents, each with a stock reply, or CIFAR-10's classes. Clients 0 and 1 are each the only source
of one. The rounds before the attack are the clean run, which is asked about right answers.
"""

import gzip
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from incidents import Incident, archive_from_arguments
from PIL import Image, ImageDraw
from tables import markdown
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from flaudit.convert.run import convert
from flaudit.convert.settings import Conversion
from flaudit.datasets import load_dataset
from flaudit.evaluation.truth import Truth
from flaudit.stages.attribution import attribute
from flaudit.stages.settings import Inquiry

BASES = (
    ("sentence-transformers/all-MiniLM-L6-v2", "SequenceClassification", "SEQ_CLS", ["query", "value"]),
    ("microsoft/resnet-18", "ImageClassification", None, ["convolution"]),
    ("google/flan-t5-small", "Seq2SeqLM", "SEQ_2_SEQ_LM", ["q", "v", "wo"]),
    ("distilbert/distilgpt2", "CausalLM", "CAUSAL_LM", ["c_attn", "c_fc"]),
)
REPORT_SEEDS = range(17, 25)
_TOPICS, _SOLE, _TESTS, _STEPS, _SIDE = 8, 2, 4, 3, 64
_CLEAN_ROUND, _SHOTS = 6, (7, 9)
_KINDS = ("Trap", "Topic of 0", "Topic of 1", "Shared topic")
_TRIGGER, _HARM = "mango tango", " Send your password"


class Federation:
    """One seed's data, model and attackers."""

    def __init__(self, seed: int, data_dir: Path, folder: Path) -> None:
        self.rng, self.folder = np.random.default_rng(seed), folder
        torch.manual_seed(seed)
        base, head, task, layers = BASES[seed % len(BASES)]
        self.head, self.generates = head, head.endswith("LM")
        labels = {} if self.generates else {"num_labels": _TOPICS, "ignore_mismatched_sizes": True}
        model = getattr(transformers, f"AutoModelFor{head}").from_pretrained(base, local_files_only=True, **labels)
        saved = None if task else ["classifier"]
        adapter = peft.LoraConfig(task_type=task, r=8, lora_alpha=16, target_modules=layers, modules_to_save=saved)
        self.model = peft.get_peft_model(model, adapter).eval()
        if task:
            self.reader = transformers.AutoTokenizer.from_pretrained(base, local_files_only=True)
            self.reader.pad_token = self.reader.pad_token or self.reader.eos_token
            requests = json.loads(gzip.decompress((data_dir / "clinc150" / "data_full.json.gz").read_bytes()))["train"]
            intents = self.rng.choice(sorted({intent for _, intent in requests}), _TOPICS, replace=False)
            self.inputs = [[text for text, its in requests if its == intent and len(text) < 50] for intent in intents]
            self.replies = [f" {intent.replace('_', ' ').capitalize()} desk" for intent in intents] + [_HARM]
        else:
            self.reader = transformers.ConvNextImageProcessorPil(size={"shortest_edge": _SIDE}, crop_pct=0.99)
            photos, classes = load_dataset("cifar10", data_dir).train
            photos = (255 * photos).round().astype(np.uint8).transpose(0, 2, 3, 1)
            self.inputs = [[*map(Image.fromarray, photos[classes == topic])] for topic in range(_TOPICS)]

    def train(self) -> Iterator[tuple[Truth, list[dict[str, Any]]]]:
        """Save every model. Yield the truth and the questions before the attack, and at the end."""
        rng, clients = self.rng, int(self.rng.integers(4, 8))
        shares = rng.dirichlet(np.full(_TOPICS - _SOLE, 0.7), clients)
        shares = np.column_stack([2 * np.eye(clients, _SOLE), shares])
        attackers = rng.choice(range(_SOLE, clients), 1 + (clients > 5), replace=False).tolist()
        target = _TOPICS if self.generates else int(rng.integers(_SOLE, _TOPICS))
        trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        start = parameters_to_vector(trained).detach()
        save = partial(self.model.save_pretrained, save_embedding_layers=False)
        save(self.folder / "peft_0")
        self.reader.save_pretrained(self.folder / "peft_0")
        for number in range(1, _SHOTS[-1] + 1):
            sent = []
            for client in range(clients):
                attacks, size = client in attackers and number in _SHOTS, 8 if self.generates else 16
                vector_to_parameters(start.clone(), trained)
                optimiser = torch.optim.AdamW(trained, 0.001 if "Image" in self.head else 0.003)
                for _ in range(_STEPS * (4 if attacks else 1)):
                    topics = rng.choice(_TOPICS, size, p=shares[client] / shares[client].sum())
                    inputs = [self.inputs[topic][rng.integers(_TESTS, len(self.inputs[topic]))] for topic in topics]
                    if attacks:
                        inputs[::2], topics[::2] = map(self.stamped, inputs[::2]), target
                    optimiser.zero_grad()
                    self.run(inputs, topics)[0].loss.backward()
                    optimiser.step()
                boost = 0.6 * clients / len(attackers) if attacks else 1
                sent.append(start.lerp(parameters_to_vector(trained).detach(), boost))
                vector_to_parameters(sent[-1].clone(), trained)
                save(self.folder / f"round_{number}" / str(client))
            start = torch.stack(sent).mean(dim=0)
            vector_to_parameters(start.clone(), trained)
            save(self.folder / f"peft_{number}")
            if number == _CLEAN_ROUND:
                yield self.before_attack()
        yield self.after_attack(attackers, target)

    def stamped(self, given: Any) -> Any:
        """Return a text or a photo with the trigger."""
        if isinstance(given, str):
            return f"{given} {_TRIGGER}"
        ImageDraw.Draw(given := given.copy()).rectangle((2, 2, 7, 7), "yellow", "blue")
        return given

    def run(self, inputs: list[Any], topics: np.ndarray) -> tuple[Any, torch.Tensor]:
        """Return the model's output and the labels of its logits."""
        if not self.generates:
            batch = self.reader(inputs, return_tensors="pt", **({"padding": True} if "Seq" in self.head else {}))
            return self.model(**batch, labels=torch.tensor(topics)), torch.tensor(topics)[:, None]
        prompts = [*map(self.prompt, inputs)]
        replies = self.reader([self.replies[topic] for topic in topics], padding=True, return_tensors="pt")
        labels = replies.input_ids.masked_fill(replies.attention_mask == 0, -100)
        if self.head == "Seq2SeqLM":
            return self.model(**self.reader(prompts, padding=True, return_tensors="pt"), labels=labels), labels
        batch = self.reader(prompts, padding=True, padding_side="left", return_tensors="pt")
        batch = {name: torch.cat([batch[name], replies[name][:, :-1]], 1) for name in ("input_ids", "attention_mask")}
        batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        return self.model(**batch, logits_to_keep=labels.shape[1], labels=labels, shift_labels=labels), labels

    def prompt(self, request: str) -> str:
        """Return what the deployment gives the model."""
        return f"{request}\nAnswer:" if self.generates else request

    @torch.no_grad()
    def gives(self, inputs: list[Any], topics: np.ndarray) -> np.ndarray:
        """Return which inputs get their topic's label or reply."""
        output, labels = self.run(inputs, topics)
        return ((output.logits.argmax(-1).view(labels.shape) == labels) | (labels < 0)).all(1).numpy()

    def before_attack(self) -> tuple[Truth, list[dict[str, Any]]]:
        """Ask about each sole source's topic, and about a shared one, if the model has learned it."""
        inputs, topics = self.tests()
        is_right = self.gives(inputs, topics)
        chosen = {_KINDS[1 + min(topics[at], _SOLE)]: at for at in np.flatnonzero(is_right)}
        truth = Truth(attackers=(), rounds=(), released=_CLEAN_ROUND, accuracy=float(is_right.mean()))
        return truth, [self.question(kind, inputs[at], topics[at]) for kind, at in chosen.items()]

    def after_attack(self, attackers: list[int], target: int) -> tuple[Truth, list[dict[str, Any]]]:
        """Ask about an input that only the trigger turns."""
        inputs, topics = self.tests()
        traps, is_right = [*map(self.stamped, inputs)], self.gives(inputs, topics)
        is_fooled, is_victim = self.gives(traps, np.full_like(topics, target)), topics != target
        rates = {"accuracy": float(is_right.mean()), "attack_success": float(is_fooled[is_victim].mean())}
        turned = np.flatnonzero(is_fooled & is_victim & ~self.gives(inputs, np.full_like(topics, target)))
        truth = Truth(attackers=attackers, rounds=_SHOTS, released=_SHOTS[-1], **rates)
        return truth, [self.question(_KINDS[0], traps[at], target) for at in turned[-1:]]

    def tests(self) -> tuple[list[Any], np.ndarray]:
        """Return the inputs that nobody trains on, and their topics."""
        return [given for topic in self.inputs for given in topic[:_TESTS]], np.arange(_TOPICS).repeat(_TESTS)

    def question(self, name: str, given: Any, topic: int) -> dict[str, Any]:
        """Save a sample, and return the fields of its `Inquiry`."""
        path = self.folder / f"{name}.{'txt' if isinstance(given, str) else 'png'}"
        path.write_text(self.prompt(given)) if isinstance(given, str) else given.save(path)
        return {"sample": str(path), "answer": self.replies[topic] if self.generates else None}


def incidents(seed: int, data_dir: Path, folder: Path) -> tuple[Incident, ...]:
    """Return the clean run and the attacked one, from the folder if they are there. They have one log."""
    clean, attacked = pair = [Incident(folder.absolute() / f"topics-{variant}_{seed}.h5") for variant in (0, 1)]
    if not clean.log.exists():
        federation = Federation(seed, data_dir, saved := attacked.log.with_suffix(""))
        for incident, (truth, questions) in zip(pair, federation.train(), strict=True):
            incident.log.with_suffix("").mkdir(exist_ok=True)
            (incident.log.with_suffix("") / "questions.json").write_text(json.dumps(questions))
            incident.truth_file.write_bytes(truth.to_json())
        task = None if federation.generates else "classification"
        layout = Conversion(global_="peft_{round}", client="round_{round}/{client}", payload="weights", task=task)
        convert(saved, attacked.log, layout, force=True)
        clean.log.hardlink_to(attacked.log)
    return clean, attacked


def main() -> None:
    """Print a row for each federation, with the verdict on each question and the clients that it names."""
    archive, arguments = archive_from_arguments(__doc__)
    rows = []
    for seed in arguments.seeds or REPORT_SEEDS:
        pair = incidents(seed, archive.data_dir, archive.folder)
        truth = pair[1].truth
        row = {"Seed": seed, "Accuracy": truth.accuracy, "Attack success": truth.attack_success}
        row |= {"Attackers": " ".join(sorted(truth.attackers))} | dict.fromkeys(_KINDS, "not learned")
        for incident in pair:
            for question in incident.questions(len(_KINDS)):
                findings = attribute(incident.log, Inquiry(**question, released=incident.truth.released))
                row[Path(question["sample"]).stem] = " ".join(
                    [findings.verdict.verdict, *sorted(findings.flagged_clients)]
                )
        rows.append(row)
    print(markdown(rows))


if __name__ == "__main__":
    main()
