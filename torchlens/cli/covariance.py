"""`torchlens covariance`: covariances of band powers from any pipeline, advice on them, and the study."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from torchlens.cli import commands
from torchlens.cli.commands import Device, Overwrite, plain_errors
from torchlens.cli.tasks import Scheduler, Shard, Workers, parse_shard
from torchlens.errors import InputError
from torchlens.progress import progress_bars

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from torchlens.bandpowers.likelihood import Covariance

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
commands.app.add_typer(
    app,
    name="covariance",
    help="Estimate and condition band-power covariances. Arrays are .npy, .npz, FILE.npz:NAME or text.",
)

Bins = Annotated[str, typer.Option(help="Edges as FIRST:LAST:WIDTH or 2,50,120, or a file of the centres.")]
EachBins = Annotated[
    list[str],
    typer.Option(
        help="Edges as FIRST:LAST:WIDTH or 2,50,120, or a file of the centres. Once, or once a spectrum."
    ),
]
Spectra = Annotated[str | None, typer.Option(help="Their names in order: TT,TE,EE or T90xT90,T90xT150,...")]
Keep = Annotated[str | None, typer.Option(help="The spectra to keep after conditioning.")]
Reach = Annotated[float, typer.Option(help="The difference in l up to which bins may be correlated.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The .npz file to write.")]
Knee = Annotated[tuple[float, float] | None, typer.Option(metavar="L SLOPE", help="1/f noise, as 1000 -3.5.")]
Simulations = Annotated[int, typer.Option(help="How many signal-only simulations give the sample variance.")]
Seed = Annotated[int, typer.Option(min=0)]
OUTPUT = Path("covariance.npz")


@app.command()
@plain_errors()
def estimate(
    cross: Annotated[str, typer.Argument(help="(N, N, bins) or (N, N, spectra, bins); as text, N^2 rows.")],
    bins: Bins,
    simulations: Annotated[str | None, typer.Argument(help="Signal-only band powers, a row each.")] = None,
    spectra: Spectra = None,
    scheme: Annotated[
        str | None, typer.Option(help="auto, none, diagonal, moderate, deep or deep-auto.")
    ] = None,
    keep: Keep = None,
    form: Annotated[str, typer.Option(help="Dl for l(l+1)C_l/2pi, or Cl.")] = "Dl",
    reach: Reach = 100.0,
    output: Output = OUTPUT,
    overwrite: Overwrite = False,
) -> None:
    """From the band powers of all pairs of splits. Without simulations, only the noise's part."""
    from torchlens import bandpowers
    from torchlens.bandpowers.files import read_array

    _require(output, overwrite)
    pairs, centres = read_array(cross, "cross"), _centres(bins)
    if pairs.ndim == 2 and (n := math.isqrt(len(pairs))) ** 2 == len(pairs):
        pairs = pairs.reshape(n, n, -1)
    if simulations is None:
        raw = bandpowers.noise_covariance(pairs)
        print("No simulations were given: this is the noise's part alone, without the sample variance.")
        found = bandpowers.condition(raw, centres, scheme or "none", spectra, reach)
        return _save(output, overwrite, found, keep, raw=raw, multipoles=centres)
    measured = bandpowers.measure(pairs, read_array(simulations, "simulations"), centres, spectra, form)
    found = measured.covariance(scheme, reach)
    if found.scheme.startswith("deep") and measured.has_autos:
        print("Noise variance by the splits' scatter over that by their auto-spectra: ", end="")
        print("{:+.1%} ± {:.1%}".format(*measured.noise_excess))
    kept = measured.labels.entries(keep or measured.labels.names, len(centres))
    arrays = {"band_powers": measured.band_powers.ravel()[kept], "raw": measured.raw, "multipoles": centres}
    _save(output, overwrite, found, keep, **arrays)


@app.command()
@plain_errors()
def condition(
    matrix: Annotated[str, typer.Argument(help="A covariance: all bins of one spectrum, then the next.")],
    bins: EachBins,
    spectra: Spectra = None,
    scheme: Annotated[str, typer.Option(help="auto, none, diagonal or moderate.")] = "auto",
    keep: Keep = None,
    reach: Reach = 100.0,
    output: Output = OUTPUT,
    overwrite: Overwrite = False,
) -> None:
    """Condition a matrix that you have, or with --scheme none only examine and invert it."""
    import numpy as np

    from torchlens import bandpowers
    from torchlens.bandpowers.files import read_array

    _require(output, overwrite)
    raw, lists = read_array(matrix, "covariance"), [_centres(text) for text in bins]
    found = bandpowers.condition(raw, lists if len(lists) > 1 else lists[0], scheme, spectra, reach)
    if found.scheme == "none" and scheme.lower() != "none":
        print("The matrix has too little noise to harm a fit, and is kept as it is.")
    centres = np.concatenate(lists)
    if keep is not None and found.labels is not None and len(centres) == len(raw):
        centres = centres[found.labels.entries(keep, found.bins)]
    _save(output, overwrite, found, keep, raw=raw, multipoles=centres)


