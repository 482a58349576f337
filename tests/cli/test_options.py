import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from flaudit.cli.commands import JOBS, name_of
from flaudit.cli.main import app
from flaudit.errors import UsageError
from flaudit.stages.settings import Attribution, Detection, Inquiry, Judgement, Remedy
from flaudit.support.options import refuse_idle


def run(words):
    """Run in this process. The log does not exist, so options that pass end in FileNotFoundError."""
    command, *options = words.split()
    return CliRunner().invoke(app, [command, "gone.h5", *options], catch_exceptions=False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("detect-rounds --contamination 0.1", "--contamination needs --method ensemble or faa-dl or krum"),
        ("detect-rounds --method krum --votes 2", "--votes needs --method ensemble"),
        ("detect-rounds --method ensemble --outliers 0.3", "--outliers needs --method faa-dl or krum"),
        ("detect-rounds --method ensemble --alpha 0.005", "--alpha does nothing with --method ensemble"),
        ("detect-rounds --method krum --reference clean.npz", "--reference does nothing with --method krum"),
        ("detect-rounds --method ensemble --rounds 4", "--method does nothing with --rounds"),
        ("attribute --min-appearances 3", "--min-appearances needs --method co-occurrence"),
        ("attribute --method co-occurrence --guard 1", "--guard needs --method flforensics"),
        ("attribute --min-cluster-size 7", "--min-cluster-size needs --method flforensics"),
        ("attribute --method co-occurrence --alpha 0.01", "--alpha does nothing with --method co-occurrence"),
        ("attribute --method krum --clients 4", "--method does nothing with --clients"),
        ("repair --model-out m.pt --rho 1", "--rho needs --method subtract"),
        ("repair --model-out m.pt --method subtract --skew -0.07", "--skew needs --method fast-fedul"),
        ("repair --model-out m.pt --method subtract --alpha 0.01", "--alpha does nothing with --method subtract"),
        ("attribute --device tpu", "--device must be"),
        ("attribute --force", "--force does nothing"),
        ("compliance-report --init --fail-on-findings", "--init"),
        ("compliance-report --init --sample trap.pt", "--sample does nothing with --init"),
        ("compliance-report --init -o manifest.json", ".toml"),
        ("investigate -o case --pseudonymise --json", "real ids"),
    ],
)
def test_option_without_effect_is_refused_even_at_its_default(words, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        run(words)


@pytest.mark.parametrize(
    "words",
    [
        "detect-rounds --method krum --contamination 0.2 --outliers 0.3",
        "detect-rounds --rounds 4 --alpha 0.01",
        "attribute --method co-occurrence --min-appearances 3 --rounds 4",
        "repair --model-out m.pt --method rollback --alpha 0.01",
        "repair --model-out m.pt --method subtract --rho 1 --reference clean.npz",
    ],
)
def test_option_with_effect_passes(words):
    with pytest.raises(FileNotFoundError):
        run(words)


@pytest.mark.parametrize("words", ["similarity --reference clean.npz", "detect-rounds --clients 3"])
def test_command_does_not_offer_what_it_never_uses(words):
    assert run(words).exit_code == 2


def test_help_is_plain_and_each_example_parses():
    program, listing = typer.main.get_command(app), CliRunner().invoke(app, "--help").output
    for job, commands in JOBS.items():
        for command, arguments in commands.items():
            name = name_of(command)
            text = CliRunner().invoke(app, [name, "--help"]).output
            assert "\\" not in text
            assert f"flaudit {name} {arguments}" in text
            assert f"flaudit {name} {arguments}" in listing.partition(job)[2].partition("\n\n")[0]
            program.commands[name].make_context(name, shlex.split(arguments.partition(">")[0]))


def test_python_refuses_the_same_options():
    for make in (lambda: Detection(contamination=0.4), lambda: Attribution(guard=0.5), lambda: Remedy(rho=3)):
        with pytest.raises(UsageError, match="needs --method"):
            make()
    with pytest.raises(UsageError, match="--alpha"):
        refuse_idle(Inquiry(), Judgement(alpha=0.01), Detection(method="ensemble"))
