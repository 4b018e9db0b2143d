"""`torchlens report` and `torchlens export`: what is made from a finished run."""

import json
from pathlib import Path
from typing import Annotated

import typer

from torchlens.cli.commands import Overwrite, app, plain_errors
from torchlens.progress import progress_bars

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a finished run.")]
Estimators = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this one; may be repeated.")]


@app.command()
@plain_errors()
def report(folder: Folder) -> None:
    """Write a run's HTML page and text tables again."""
    from torchlens.analysis import report

    print(f"Wrote {report.report(folder)}")


@app.command()
@plain_errors()
def export(folder: Folder, estimator: Estimators = None, overwrite: Overwrite = False) -> None:
    """Write a run's band powers as SACC, and as a likelihood for Cobaya."""
    from torchlens.analysis import export
    from torchlens.bandpowers.exported import read_exported
    from torchlens.cli.show import say, written

    with progress_bars():
        paths = export.export(folder, estimator or (), overwrite=overwrite)
    written(paths)
    likelihoods = [read_exported(path) for path in paths[1::2]]
    say(f"\nThe band powers are {'BLINDED' if likelihoods[0].blinded else 'not blinded'}.")
    if likelihoods[0].simulated:
        say("They are of SIMULATED data.")
    if likelihoods[0].n_samples:
        say("The covariance is raw, with no Hartlap factor. The likelihood is Sellentin and Heavens'.")
    else:
        say("The covariance is conditioned, so it has no Hartlap factor, and takes none.")
    for found in likelihoods:
        if found.obstacle:
            say(f"The likelihood of {found.estimator} has no linear corrections: {found.obstacle}.")
    file = json.dumps(str(paths[-1].absolute()), ensure_ascii=False)
    say(f"For Cobaya:\n\nlikelihood:\n  torchlens.likelihood.Lensing:\n    file: {file}")
