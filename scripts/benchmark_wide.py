"""Time each command and public call, as a multiple of the time that it spends in transforms.

    python scripts/benchmark_wide.py --lmax 200 997 --splits 2 4 8 [--only qe map]

The sky is the preset shrunk to about each lmax. The last column gives the time outside transforms in units
of one spin-2 ring transform at that lmax. `host` is the work that stays on the CPU whatever the device.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measure import Stopwatch, hardware, header, measured, row

import torchlens as tl
from torchlens.analysis.config import parse_config
from torchlens.analysis.run import Run
from torchlens.analysis.store import Store, Task
from torchlens.io import read_splits, write_map
from torchlens.sphere import Engine, Grid, Transform, get_engine, n_alm

PRESETS = {"T": "so-t", "P": "s4-p", "TP": "so-tp"}
TRANSFORMS = {
    "transforms": [(Transform, name) for name in ("synthesis", "adjoint", "gradient")],
    "plans": [(Engine, "displaced")],
}
FIRST_CALL = """
import torchlens as tl
sky = tl.Theory.planck2018().shrunk(200), tl.Experiment.preset("s4-p").shrunk(200)
tl.Reconstructor(*sky).iterative(tl.simulate(*sky).splits, steps=1)
"""


def survey(fields, lmax):
    experiment = tl.Experiment.preset(PRESETS[fields])
    k = max(experiment.lmax // lmax, 1)
    return tl.Theory.planck2018().shrunk(k), experiment.shrunk(k).replace(lmax=lmax)


def healpix(lmax):
    return tl.Healpix(2 ** int(np.ceil(np.log2(lmax / 2))))


def start(lmax, n_splits, folder):
    def python(*arguments, **variables):
        command = [sys.executable, *arguments]
        return partial(
            subprocess.run, command, env=os.environ | variables, check=True, stdout=subprocess.PIPE
        )

    yield "`torchlens --help`", python("-m", "torchlens", "--help")
    yield "Import torch", python("-c", "import torch")
    yield "Import the estimators", python("-c", "from torchlens import Reconstructor")
    caches = dict.fromkeys(("NUMBA_CACHE_DIR", "TRITON_CACHE_DIR"), str(folder))
    yield "A tiny MAP in a new process, compiling", python("-c", FIRST_CALL, **caches)
    yield "The same, once compiled", python("-c", FIRST_CALL, **caches)


def files(lmax, n_splits, folder):
    theory, experiment = survey("P", lmax)
    experiment, pixels = experiment.replace(pixel_window=True), healpix(lmax)
    made = yield f"Simulate P on {pixels}", partial(tl.simulate, theory, experiment, n_splits, pixels=pixels)
    paths = [folder / f"split{index}.fits" for index in range(n_splits)]
    yield "Write them", lambda: [write_map(*item, pixels) for item in zip(paths, made.splits, strict=True)]
    splits = yield "Read them", partial(read_splits, paths, "P")
    yield "Prepare them", partial(tl.Reconstructor(theory, experiment).prepare, splits.values)


def estimates(kind, lmax, n_splits, folder):
    for fields in PRESETS:
        theory, experiment = survey(fields, lmax)
        sky = yield f"Simulate {fields}", partial(tl.simulate, theory, experiment, n_splits)
        rec = tl.Reconstructor(theory, experiment)
        data = yield f"Prepare {fields}", partial(rec.prepare, sky.splits)
        yield f"{kind} {fields}, with set-up", partial(rec.estimate, data, kind)
        yield f"{kind}-cross {fields}", partial(rec.estimate, data, f"{kind}-cross")
        if kind == "qe":
            yield f"qe {fields} of every pair", partial(rec.pairs, data, kind)


def masked(lmax, n_splits, folder):
    from pixell import enmap

    band = enmap.band_geometry(np.radians([-60, 20]), res=np.pi / (2 * lmax), variant="fejer1")
    for fields, pixels in (("P", healpix(lmax)), ("T", tl.Car(*band))):
        (theory, experiment), (theta, phi) = survey(fields, lmax), pixels.angles()
        mask = pixels.wrap(
            (np.abs(0.8 * np.sin(theta) * np.cos(phi) + 0.6 * np.cos(theta)) > 0.3).astype("f4")
        )
        experiment = experiment.replace(mask=mask, pixel_window=True)
        sky = yield (
            f"Simulate {fields} on masked {type(pixels).__name__}",
            partial(tl.simulate, theory, experiment, n_splits),
        )
        rec = tl.Reconstructor(theory, experiment, mean_field_sims=8, map_mean_field_sims=0)
        data = yield "Prepare them", partial(rec.prepare, sky.splits)
        yield "qe, with set-up", partial(rec.estimate, data, "qe", mean_field=False)
        yield "qe-cross, and a mean field of eight simulations", partial(rec.estimate, data, "qe-cross")
        yield "map-cross", partial(rec.estimate, data, "map-cross")


def run(lmax, n_splits, folder):
    k, names = survey("P", lmax)[1].shrink, tl.ESTIMATORS if n_splits >= 4 else ["qe", "map"]
    tables = {
        "experiment": {"preset": PRESETS["P"], "lmax": k * lmax},
        "simulation": {"n_splits": n_splits},
        "run": {"simulations": 4, "rdn0_simulations": 2, "n1_simulations": 2, "report": False},
    }
    config = parse_config({"output": folder, "shrink": k, "estimators": list(names), **tables})
    work = yield "Run: start", partial(Run, config)
    job, plan = work.job, work._plan()
    yield "Run: setup", lambda: job.shared
    for task in (
        job.data,
        plan.skies[0],
        plan.draws[0],
        plan.n1[0],
        *plan.skies[1:],
        plan.draws[1],
        plan.n1[1],
    ):
        yield task.index == 0 and f"Run: {task.kind}", partial(job.store.compute, task, partial(job, task))
    yield "Run: rdn0, of data that it has filtered", partial(job, plan.draws[0])
    yield "Run: collection", work.execute
    yield "Run: report", partial(tl.report, folder)


def host(lmax, n_splits, folder):
    for fields in PRESETS:
        forecast = tl.Forecast(*survey(fields, lmax), n_splits=n_splits)
        for curve in ("n0", "n1"):
            work = partial(list, map(getattr(forecast, curve), tl.ESTIMATORS))
            yield f"Forecast {fields}: {curve.upper()} of four estimators", work
    store, task = Store(folder), Task("sky", 0, "key")
    maps = {str(index): np.ones(n_alm(lmax), np.complex64) for index in range(6)}
    yield "Save a masked sky's six maps", partial(store.save, task, maps, 0.0)
    yield "Load them", partial(store.load, task)


def covariance(lmax, n_splits, folder):
    centres, random = np.arange(25, lmax, 50.0), np.random.default_rng(0)
    shape, count = (3, len(centres)), max(n_splits, 4)
    cross, simulations = random.normal(1, 0.1, (count, count, *shape)), random.normal(1, 0.1, (300, *shape))
    cross, names = (cross + cross.swapaxes(0, 1)) / 2, "TT,TE,EE"
    work = partial(tl.bandpowers.measure, cross, simulations, centres, names)
    yield f"Covariance of {count} splits", lambda: work().covariance("moderate").inverse


GROUPS = {"qe": partial(estimates, "qe"), "map": partial(estimates, "map")}
GROUPS |= {group.__name__: group for group in (start, files, masked, run, host, covariance)}


def time_group(group, lmax, n_splits):
    """A group yields the name of a row, or none, and its work. It is sent the result."""
    engine, result = get_engine(), None
    rings, alm = (
        engine.rings(Grid.gauss_legendre(lmax), lmax),
        engine.tensor(torch.ones(2, n_alm(lmax)), True),
    )
    unit = measured(partial(rings.synthesis, alm, 2), engine.device, 2)[1]
    with tempfile.TemporaryDirectory() as folder, suppress(StopIteration):
        rows = group(lmax, n_splits, Path(folder))
        while True:
            name, work = rows.send(result)
            with Stopwatch(TRANSFORMS, engine.device) as watch:
                result, seconds, peak = measured(work, engine.device)
            inside, calls = watch.seconds["transforms"] + watch.seconds["plans"], watch.calls["transforms"]
            if name:
                multiple = seconds / inside if calls else ""
                row(name, lmax, n_splits, seconds, peak, calls, multiple, (seconds - inside) / unit)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lmax", type=int, nargs="+", default=[200])
    parser.add_argument("--splits", type=int, nargs="+", default=[4])
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=list(GROUPS))
    args = parser.parse_args()
    print(hardware())
    exec(f"import healpy{FIRST_CALL}", {})  # so that compilation and these imports count only in `start`
    header("Work", "lmax", "Splits", "Seconds", "Peak GiB", "Transforms", "Multiple", "The rest")
    for name in args.only:
        for lmax in args.lmax[: 1 if name == "start" else None]:
            for n_splits in args.splits[: 1 if name in ("start", "host") else None]:
                time_group(GROUPS[name], lmax, n_splits)


if __name__ == "__main__":
    main()
