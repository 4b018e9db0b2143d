"""Time every transform and estimator on every engine present, beside ducc0 and lenspyx.

    python scripts/benchmark.py --shrink 4
    python scripts/benchmark.py --only large sky      the largest transforms and a whole sky, for a card

Errors are against the ducc engine in double precision: relative rms for transforms, and for estimators
the worst band's distance in posterior standard deviations, at equal numbers of steps.
"""

import argparse
from functools import partial
from importlib.util import find_spec
from itertools import product

import ducc0
import numpy as np
import torch
from measure import distances, hardware, header, measured, relative_error, row

import torchlens as tl
from torchlens import sphere
from torchlens.model.random import white_alm
from torchlens.sphere.engines.ducc import geometry

COLUMNS = "Points", "lmax", "Spin", "Code", "Batch", "Synthesis, s", "Adjoint, s", "Errors", "Peak GiB"


def engines(precision):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    found = [("cpu", "ducc")]
    found += [(device, "harmonics")] * (find_spec("torch_harmonics") is not None)
    found += [(device, "triton")] * (device == "cuda")
    return [sphere.get_engine(*choice, precision) for choice in found]


def ducc_calls(grid, lmax, spin, displacement):
    """Plain single-precision ducc0, without the rotation of deflected spin fields."""
    if displacement is None:
        options = geometry(grid) | {"lmax": lmax, "spin": spin}
        return partial(ducc0.sht.synthesis, **options), partial(ducc0.sht.adjoint_synthesis, **options)
    points = ducc0.misc.get_deflected_angles(deflect=displacement.numpy().T, **geometry(grid))
    options = {
        "loc": points,
        "lmax": lmax,
        "spin": spin,
        "epsilon": 3e-6,
        "nthreads": torch.get_num_threads(),
    }
    return partial(ducc0.sht.synthesis_general, **options), partial(
        ducc0.sht.adjoint_synthesis_general, **options
    )


def lenspyx_call(grid, deflection, spin):
    from lenspyx.remapping import deflection as lenspyx_deflection
    from lenspyx.remapping.utils_geom import Geom

    rings = geometry(grid)
    points = Geom(grid.theta, grid.phi0, rings["nphi"], rings["ringstart"], grid.weights)
    lens = lenspyx_deflection(
        points, deflection.numpy(), None, numthreads=rings["nthreads"], epsilon=3e-6, single_prec=True
    )
    return lambda alm: np.reshape(lens.gclm2lenmap(alm, None, spin, False), (-1, grid.npix))


def deflection_alm(theory, lmax):
    """Of the displacement, `sqrt(L (L + 1)) phi`."""
    phi, exact = theory.phi[: lmax + 1], sphere.get_engine("cpu", "ducc", "double")
    ell = np.arange(phi.size)
    return sphere.almxfl(white_alm(("phi",), 1, lmax, exact)[0, 0], np.sqrt(ell * (ell + 1) * phi))


def compare(name, grid, lmax, deflection, spins, batches, chosen):
    """Rows for one transform: on each of the `chosen` engines, and by ducc0 and lenspyx."""
    exact, displacement = sphere.get_engine("cpu", "ducc", "double"), None
    if deflection is not None:
        displacement = exact.rings(grid, lmax).synthesis(torch.stack([deflection, 0 * deflection]), 1)

    def made(engine):
        if displacement is None:
            return engine.rings(grid, lmax)
        return engine.displaced(grid, lmax, engine.tensor(displacement))

    reference = made(exact)
    for spin in spins:
        alm = white_alm(("sky",), 2 if spin else 1, lmax, exact)[0]
        maps = reference.synthesis(alm, spin)
        back, case = reference.adjoint(maps, spin), (name, lmax, spin)
        for engine, count in product(chosen, batches):
            try:
                transform, repeats = made(engine), 4 if engine.device.type == "cuda" else 2
                batch = [
                    engine.tensor(x, x.is_complex()).expand(count, -1, -1).contiguous() for x in (alm, maps)
                ]
                there = measured(partial(transform.synthesis, batch[0], spin), engine.device, repeats)
                errors = [relative_error(there[0][-1], maps)]
                here = measured(partial(transform.adjoint, batch[1], spin), engine.device, repeats)
                errors.append(relative_error(here[0][-1], back))
                times = there[1] / count, here[1] / count
                row(*case, engine.name, count, *times, errors, max(there[2], here[2]))
                del transform, batch, there, here
            except tl.TorchlensError:
                row(*case, engine.name, count, "refused", "refused", "", "")
        single = alm.numpy().astype(np.complex64), maps.numpy().astype(np.float32)
        synthesis, adjoint = ducc_calls(grid, lmax, spin, displacement)
        there, here = (
            measured(partial(synthesis, alm=single[0]), repeats=2),
            measured(partial(adjoint, map=single[1]), repeats=2),
        )
        comparable = displacement is None or spin == 0
        errors = [relative_error(there[0], maps), relative_error(here[0], back)] if comparable else ""
        row(*case, "ducc0", 1, there[1], here[1], errors, max(there[2], here[2]))
        if displacement is not None and find_spec("lenspyx"):
            there = measured(partial(lenspyx_call(grid, deflection, spin), single[0]), repeats=2)
            row(*case, "lenspyx", 1, there[1], "", relative_error(there[0], maps), there[2])
        del there, here


