"""The command line: parse, call, print."""

from torchlens.cli.commands import main

__all__ = ["main"]
