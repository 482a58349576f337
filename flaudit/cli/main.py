"""The `flaudit` command, and the one place where failures become exit statuses."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from flaudit import __version__
from flaudit.cli.bars import show_progress
from flaudit.cli.commands import JOBS, Command, Program, example_of
from flaudit.cli.options import with_settings
from flaudit.cli.terminal import say
from flaudit.errors import FlauditError, UsageError
from flaudit.support import progress
from flaudit.support.outputs import stop_at_signal

SYSTEM_FAILED = 5

app = typer.Typer(
    cls=Program,
    no_args_is_help=True,
    rich_markup_mode=None,  # Loading rich would double the time that --help takes.
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for commands in JOBS.values():
    for command, arguments in commands.items():
        app.command(cls=Command, epilog=example_of(command, arguments))(with_settings(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"flaudit {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Trace a backdoor in a federated model to its rounds and clients, and repair the model."""


def _check_start() -> None:
    if sys.stderr is None:  # Messages would go to standard output, or into whichever file is opened first.
        sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115
    if sys.stdout is None:
        raise OSError("standard output is closed")
    for argument in sys.argv[1:]:
        if argument != argument.encode(errors="replace").decode():
            raise UsageError(f"{argument} is not UTF-8, so no findings could name it; rename it, or link to it")


def main() -> None:
    """Run the command line. Anything unexpected keeps its traceback, and exits with 1."""
    # On a closed pipe, the default would leave unfinished outputs behind, and Typer would exit with 1, like a crash.
    for name in ("SIGTERM", "SIGINT", "SIGPIPE", "SIGHUP"):
        number = getattr(signal, name, None)
        if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):  # As under nohup.
            signal.signal(number, stop_at_signal)
    progress.reporter.set(show_progress)
    gc.set_threshold(100_000)  # Collecting after every few objects slows the import of torch.
    try:
        _check_start()
        app(prog_name="flaudit")
    except FlauditError as error:
        say(str(error))
        sys.exit(error.exit_status)
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(SYSTEM_FAILED)
    except MemoryError:
        say("out of memory")
        sys.exit(SYSTEM_FAILED)
    finally:
        gc.freeze()  # Walking torch's objects once more at exit would hold up the rest of a pipe.
