"""The command line: parse, call, print."""

from torchlens.cli import covariance, forecast, report, run, tasks  # noqa: F401 (they register their commands)
from torchlens.cli.commands import main

__all__ = ["main"]
