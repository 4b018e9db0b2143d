"""The command line: parse, call, print."""

from torchlens.cli import forecast  # noqa: F401 (registers its command)
from torchlens.cli.commands import main

__all__ = ["main"]