@app.command()
@plain_errors()
def analytic(
    signal: Annotated[str, typer.Argument(help="Band powers of the signal, a row for each spectrum.")],
    noise: Annotated[str, typer.Argument(help="Those of the co-add's noise.")],
    modes: Annotated[str, typer.Argument(help="The effective number of modes in each bin.")],
    spectra: Spectra = None,
    splits: Annotated[int | None, typer.Option(help="For the mean cross-spectrum of this many.")] = None,
    output: Output = OUTPUT,
    overwrite: Overwrite = False,
) -> None:
    """The Gaussian covariance, without coupling of modes."""
    from torchlens import bandpowers
    from torchlens.bandpowers.files import read_array

    _require(output, overwrite)
    powers = [_flat(read_array(source, name)) for source, name in ((signal, "signal"), (noise, "noise"))]
    matrix = bandpowers.analytic_covariance(
        powers[0], powers[1], _flat(read_array(modes, "modes")), spectra, splits
    )
    _save(output, overwrite, bandpowers.Covariance(matrix, spectra, "analytic"), None)


@app.command()
@plain_errors()
def advise(
    splits: Annotated[int, typer.Option(help="How many splits you have.")],
    bins: Annotated[str, typer.Option(help="Edges as FIRST:LAST:WIDTH or 2,50,120, or a file of them.")],
    sky_fraction: Annotated[float, typer.Option(help="The effective one, w2^2 / w4 of the mask.")],
    noise: Annotated[float | None, typer.Option(help="The co-add's depth in T, in uK arcmin.")] = None,
    beam: Annotated[float, typer.Option(help="FWHM in arcmin.")] = 0.0,
    knee_t: Knee = None,
    knee_p: Knee = None,
    noise_curves: Annotated[
        Path | None, typer.Option(help="Or a table `l TT EE` of N_l over the beam.")
    ] = None,
    spectra: Annotated[str, typer.Option(help="Any of TT, TE and EE.")] = "TT,TE,EE",
    simulations: Simulations = 300,
    correlation: Annotated[float, typer.Option(help="Of neighbouring bins, by your mask.")] = 0.05,
    tolerance: Annotated[float, typer.Option(help="The inflation of errors that you accept.")] = 0.02,
    trials: int = 300,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Say which scheme is enough for a survey, and by how much to inflate its errors."""
    from torchlens import bandpowers
    from torchlens.bandpowers.advice import PARAMETERS
    from torchlens.bandpowers.files import read_edges
    from torchlens.cli.show import say, table
    from torchlens.io import read_noise_curve

    edges = read_edges(bins) if _is_file(bins) else _edges(bins)
    if noise is not None and noise_curves is None:
        curves = bandpowers.noise_spectra(noise, beam, knee_t, knee_p)
    elif noise_curves is not None and not (noise is not None or beam or knee_t or knee_p):
        fields = [(name, field) for name, field in (("tt", "T"), ("ee", "P")) if name[0] in spectra.lower()]
        limits = int(edges[0]), math.ceil(edges[-1]) - 1
        curves = {name: read_noise_curve(noise_curves, field, *limits) for name, field in fields}
    else:
        raise InputError("Give either --noise, with any beam and knees, or --noise-curves.")
    options: dict[str, Any] = dict(spectra=spectra, n_simulations=simulations, correlation=correlation)
    options |= dict(tolerance=tolerance, trials=trials, seed=seed, device=device)
    with progress_bars():
        advice = bandpowers.advise(splits, edges, curves, sky_fraction, **options)
    for index, parameter in enumerate(PARAMETERS):
        say(f"The {parameter}, in units of its error with the true covariance")
        rows = (
            [
                name,
                f"{o.negative:.2%}",
                *(f"{x[index]:z.2f}" for x in (o.error, o.shift, o.scatter, o.inflation)),
            ]
            for name, o in advice.outcomes.items()
        )
        table(
            ["scheme", "negative eigenvalues", "reported error", "shift", "extra scatter", "inflate by"], rows
        )
    verdict = "The mildest scheme that is enough" if advice.enough else "No scheme is enough. The best"
    say(f"{verdict} is {advice.scheme}: multiply its errors by {advice.inflation:.2f}.")


@app.command()
@plain_errors()
def study(
    folder: Annotated[Path, typer.Argument(help="Where results go. Run again to resume or extend.")],
    surveys: int = 600,
    splits: Annotated[str, typer.Option(help="Numbers of splits; the first is the main case.")] = "30,50,100",
    noise: Annotated[str, typer.Option(help="Depths in uK arcmin; the first is the main case.")] = "10,6.4,2",
    simulations: Simulations = 300,
    lmax: int = 3500,
    seed: Seed = 0,
    cobaya: Annotated[bool, typer.Option("--cobaya", help="Check one linearised fit with Cobaya.")] = False,
    workers: Workers = None,
    scheduler: Scheduler = None,
    shard: Shard = None,
    device: Device = None,
) -> None:
    """Repeat the study of Balkenhol & Reichardt (2022): its Tables A1 and A2 and Figures 1-4."""
    from torchlens.analysis.study import Settings, run_study
    from torchlens.analysis.study_figures import write_findings
    from torchlens.analysis.study_tables import Findings
    from torchlens.cli.show import say, written

    cases = _numbers(splits, "--splits", int), _numbers(noise, "--noise")
    settings, share = Settings(surveys, *cases, simulations, lmax, seed, cobaya), parse_shard(shard)
    with progress_bars():
        done = run_study(folder, settings, workers=workers, scheduler=scheduler, shard=share, device=device)
    if done is None:
        return say("This shard is done. The last one to finish writes the tables and figures.")
    paths = write_findings(folder, Findings(done))
    say(paths[0].read_text(encoding="utf-8"))
    written(paths)


def _numbers(text: str, option: str, kind: type = float) -> tuple:
    try:
        return tuple(map(kind, text.replace(":", ",").split(",")))
    except ValueError:
        raise InputError(
            f"{option} takes {'whole ' * (kind is int)}numbers, and {text!r} is not that."
        ) from None


def _edges(text: str) -> "NDArray":
    import numpy as np

    from torchlens.bandpowers.arrays import bin_edges

    numbers = _numbers(text, "--bins")
    if ":" not in text:
        return bin_edges(numbers)
    count = (numbers[1] - numbers[0]) / numbers[2] if len(numbers) == 3 and numbers[2] >= 1 else 0
    if not (1 <= count <= 1e5 and count == int(count)):
        raise InputError(
            f"--bins {text} is not FIRST:LAST:WIDTH with a whole number of bins, as 300:3500:50."
        )
    return bin_edges(np.linspace(numbers[0], numbers[1], int(count) + 1))


def _centres(text: str) -> "NDArray":
    from torchlens.bandpowers.files import read_array

    if _is_file(text):
        return _flat(read_array(text, "multipoles"))
    edges = _edges(text)
    return (edges[1:] + edges[:-1]) / 2


def _is_file(bins: str) -> bool:
    return bool(bins.strip("0123456789.,: -")) or Path(bins).is_file()


def _flat(values: "NDArray") -> "NDArray":
    """A table of one row or one column is a list."""
    return values.ravel() if values.ndim == 2 and 1 in values.shape else values


def _require(output: Path, overwrite: bool) -> None:
    from torchlens.analysis.outputs import require_writable

    if output.suffix != ".npz":
        raise InputError(f"The name of the output must end in .npz, and {output} does not.")
    require_writable([output], overwrite, "another --output")


def _save(output: Path, overwrite: bool, found: "Covariance", keep: str | None, **arrays: Any) -> None:
    import numpy as np

    from torchlens.writing import atomic

    found = found if keep is None else found.keep(keep)
    arrays |= {"covariance": found.matrix, "inverse": found.inverse, "eigenvalues": found.eigenvalues}
    arrays["bins"] = found.bins
    names = () if found.labels is None else found.labels.names
    with atomic(output, overwrite) as partial:
        np.savez(
            partial, **arrays, scheme=found.scheme, spectra=np.array(names, str), negative=found.negative
        )
    low, high = np.linalg.eigvalsh(found.correlation)[[0, -1]]
    print(f"Scheme {found.scheme}: {len(found.matrix)} band powers, {found.negative} negative eigenvalues.")
    print(f"The eigenvalues of the correlation matrix are from {low:.3g} to {high:.3g}.")
    if found.negative:
        print("Their directions have no weight in `inverse`. Use that, and do not invert `covariance`.")
    print(f"Wrote {output}")
