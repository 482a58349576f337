"""`flaudit disclose`."""

from pathlib import Path
from typing import Annotated

import typer

from flaudit.cli import pipe
from flaudit.cli.options import Force
from flaudit.cli.terminal import table, write_lines
from flaudit.report.settings import Disclosing


def disclose(
    source: Annotated[
        Path | None,
        typer.Argument(metavar="[FINDINGS]", help="Saved findings; absent or - reads standard input.", readable=False),
    ] = None,
    *,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the bundle.")],
    settings: Disclosing,
    force: Force = False,
) -> None:
    """Give one accused client its own evidence, and nobody else's."""
    from flaudit.report.disclosure.files import PAGE
    from flaudit.report.disclosure.writing import disclose

    digest = disclose(pipe.receive(source, accept_edited=settings.accept_edited), output, settings, force=force)
    write_lines(table([("Page", str(output / PAGE)), ("Bundle", digest)]))
