"""`flaudit simulate`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from flaudit.cli import pipe
from flaudit.cli.options import Force, Json, LogOutput
from flaudit.cli.terminal import say
from flaudit.errors import UsageError
from flaudit.simulation.settings import Attack, Federation, Server, Sweep


def simulate(
    *,
    output: LogOutput,
    truth: Annotated[Path | None, typer.Option(help="Write who attacked, and when, as JSON.")] = None,
    trap: Annotated[
        Path | None, typer.Option(help="Write a trapped sample; with no attack, an ordinary error.")
    ] = None,
    expected: Annotated[Path | None, typer.Option(help="Write that sample's right tags, numbers or mask.")] = None,
    federation: Federation,
    attack: Attack,
    server: Server,
    sweep: Sweep,
    threads: Annotated[int | None, typer.Option(min=1, help="Clients that train at once (one for each CPU).")] = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Train a federation, with or without an attack, and write its log."""
    if sweep.sweep is not None:
        if truth or trap or expected or force:
            raise UsageError(
                "a sweep names its own files and replaces none; leave out --truth, --trap, --expected and --force"
            )
        from flaudit.cli.sweep import simulate_sweep
        from flaudit.simulation.sweep_file import Variant

        simulate_sweep(sweep.sweep, output, Variant(federation, attack, server), sweep, threads, as_json=as_json)
        return
    from flaudit.simulation.run import simulate

    run = simulate(
        output,
        federation,
        attack,
        server,
        truth=truth,
        trap=trap,
        expected=expected,
        force=force,
        threads=threads,
        announce=_state_size,
    )
    if federation.has_sessions:
        say(f"the first recommendation is the next click in {run.truth.accuracy:.1%}; flaudit evaluate gives Recall@20")
    else:
        say(f"{run.measure.replace('_', ' ')} is {run.truth.accuracy:.1%}")
    if run.truth.attackers and run.truth.backdoor:
        outcome = "took" if run.took else "did not take; try more --shots or a higher --boost"
        say(f"attack success is {run.truth.attack_success or 0:.1%}: the attack {outcome}")
    if trap is not None and not len(run.traps):
        say(f"{trap} was not written: the model gets no such test input wrong")
    elif trap is not None and run.truth.answer is not None:
        say(f"investigate it with --answer {shlex.quote(run.truth.answer)}")
    pipe.send(run.findings, as_json=as_json)


def _state_size(size: int) -> None:
    advice = "; --checkpoint-every or --secure keep less" * (size > 1e9)
    say(f"the log will take about {max(1, size / 1e6):,.0f} MB{advice}")
