"""`torchlens status`, and the options of the commands that run tasks."""

import re
from typing import Annotated

import typer

from torchlens.errors import InputError

Workers = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Start a local cluster, with one worker to a GPU.")
]
Scheduler = Annotated[str | None, typer.Option(metavar="ADDRESS", help="Join a Dask cluster.")]
Shard = Annotated[
    str | None, typer.Option(metavar="I/N", help="Do only share I of N, counted from 0, for a job array.")
]


def parse_shard(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
    if match is None or int(match[1]) >= int(match[2]):
        raise InputError(f"--shard takes I/N with I from 0 to N - 1, such as 0/4, and {text!r} is not that.")
    return int(match[1]), int(match[2])
