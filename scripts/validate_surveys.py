"""A seeded sweep of 40 sound surveys that are not presets, on a small sky.

python scripts/validate_surveys.py                       # all of them
python scripts/validate_surveys.py --only 0 1 17         # some
python scripts/validate_surveys.py --resume sweep.json   # keeps each result there, and skips those it has

For the co-add MAP of each: whether it reaches `tolerance=0.02`, whether the default result's gradient is
growing, and the default's CG steps over those of `s4-p` on the same mask.
"""

import argparse
import json
import time
from functools import cache
from pathlib import Path

import numpy as np
from measure import hardware, header, row

import torchlens as tl

SHRINK, COUNT, TOLERANCE = 32, 40, 0.02
# A last gradient this many times the least before it is growing. Quasi-Newton steps zigzag by less.
GROWING = 1.25
# HEALPix and CAR skies of about 48% and 12%.
MASKS = ("full", "wide", "deep", "car-wide", "car-deep")
# Changes to `s4-p`. The other surveys are drawn at random.
KNOWN = (
    ("full", {"lmax": 2000}),
    ("full", {"fields": "TP", "lmax_t": 3000}),
    ("full", {"fields": "TP", "lmax": 3000}),
    ("wide", {"lmax": 2000}),
    ("deep", {"fields": "TP", "lmax_t": 3000}),
    ("car-wide", {"stripes": (90, 50)}),
    ("car-wide", {"fields": "T", "noise_t": 10.0, "beam_fwhm": 1.4, "lmax": 3000, "stripes": (90, 50)}),
)


def survey(index):
    """The name of its mask, and its changes to `s4-p` at full size."""
    if index < len(KNOWN):
        return KNOWN[index]
    rng = np.random.default_rng([0, index])

    def pick(*values):
        return values[rng.integers(len(values))]

    mask, fields = MASKS[index % len(MASKS)], ("T", "P", "TP")[index % 3]
    lmax = pick(2000, 2500, 3000, 3500, 4000)
    changes = {
        "fields": fields,
        "noise_t": float(f"{0.5 * 40 ** rng.random():.2g}"),
        "beam_fwhm": pick(1.0, 1.4, 2.0, 3.0, 5.0),
        "lmin": pick(30, 100, 200),
        "lmax": lmax,
    }
    if fields == "TP" and lmax > 3000 and rng.random() < 0.7:
        changes["lmax_t"] = pick(2500, 3000)
    if fields == "TP" and rng.random() < 0.4:
        changes["lmin_t"] = pick(300, 500)
    if fields != "T" and rng.random() < 0.4:
        changes["lmin_b"] = pick(200, 300)
    if rng.random() < 0.4:
        knees = {"knee_t": pick(1000, 2000, 3000), "knee_p": pick(200, 500, 700)}
        changes |= {name: knee for name, knee in knees.items() if name[-1].upper() in fields}
    if mask.startswith("car") and rng.random() < 0.4:
        changes["stripes"] = pick((90, 50), (90, 0), (50, 50))
    return mask, changes


@cache
def footprint(name, shrink):
    """Pixels, a mask with holes of 5' in radius, 0.7 to the square degree, and a relative depth."""
    if name.startswith("car"):
        from pixell import enmap

        step = np.pi / round(5760 / shrink)
        band = [-60, 20] if name == "car-wide" else [-65, -15]
        shape, wcs = enmap.band_geometry(np.radians(band), res=step, variant="fejer1")
        columns = shape[1] if name == "car-wide" else shape[1] * 130 // 360
        pixels = tl.Car(*enmap.slice_geometry(shape, wcs, np.s_[:, :columns]))
    else:
        pixels = tl.Healpix(2 ** round(np.log2(2048 / shrink)))
    theta, phi = np.broadcast_arrays(*pixels.angles())

    def height(theta0, phi0):
        return np.cos(theta) * np.cos(theta0) + np.sin(theta) * np.sin(theta0) * np.cos(phi - phi0)

    mask = {
        "wide": (np.abs(height(1.1, 3.4)) > 0.3) & (theta > 1.2),
        "deep": height(2.4, 0.5) > 0.76,
        "car-wide": np.abs(height(1.1, 3.4)) > 0.2,
        "car-deep": np.ones(pixels.shape, bool),
    }[name]
    for z, turn in np.random.default_rng(1).uniform(-1, 1, (round(0.7 * 41253 / shrink**2), 2)):
        mask &= height(np.arccos(z), np.pi * turn) < np.cos(np.radians(shrink * 5 / 60))
    return pixels, mask, 1 + 0.6 * np.sin(3 * phi) * np.cos(5 * theta)


