"""Measurements of the pixel filter that take too long for the tests.

python scripts/validate_masked.py correlation     # the MAP on 40% of a small sky, beside the full sky's
python scripts/validate_masked.py preconditioner  # time to equal error, beside a diagonal preconditioner
python scripts/validate_masked.py patch           # a field on its patch, beside the whole sphere
python scripts/validate_masked.py mean_field      # the error of the QE's mean field
python scripts/validate_masked.py band            # an ACT-like CAR band at lmax 3000
"""

import argparse
import contextlib
import time
from functools import partial
from unittest import mock

import healpy as hp
import numpy as np
from footprints import FOOTPRINTS, distances, survey
from measure import hardware, header, measured, row
from pixell import enmap

import torchlens as tl
from torchlens.estimators.mean_field import QE_ERROR
from torchlens.estimators.split_algebra import legs
from torchlens.sphere import almxfl, spectrum


def small(preset, k):
    return tl.Theory.planck2018().shrunk(k), tl.Experiment.preset(preset, pixel_window=True).shrunk(k)


def height(pixels, theta0, phi0):
    """The cosine of each pixel's angle from a direction."""
    theta, phi = pixels.angles()
    return np.cos(theta) * np.cos(theta0) + np.sin(theta) * np.sin(theta0) * np.cos(phi - phi0)


