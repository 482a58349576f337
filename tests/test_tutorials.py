"""The tutorials' own files and commands, run as they stand, against the output that the pages show."""

import os
import pty
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FILE = r"as\s+`(?P<name>[\w.]+)`:\n\n```\w+\n(?P<text>.*?)```"
COMMAND = r"^\$ (?P<command>[^\n]*)\n(?P<shown>.*?)(?=^\$ |^```)"
SUBSTANCE = [
    r"^(?:Valid|Replayed|Attack rounds|Suspects|Page|Checked against|It still)[^;\n]*",
    r"^Verdict: [^.]*",
    r"^Repair: \w+",
    r"^flaudit: [^;\n]*;(?= \d+ gap)",
]
SUSPECT = r"^(\w+) +([\d,.]+) +[\d.e-]+ +(\d[\d, -]*)$"


def on_terminal(command, folder):
    ours, theirs = pty.openpty()
    shown, ends = b"", {"stdin": subprocess.DEVNULL, "stdout": theirs}
    with (folder / "stderr").open("w+") as errors:
        with subprocess.Popen(["bash", "-c", command], cwd=folder, stderr=errors, **ends) as process:
            os.close(theirs)
            with suppress(OSError):  # How Linux tells that the other end has closed.
                while chunk := os.read(ours, 2**16):
                    shown += chunk
        os.close(ours)
        errors.seek(0)
        said = errors.read()
    assert process.returncode == 0, said
    return "".join(re.findall(r"(?m)^flaudit: .*\n", said)) + shown.decode().replace("\r\n", "\n")


def follow(page, folder):
    """Save each file and run each command, and yield the output that the page shows with the real one."""
    for step in re.finditer(f"{FILE}|{COMMAND}", page.read_text(), re.DOTALL | re.MULTILINE):
        if step["name"]:
            (folder / step["name"]).write_text(step["text"])
        else:
            yield step["shown"], on_terminal(step["command"], folder)


def substance(output):
    suspects = sorted((client, rounds) for client, _, rounds in re.findall(SUSPECT, output, re.MULTILINE))
    return suspects, [line.split() for pattern in SUBSTANCE for line in re.findall(pattern, output, re.MULTILINE)]


def scores(output):
    return {client: float(score.replace(",", "")) for client, score, _ in re.findall(SUSPECT, output, re.MULTILINE)}


def save_tiny_base(folder, page):
    """Stand in for the download, with random weights and a token for each word of the page."""
    import tokenizers
    import torch
    import transformers

    texts = " ".join(re.findall(r'"[^"\n]*"', re.search(FILE, page.read_text(), re.DOTALL)["text"]))
    words = {word: at for at, word in enumerate(sorted(set(re.findall(r"\w+|[.:]", texts))), 1)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0} | words, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    torch.manual_seed(0)
    sizes = {"n_embd": 96, "n_layer": 2, "n_head": 4, "n_positions": 32, "initializer_range": 0.1}
    config = transformers.GPT2Config(vocab_size=1 + len(words), bos_token_id=0, eos_token_id=0, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("name", ["sample-log", "training-loop"])
def test_tutorial_gives_the_output_that_it_shows(name, tmp_path):
    (tmp_path / "sample_logs").symlink_to(ROOT / "sample_logs")
    for shown, output in follow(ROOT / f"docs/tutorials/{name}.md", tmp_path):
        assert substance(output) == substance(shown)
        assert scores(output) == pytest.approx(scores(shown), rel=0.25)
    assert "The evidence points to a backdoor" in (tmp_path / "report.html").read_text()
    assert (tmp_path / "bundle/index.html").is_file()


def test_language_model_tutorial_names_the_same_shop_and_repairs_with_a_tiny_base(tmp_path):
    page = ROOT / "docs/tutorials/language-model.md"
    save_tiny_base(tmp_path / "base", page)
    shown, output = map("".join, zip(*follow(page, tmp_path), strict=True))
    assert list(scores(output)) == list(scores(shown)) == ["toys"]
    for text in (shown, output):
        assert re.findall(r"(?m)^(\S+) +My urgent .* call this", text) == ["saved/peft_8"]
        assert re.search(r"(?m)^incident/repaired +My new .* we will replace it", text)
    assert "<blockquote>" in (tmp_path / "incident/report.html").read_text()
    assert (tmp_path / "bundle/samples/1.txt").is_file()


def test_readme_shows_what_the_first_tutorial_does():
    readme, tutorial = (
        next(step["shown"] for step in re.finditer(COMMAND, text, re.DOTALL | re.MULTILINE) if "investigate" in step[0])
        for text in ((ROOT / page).read_text() for page in ("README.md", "docs/tutorials/sample-log.md"))
    )
    assert readme.partition("\nLog")[2].replace("case/", "incident/") == tutorial.partition("\nLog")[2]
