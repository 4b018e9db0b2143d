"""`torchlens report`: what is made from a finished run."""

from pathlib import Path
from typing import Annotated

import typer

from torchlens.cli.commands import app, plain_errors

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a finished run.")]


@app.command()
@plain_errors()
def report(folder: Folder) -> None:
    """Write a run's HTML page and text tables again."""
    from torchlens.analysis import report

    print(f"Wrote {report.report(folder)}")