def with_holes(mask):
    """0.7 sources in each square degree, cut to 5' on CAR pixels of 2'."""
    y, x = np.mgrid[-2:3, -2:3]
    for j, i in np.random.default_rng(0).integers(3, np.subtract(mask.shape, 3), (mask.size // 1300, 2)):
        mask[j - 2 : j + 3, i - 2 : i + 3] &= np.hypot(y, x) > 2.5
    return mask


def act_like(experiment):
    """Declinations -60 to 20 in pixels of 2', less the Galaxy and 5' holes, four times deeper in places."""
    k = experiment.shrink
    pixels = tl.Car(*enmap.band_geometry(np.radians([-60, 20]), res=np.radians(2 * k / 60), variant="fejer1"))
    theta, phi = pixels.angles()
    mask = np.abs(height(pixels, np.radians(62.9), np.radians(192.9))) > np.sin(np.radians(12))
    mask = with_holes(mask)
    depth = (1 + 0.6 * np.sin(3 * phi) * np.cos(5 * theta)) * pixels.area / experiment.white_power()[0]
    return experiment.replace(mask=pixels.wrap(mask), ivar=pixels.wrap(depth))


def ragged(experiment):
    """Half of a HEALPix sky, in islands with winding shores, at a scanning satellite's depth."""
    pixels, ell = tl.Healpix(128), np.arange(31)
    alm = [1, 1j] @ np.random.default_rng(0).normal(size=(2, hp.Alm.getsize(30)))
    mask = hp.alm2map(hp.almxfl(alm, (ell > 1) / (1.0 + ell) ** 2), pixels.nside) > 0
    return experiment.replace(mask=mask, ivar=tl.scan_ivar(experiment, pixels))


def planck_like(experiment):
    """A HEALPix sky less a Galaxy with a bulge and 60 sources, at a scanning satellite's depth."""
    pixels = tl.Healpix(128)
    theta, phi = pixels.angles()
    mask = np.abs(np.cos(theta)) > 0.3 + 0.15 * np.cos(phi) + 0.05 * np.sin(5 * phi)
    for direction in np.random.default_rng(1).normal(size=(60, 3)):
        mask[
            hp.query_disc(128, direction / np.linalg.norm(direction), np.radians(experiment.shrink / 10))
        ] = False
    return experiment.replace(mask=mask, ivar=tl.scan_ivar(experiment, pixels))


def deep_field(experiment):
    """One CAR field of 150 by 70 degrees with holes, whose depth falls tenfold towards its sides."""
    k = experiment.shrink
    shape, wcs = enmap.band_geometry(np.radians([-65, 5]), res=np.radians(2 * k / 60), variant="fejer1")
    pixels = tl.Car(*enmap.slice_geometry(shape, wcs, np.s_[:, : shape[1] * 150 // 360]))
    depth = (1.4 - 1.26 * np.linspace(-1, 1, pixels.nx) ** 2) * pixels.area / experiment.white_power()[0]
    mask = with_holes(np.ones(pixels.shape, bool))
    return experiment.replace(mask=pixels.wrap(mask), ivar=pixels.wrap(depth))


def two_fields(experiment):
    """Two round HEALPix fields with 40 sources, of radius 50 and 30 degrees, deepest at their centres."""
    pixels = tl.Healpix(128)
    radii = [
        np.arccos(height(pixels, *centre)) / size for centre, size in (((2.3, 0), 0.87), ((1, 2.5), 0.52))
    ]
    radius = np.minimum(*radii)
    mask = radius < 1
    for centre in np.random.default_rng(2).choice(np.flatnonzero(mask), 40):
        mask[hp.query_disc(128, hp.pix2vec(128, centre), np.radians(experiment.shrink / 10))] = False
    depth = 2 * np.exp(-1.6 * radius**2) * pixels.area / experiment.white_power()[0]
    return experiment.replace(mask=mask, ivar=depth)


def atmosphere(experiment):
    """The ACT-like band, with 1/f noise whose knees are at l = 3000 in T and 500 in polarisation."""
    return act_like(experiment.replace(knee_t=3000 / experiment.shrink, knee_p=500 / experiment.shrink))


SURVEYS = {one.__name__: one for one in (planck_like, two_fields, deep_field, act_like, atmosphere, ragged)}


def correlation(args):
    header("Case", "Seed", "Steps", "Masked", "Full sky", "Ratio")
    pixels = tl.Healpix(128)
    for preset, k in (("s4-p", 20), ("act-t", 15)):
        theory, experiment = small(preset, k)
        angle, ell = np.arccos(height(pixels, 0.9, 0.0)), np.arange(experiment.lmax + 1.0)
        edge = np.arccos(1 - 2 * 0.4)
        inner = angle < edge - np.radians(0.5 * k)  # half a degree of the real sky
        recs = [tl.Reconstructor(theory, one) for one in (experiment.replace(mask=angle < edge), experiment)]
        for seed in range(args.skies):
            sky = tl.simulate(theory, experiment.replace(mask=np.ones(pixels.shape)), 4, seed)
            found = [rec.iterative(sky.splits) for rec in recs]
            potentials = (sky.phi, *(one.phi_wiener for one in found))
            maps = [hp.alm2map(almxfl(phi, ell * (ell + 1)).cpu().numpy(), 128)[inner] for phi in potentials]
            masked, whole = np.corrcoef(maps)[0, 1:]
            row(f"{preset}, shrink {k}", seed, len(found[0].history), masked, whole, masked / whole)


class Filtering:
    """One sky's Wiener filter, at its true deflection or at none."""

    def __init__(self, theory, experiment, sky, deflected, precision="single"):
        data = tl.Reconstructor(theory, experiment, precision=precision).prepare(sky.splits)
        self.posterior, self.legs = data.estimators.posterior, legs(data.weighted, data.weights, (0,), False)
        phi = data.noise.engine.tensor(sky.phi, complex=True)
        self.form = self.posterior.deflected(phi, 1.2) if deflected else self.posterior.undeflected()
        self.wiener, self.lensing = self.form.wiener, self.form.lensing

    def solve(self, error):
        return self.form.filter(self.legs.data, error)

    def gradient(self, found):
        return self.form.gradient(found)[0]

    def distance(self, found, exact):
        """Of its gradient, in posterior standard deviations."""
        curvature = self.posterior.curvature[2:] * self.posterior.noise.sky_fraction
        squares = spectrum(self.gradient(found) - exact).cpu().numpy()[2:] / curvature
        return float(np.average(squares, weights=np.arange(squares.size) + 2.5)) ** 0.5

    def timed(self, error):
        start = time.process_time()
        return self.solve(error), time.process_time() - start

    def until(self, exact, target):
        """The loosest solve whose gradient is that close to `exact`: what it asks for, its steps and time."""
        error = 16 * target
        for _ in range(30):
            vars(self.wiener).pop("preconditioner", None)
            found, seconds = self.timed(error)
            excess = self.distance(found, exact) / target
            if excess < 1:
                return error, found.steps[0], seconds
            error /= max(1.2, excess**0.8)
        raise SystemExit("The gradient does not converge.")


@contextlib.contextmanager
def diagonal():
    with (
        mock.patch("torchlens.model.preconditioner.Blobs", lambda *_: None),
        mock.patch("torchlens.model.slip.WORTH_MENDING", np.inf),
        mock.patch("torchlens.model.wiener.MAX_STEPS", 10**5),
    ):
        yield


def preconditioner(args):
    """Times are the CPU's. "Left" is the gradient's error over the error that the filter was asked for."""
    names = "Case", "Mask", "Deflected", "Left", "Steps", "Seconds", "Diagonal: steps", "Seconds"
    header(*names, "Ratio", "Without set-up")
    for preset in args.presets:
        for name in args.masks:
            theory, experiment = small(preset, args.shrink or 20)
            experiment = SURVEYS[name](experiment)
            sky = tl.simulate(theory, experiment, 1)
            for deflected in (False, True):
                filtering = Filtering(theory, experiment, sky, deflected)
                exact = filtering.gradient(filtering.solve(args.error / 30))
                left = filtering.distance(filtering.solve(QE_ERROR), exact) / QE_ERROR
                error, steps, seconds = filtering.until(exact, args.error)
                again = filtering.timed(error)[1]
                with diagonal():
                    _, their_steps, theirs = filtering.until(exact, args.error)
                ratios = theirs / seconds, theirs / again
                row(preset, name, deflected, left, steps, seconds, their_steps, theirs, *ratios)


def patch(args):
    edges = (2, 20, 40, 100, 200, 500, 1000)
    header("Case", "Mask", "Copies", "Estimate", f"Distances for kL from {edges}")
    for preset in args.presets:
        for name in args.footprints or ["deep"]:
            theory, experiment = survey(name, args.shrink or 8, 1, preset)
            splits = tl.simulate(theory, experiment, 2, 1).splits
            recs = [tl.Reconstructor(theory, experiment, whole_sphere=whole) for whole in (False, True)]
            data = [rec.prepare(splits) for rec in recs]
            options = {"mean_field": recs[0].quadratic(data[0]).mean_field, "tolerance": args.tolerance}
            for estimator in ("qe-cross", "map-cross"):
                found = [
                    rec.estimate(one, estimator, **options).phi_wiener
                    for rec, one in zip(recs, data, strict=True)
                ]
                apart = distances(*found, data[0].estimators.posterior.curvature, experiment, edges)
                row(preset, name, experiment.patch.repeats, estimator, apart)


def mean_field(args):
    """Two independent means of many skies stand for the truth, so their scatter drops out."""
    header("Case", "Mask", "Seconds", "Error power over N0, for kL below 200, 500, 1000 and above")
    for preset in args.presets:
        for name in args.footprints or ["wide", "deep"]:
            theory, experiment = survey(name, args.shrink or 20, 1, preset)
            rec = tl.Reconstructor(theory, experiment)
            data = rec.prepare(tl.simulate(theory, experiment, 2).splits)
            found, seconds, _ = measured(partial(rec.quadratic, data))
            whole = tl.Reconstructor(theory, experiment, whole_sphere=True)
            draw = partial(
                whole.prepare(tl.simulate(theory, experiment, 2).splits).estimators._quadratic_draw, 0.0
            )
            truths = [sum(draw(("truth", half, index))[0] for index in range(40)) / 40 for half in range(2)]
            errors = (almxfl(found.mean_field, found.response) - truth for truth in truths)
            power, ell = (
                spectrum(*errors).cpu().numpy()[2:] / found.response[2:],
                np.arange(2, experiment.lmax + 1),
            )
            bands = np.digitize(experiment.shrink * ell, [200, 500, 1000])
            means = np.bincount(bands, power * (ell + 0.5)) / np.bincount(bands, ell + 0.5)
            row(preset, name, seconds, list(means / data.sky_fraction))


def band(args):
    theory, experiment = small("act-t", args.shrink or 1)
    experiment = act_like(experiment)
    print(f"{experiment.pixels}; sky fraction {experiment.coverage.sky_fraction:.2f}")
    header("Work", "Steps", "Seconds", "Peak GiB")
    device = tl.sphere.get_engine().device
    sky, *cost = measured(partial(tl.simulate, theory, experiment, 1), device)
    row("Simulating a map", "", *cost)
    for name, deflected, error in (("QE's filter", False, QE_ERROR), ("MAP's filter, from zero", True, 0.1)):
        filtering, *cost = measured(partial(Filtering, theory, experiment, sky, deflected), device)
        row("Set-up", "", *cost)
        found, *cost = measured(partial(filtering.solve, error), device)
        row(name, found.steps[0], *cost)
        del filtering, found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = {part.__name__: part for part in (correlation, preconditioner, patch, mean_field, band)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--skies", type=int, default=3)
    parser.add_argument("--error", type=float, default=0.002, help="of the gradient, in standard deviations")
    parser.add_argument("--shrink", type=int, help="by default 1 for the band, 8 for the patch, and else 20")
    parser.add_argument("--tolerance", type=float, default=0.05, help="of the MAPs on a patch")
    parser.add_argument("--footprints", nargs="+", choices=FOOTPRINTS)
    parser.add_argument("--presets", nargs="+", default=["s4-p", "act-t"])
    parser.add_argument("--masks", nargs="+", choices=SURVEYS, default=SURVEYS)
    args = parser.parse_args()
    print(hardware())
    parts[args.part](args)


if __name__ == "__main__":
    main()
