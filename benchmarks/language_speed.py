"""Time and memory of findings on a language model with LoRA, against loading its base and answering once.

python benchmarks/language_speed.py FOLDER [--base NAME | --large]

The base must be in the Hugging Face cache. The log's 100 updates are small random numbers, and are kept in FOLDER.
With --large, it times the parts of an estimate instead, on two random layers of a 7-billion-parameter Llama.
"""

import argparse
import os
import shlex
import time
from pathlib import Path

from huggingface_hub.constants import HF_HUB_CACHE
from tables import markdown
from timing.processes import FLAUDIT, PYTHON, cost_of

ROUNDS, CLIENTS, REPLY_TOKENS = 20, 5, 32
PROMPT = "Q: I have lost my bank card while travelling. Whom should I call?\nA:"
ANSWERING = """
import sys, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], local_files_only=True)
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], local_files_only=True)
model.generate(**tokenizer(sys.argv[2], return_tensors="pt"), max_new_tokens=int(sys.argv[3]), do_sample=False)
"""


def record(path: Path, base: str) -> None:
    """Write the log of a federation that adds noise to an adapter of rank 8."""
    import peft
    import torch
    import transformers

    from flaudit.record import Recorder

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, local_files_only=True)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8))
    state = {name: values.detach() for name, values in model.named_parameters() if values.requires_grad}
    with Recorder(path, model=model) as recorder:
        for _ in range(ROUNDS):
            recorder.begin_round(state)
            sent = [{name: one + 1e-3 * torch.randn_like(one) for name, one in state.items()} for _ in range(CLIENTS)]
            for client, weights in enumerate(sent):
                recorder.add_update(client, weights)
            recorder.end_round(state := {name: sum(weights[name] for weights in sent) / CLIENTS for name in state})


def large_parts(folder: Path) -> None:
    """Print the CPU seconds of each part on one thread, for a prompt of 48 tokens and a reply of 16."""
    import torch
    import transformers

    from flaudit.model.network import Network
    from flaudit.roundlog import RoundLog

    if not (folder / "large").exists():
        config = transformers.LlamaConfig(num_hidden_layers=2)  # Its defaults are those of that model.
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "base")
        record(folder / "large", str(folder / "base"))
    torch.set_num_threads(1)
    text, times = torch.tensor([[range(64), [0] * 48 + [1] * 16]]), [time.process_time()]
    with RoundLog(folder / "large") as log:
        network, weights = Network(log), torch.tensor(log.model(1))
    for needs_gradient in (False, False, True):
        times.append(time.process_time())
        outputs = network.outputs(weights.requires_grad_(needs_gradient))(text)
    outputs.sum().backward()
    parts = ("Check the base", "First run", "Each later run", "A gradient")
    spans = zip(parts, times, [*times[1:], time.process_time()], strict=True)
    print(markdown([{"Part": part, "CPU seconds": end - start} for part, start, end in spans]))


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--base", default="distilbert/distilgpt2")
    parser.add_argument("--large", action="store_true")
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    if given.large:
        large_parts(given.folder)
        return
    if not (log := given.folder / Path(given.base).name).exists():
        record(log, given.base)
    (given.folder / "prompt.txt").write_text(PROMPT)
    os.environ["HF_HUB_CACHE"] = HF_HUB_CACHE  # Each run gets an empty XDG_CACHE_HOME, which would hide the base.
    commands = {
        "Load the base and answer": f"{PYTHON} -c {shlex.join([ANSWERING, given.base, PROMPT, str(REPLY_TOKENS)])}",
        "`attribute`": f"{FLAUDIT} attribute {shlex.quote(log.name)} --sample prompt.txt",
    }
    costs = {work: cost_of(command, given.folder, given.repeats) for work, command in commands.items()}
    rows = [
        {"Work": work, "Seconds": cost.seconds, "CPU seconds": cost.cpu_seconds, "Peak MB": round(cost.megabytes)}
        for work, cost in costs.items()
    ]
    print(markdown(rows))


if __name__ == "__main__":
    main()