def small(mask, changes, shrink=SHRINK):
    """The theory and the experiment."""
    changes = dict(changes)
    stripes = changes.pop("stripes", None)
    experiment = tl.Experiment.preset("s4-p", **changes).shrunk(shrink)
    if mask != "full":
        pixels, seen, depth = footprint(mask, shrink)
        ivar = np.multiply.outer(1 / experiment.white_power(), depth * pixels.area)
        experiment = experiment.replace(
            mask=pixels.wrap(seen),
            ivar=pixels.wrap(ivar if experiment.fields == "TP" else ivar[0]),
            pixel_window=True,
            stripes=stripes and tuple(width / shrink for width in stripes),
        )
    return tl.Theory.planck2018().shrunk(shrink), experiment


def measure(mask, changes, shrink=SHRINK, converge=True):
    """Of the default MAP and, if `converge`, of one with a tolerance. A MAP that fails leaves its error."""
    theory, experiment = small(mask, changes, shrink)
    rec = tl.Reconstructor(theory, experiment, mean_field_sims=4, map_mean_field_sims=0)
    data, found = rec.prepare(tl.simulate(theory, experiment, 1).splits), {}
    try:
        history = rec.iterative(data, cross=False).history
        gradients = [step.gradient for step in history]
        found["steps"], found["cg"] = len(history), sum(step.cg_steps[0] for step in history)
        found["growth"] = gradients[-1] / min(gradients[:-1], default=gradients[-1])
        if converge:
            found["converged"] = len(rec.iterative(data, cross=False, tolerance=TOLERANCE).history)
    except tl.ConvergenceError as error:
        found["error"] = str(error)
    return found


@cache
def preset_steps(mask, shrink=SHRINK):
    return measure(mask, {}, shrink, converge=False)["cg"]


def described(index):
    mask, changes = survey(index)
    return mask, ", ".join(f"{name}={value}" for name, value in changes.items())


def summarise(results):
    failed = [index for index, found in results.items() if "error" in found]
    growing = [index for index, found in results.items() if found.get("growth", 0) > GROWING]
    ratios = {index: found["ratio"] for index, found in results.items() if "ratio" in found}
    print(
        f"\nOf {len(results)} surveys, these failed: {failed}; and these have a growing gradient: {growing}."
    )
    for index in failed:
        print(f"{index}: {results[index]['error']}")
    above = [sum(ratio > limit for ratio in ratios.values()) for limit in (2, 4)]
    print(f"{above[0]} take over twice the CG steps of s4-p, and {above[1]} over 4 times. The worst:")
    header("Survey", "Mask", "`s4-p` with", "CG steps", "Over `s4-p`")
    for index in sorted(ratios, key=ratios.get, reverse=True)[:5]:
        row(index, *described(index), results[index]["cg"], ratios[index])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", type=int, nargs="+", default=range(COUNT), help="the surveys' numbers")
    parser.add_argument("--resume", type=Path, help="a JSON file of results, from the same options")
    parser.add_argument("--shrink", type=int, default=SHRINK)
    parser.add_argument("--default-only", action="store_true", help="skip the MAP with a tolerance")
    args = parser.parse_args()
    print(hardware())
    results = {}
    if args.resume and args.resume.exists():
        results = {int(index): found for index, found in json.loads(args.resume.read_text()).items()}
    names = "Steps", "Last gradient over least", "CG steps", "Over `s4-p`", f"Steps to {TOLERANCE}"
    header("Survey", "Mask", "`s4-p` with", *names, "CPU seconds")
    for index in args.only:
        if index not in results:
            (mask, changes), clock = survey(index), time.process_time()
            found = results[index] = measure(mask, changes, args.shrink, not args.default_only)
            found["cpu"] = time.process_time() - clock
            if "cg" in found:
                found["ratio"] = found["cg"] / preset_steps(mask, args.shrink)
            if args.resume:
                args.resume.write_text(json.dumps(results))
        keys = "steps", "growth", "cg", "ratio", "converged", "cpu"
        row(index, *described(index), *(results[index].get(key, "-") for key in keys))
    summarise({index: results[index] for index in args.only})


if __name__ == "__main__":
    main()
