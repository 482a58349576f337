"""Time and memory of findings on a language model with LoRA, against loading its base and answering once.

python benchmarks/language_speed.py FOLDER [--base NAME]

The base must be in the Hugging Face cache. The log's 100 updates are small random numbers, and are kept in FOLDER.
"""

import argparse
import shlex
from pathlib import Path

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


def main() -> None:
    """Print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--base", default="distilbert/distilgpt2")
    parser.add_argument("--repeats", type=int, default=2)
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    if not (log := given.folder / Path(given.base).name).exists():
        record(log, given.base)
    (given.folder / "prompt.txt").write_text(PROMPT)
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
