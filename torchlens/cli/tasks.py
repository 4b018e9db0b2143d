"""`torchlens status`, and the options of the commands that run tasks."""

import re
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer

from torchlens.cli.commands import app, plain_errors
from torchlens.errors import InputError

if TYPE_CHECKING:
    from torchlens.analysis.status import Status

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


@app.command()
@plain_errors()
def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The output folder of a run.")],
    prune: Annotated[bool, typer.Option("--prune", help="Delete the results of earlier settings.")] = False,
) -> None:
    """Show the progress of a run, and the time left."""
    from rich.filesize import decimal

    from torchlens.analysis.status import read_status
    from torchlens.analysis.store import Store

    store = Store(folder)
    if prune:
        stale = store.stale(store.planned())
        for path in stale:
            path.unlink(missing_ok=True)
        print(f"Deleted {len(stale)} stale files, {decimal(sum(stale.values()))}.\n")
    found = read_status(store)
    width = max(map(len, ["Time left", *found.kinds])) + 2
    lines = [
        (name, f"{len(k.seconds)}/{k.total}" + (f", {duration(fmean(k.seconds))} each" if k.seconds else ""))
        for name, k in found.kinds.items()
    ]
    waste = f", of which {decimal(found.stale)} are stale (--prune deletes them)" if found.stale else ""
    lines += [("State", _state(found)), ("Time left", _left(found)), ("Disk", decimal(found.used) + waste)]
    for label, text in lines:
        print(f"{label:<{width}}{text}")


def _state(found: "Status") -> str:
    if found.silences:
        runs = "a run" if len(found.silences) == 1 else f"{len(found.silences)} runs"
        return f"{runs} at work, last seen {duration(found.silences[0])} ago"
    return "stopped; run again to resume" if any(k.left for k in found.kinds.values()) else "all tasks done"


def _left(found: "Status") -> str:
    if not found.seconds_left:
        return "unknown until a task of each kind has finished" if found.untimed else "none"
    text = f"about {duration(found.seconds_left)}, at {found.concurrency:.1f} tasks at once"
    return f"{text}, plus {', '.join(found.untimed)} (not timed yet)" if found.untimed else text


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
