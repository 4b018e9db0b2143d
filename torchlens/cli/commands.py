"""The commands. Each imports what it needs, so that `--help`, `--version` and `init` never wait for torch."""

import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from torchlens import __version__
from torchlens.analysis.template import PRESET_NAMES, template
from torchlens.errors import TorchlensError
from torchlens.progress import progress_bars

app = typer.Typer(
    add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)

ConfigFile = Annotated[Path, typer.Argument(help="A TOML config, such as `torchlens init` prints.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1 and so on, in place of the default.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results.")]
Shrink = Annotated[int, typer.Option(min=1, help="Shrink the sky by this factor, for less work.")]
LESS_MEMORY = "Out of memory. Lower lmax, use fewer splits or single precision, or run on a larger machine."


def main() -> None:
    # Slurm ends a job with SIGTERM. As an exception it lets a partial file be removed.
    signal.signal(signal.SIGTERM, lambda *_: _fail("Terminated.", 128 + signal.SIGTERM))
    # torch's large arrays then ask for huge pages, as NumPy's do, and fault in several times faster.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    app(prog_name="torchlens")


def _fail(message: str, status: int = 1) -> NoReturn:
    print(f"Error: {' '.join(message.splitlines())}", file=sys.stderr)
    raise SystemExit(status)


@contextmanager
def plain_errors() -> Iterator[None]:
    """One line for whatever the user can act on. Anything else is a bug, and keeps its traceback."""
    try:
        yield
    except KeyboardInterrupt:
        _fail("Interrupted.", 128 + signal.SIGINT)
    except (TorchlensError, OSError) as error:
        _fail(str(error).strip() or f"{_where(error)}{type(error).__name__}, with no further message.")
    except MemoryError:
        _fail(LESS_MEMORY)
    except RuntimeError as error:  # torch has a class of its own only for a GPU's memory
        if not any(words in str(error) for words in ("out of memory", "DefaultCPUAllocator")):
            raise
        _fail(LESS_MEMORY)


def _where(error: BaseException) -> str:
    """The task or the library in which an error without a message arose."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return (
        "".join(f"{note} " for note in getattr(error, "__notes__", ()))
        + f"{frame.f_globals['__name__']} raised "
    )


def _version(asked: bool) -> None:
    if asked:
        print(f"torchlens {__version__}")
        raise typer.Exit


@app.callback()
def _torchlens(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Curved-sky CMB lensing reconstruction: the QE and the MAP, from the co-add or cross-only."""


@app.command()
@plain_errors()
def demo(
    shrink: Shrink = 16,
    seed: Annotated[int, typer.Option(help="Which sky to draw.")] = 0,
    device: Device = None,
) -> None:
    """Reconstruct a small simulated sky with all four estimators."""
    from torchlens.analysis.config import parse_config
    from torchlens.analysis.outputs import require_writable, unused
    from torchlens.analysis.reconstruction import Reconstruction
    from torchlens.cli import show

    table = {"experiment": {"preset": "s4-p"}, "simulation": {"seed": seed}}
    config = parse_config({**table, "shrink": shrink, "device": device})
    figure = Path("torchlens-demo.png")
    require_writable([unused(figure)], overwrite=False)
    with progress_bars():
        work = Reconstruction(config)
        show.inputs(work)
        for name in config.estimators:
            work.estimate(name)
    show.correlations(work)
    work.draw(figure := unused(figure))
    show.written([figure])


@app.command()
@plain_errors()
def init(preset: Annotated[str, typer.Argument(help=", ".join(PRESET_NAMES))], shrink: Shrink = 1) -> None:
    """Print a commented config."""
    print(template(preset, shrink), end="")


@app.command()
@plain_errors()
def check(config: ConfigFile, device: Device = None) -> None:
    """Read all inputs, say whether `reconstruct` and `run` take them, and estimate memory and time."""
    from torchlens.analysis.check import Check
    from torchlens.analysis.config import load_config
    from torchlens.cli import show

    with progress_bars():
        found = Check(load_config(config, device=device))
    show.inputs(found.work)
    show.cost(found)


@app.command()
@plain_errors()
def simulate(config: ConfigFile, overwrite: Overwrite = False, device: Device = None) -> None:
    """Write simulated splits and their true convergence."""
    from torchlens.analysis.config import load_config
    from torchlens.analysis.simulation import write_simulation
    from torchlens.cli import show

    with progress_bars():
        paths = write_simulation(load_config(config, device=device), overwrite)
    show.written(paths)


@app.command()
@plain_errors()
def reconstruct(config: ConfigFile, overwrite: Overwrite = False, device: Device = None) -> None:
    """Make a lensing map with each estimator."""
    from torchlens.analysis.config import load_config
    from torchlens.analysis.outputs import reconstruction_files, require_writable
    from torchlens.analysis.reconstruction import Reconstruction
    from torchlens.cli import show

    settings = load_config(config, device=device)
    outputs = reconstruction_files(settings)
    require_writable(outputs, overwrite)
    with progress_bars():
        work = Reconstruction(settings)
        show.inputs(work)
        for name in work.write(overwrite):
            show.saved(work, name)
    show.correlations(work)
    show.written(outputs)
    show.earlier(work)