def transforms(theory, experiment, args):
    lmax = experiment.lmax_unlensed
    gauss, healpix = sphere.Grid.gauss_legendre(lmax), sphere.Grid.healpix(2 ** round(np.log2(lmax / 2)))
    options = args.spins, [args.batch], engines(args.precision)
    header(*COLUMNS)
    compare("Gauss-Legendre", gauss, lmax, None, *options)
    compare("HEALPix", healpix, lmax, None, *options)
    compare("Deflected", gauss, lmax, deflection_alm(theory, lmax), *options)


def large(theory, experiment, args):
    """The two transforms for which other GPU codes have published times."""
    chosen, lmax = [sphere.get_engine(None, args.engine, args.precision)], 5104 // args.shrink - 1
    grid, nside = sphere.Grid.gauss_legendre(lmax), 2048 // args.shrink
    header(*COLUMNS)
    compare(f"{grid.npix / 1e6:.3g} M deflected", grid, lmax, deflection_alm(theory, lmax), [0], [1], chosen)
    compare(f"HEALPix {nside}", sphere.Grid.healpix(nside), 3 * nside - 1, None, [2], [1, 8], chosen)


def whole_sky(rec, data, **options):
    """The co-add's MAP and that of every pair."""
    return rec.iterative(data, False, **options), rec.pairs(data, **options)


def sky(theory, experiment, args):
    backend = {"engine": args.engine, "precision": args.precision}
    rec, splits = (
        tl.Reconstructor(theory, experiment, **backend),
        tl.simulate(theory, experiment, **backend).splits,
    )
    header(f"Co-add and six pair MAPs, {args.preset}, lmax {experiment.lmax}", "Seconds", "Steps", "Peak GiB")
    for name in ("The first sky, with all set-up", "A later sky"):
        (coadd, pairs), seconds, peak = measured(
            lambda: whole_sky(rec, rec.prepare(splits)), rec.engine.device
        )
        row(name, seconds, [len(found.history) for found in (coadd, *pairs.estimates.values())], peak)
    if not args.no_errors:
        header("MAP", "Distances from the maximum")
        data = rec.prepare(splits)
        for name, found, subset in (("Co-add", coadd, None), ("Pair", pairs.estimates[0, 1], (0, 1))):
            maximum = rec.iterative(data, bool(subset), subset=subset, tolerance=0.02).phi_wiener
            row(name, distances(found.phi_wiener, maximum, data.estimators.posterior.curvature, args.shrink))


def estimators(theory, experiment, args):
    splits = tl.simulate(theory, experiment, device="cpu").splits
    exact = tl.Reconstructor(theory, experiment, device="cpu", precision="double")
    curvature = exact.prepare(splits).estimators.posterior.curvature
    header(f"Estimator, {args.preset}, lmax {experiment.lmax}", "Engine", "Seconds", "Distance", "Peak GiB")
    for name in (*tl.ESTIMATORS, "six pair MAPs"):
        expected = None
        for engine in engines(args.precision):
            rec = tl.Reconstructor(
                theory, experiment, device=engine.device, engine=engine.name, precision=args.precision
            )
            work = (
                partial(rec.estimate, splits, name) if name in tl.ESTIMATORS else partial(rec.pairs, splits)
            )
            try:
                found, seconds, peak = measured(work, engine.device, 2 if engine.device.type == "cuda" else 1)
            except tl.TorchlensError:
                row(name, engine.name, "refused", "", "")
                continue
            kind, subset = (name, None) if name in tl.ESTIMATORS else ("map-cross", (0, 1))
            found = found.estimates[subset] if subset else found
            if expected is None and not args.no_errors:
                expected = exact.estimate(splits, kind, subset=subset, steps=len(found.history) or None)
            error = (
                max(distances(found.phi_wiener, expected.phi_wiener, curvature, args.shrink))
                if expected
                else ""
            )
            row(name, engine.name, seconds, error, peak)


def main():
    parts = {part.__name__: part for part in (transforms, estimators, large, sky)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", default="s4-p")
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("--precision", default="single")
    parser.add_argument("--spins", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--batch", type=int, default=1, help="maps in one call; times are for each")
    parser.add_argument("--only", nargs="+", choices=parts, default=["transforms", "estimators"])
    parser.add_argument("--engine", help="for `large` and `sky`, in place of the default")
    parser.add_argument("--no-errors", action="store_true", help="skip the estimators' slow reference")
    args = parser.parse_args()
    theory, experiment = tl.Theory.planck2018(), tl.Experiment.preset(args.preset)
    print(hardware())
    for name in args.only:
        parts[name](theory.shrunk(args.shrink), experiment.shrunk(args.shrink), args)


if __name__ == "__main__":
    main()
