"""Progress of long work. The library reports tasks; `progress_bars` draws them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

Advance = Callable[[int, str], None]

_bars: ContextVar["Progress | None"] = ContextVar("bars", default=None)
_logged: ContextVar[bool] = ContextVar("logged", default=False)


@contextmanager
def progress_bars() -> Iterator[None]:
    """Show progress on standard error: bars on a terminal, and plain lines in a batch job's log."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as bars:
        shown, logged = _bars.set(bars if console.is_terminal else None), _logged.set(not console.is_terminal)
        try:
            yield
        finally:
            _bars.reset(shown)
            _logged.reset(logged)


@contextmanager
def task(name: str, total: int | None = None, announce: bool = False) -> Iterator[Advance]:
    """Yield `advance(count, note)`. Work that the caller may not expect is announced even without bars."""
    bars, done = _bars.get(), 0
    log = bars is None and (announce or _logged.get())
    bar = None if bars is None else bars.add_task(name, total=total, note="")

    def advance(count: int, note: str) -> None:
        nonlocal done
        done += count
        note = f"{done}{f'/{total}' if total else ''} {note}".strip()
        if bars is not None and bar is not None:
            bars.update(bar, completed=done, note=note)
        if log:
            print(f"{name}: {note}", file=sys.stderr, flush=True)

    # A log has no room for the tasks inside an announced one.
    inner = _logged.set(_logged.get() and not announce)
    try:
        yield advance
    finally:
        _logged.reset(inner)
        if bars is not None and bar is not None:
            bars.remove_task(bar)


@contextmanager
def unlogged() -> Iterator[None]:
    """Keep the tasks inside out of a log. On a terminal they keep their bars."""
    logged = _logged.set(False)
    try:
        yield
    finally:
        _logged.reset(logged)
