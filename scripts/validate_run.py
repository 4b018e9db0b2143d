"""The commands on a masked survey, from FITS files: their time, their memory and the amplitude found.

    python scripts/validate_run.py FOLDER               # `run` on a deep field, with qe-cross and map-cross
    python scripts/validate_run.py FOLDER --part pair   # `reconstruct` of one pair MAP on a wide survey

The files stay in FOLDER, where a stopped `run` goes on.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import healpy as hp
import numpy as np
from footprints import on_car, survey
from measure import hardware, header, row

import torchlens as tl

SHARED = """\
shrink = {shrink}
estimators = {estimators}
[experiment]
preset = "s4-p"
pixel_window = true
ivar = "ivar.fits"
[data]
splits = {splits}
"""
RUN = """\
[reconstruction]
partitions = 1
[run]
simulations = {simulations}
rdn0_simulations = {rdn0}
n1_simulations = 0
"""
PAIR = """\
[reconstruction]
mean_field_sims = {mean_field_sims}
map_mean_field_sims = {map_mean_field_sims}
"""


def command(*words):
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, "-m", "torchlens", *map(str, words)], stdout=sys.stderr)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"torchlens {words[0]} failed.")
    row(words[0], time.perf_counter() - start, usage.ru_maxrss / 2**20)


def write_ivar(path, mask, shrink):
    """On CAR for the deep field, and on HEALPix for the wide survey."""
    experiment = survey(mask, shrink, 1)[1]
    if mask == "deep":
        on_car(experiment).write(str(path))
    else:
        hp.write_map(path, experiment.ivar, column_units="uK^-2", overwrite=True)


def largest_scales(folder):
    """On the observed pixels, in bands of L. A rough filter goes wrong first at L = 2 to 4."""
    found, truth = (hp.read_alm(folder / "out" / f"{name}_kappa_alm.fits") for name in ("map-cross", "true"))
    seen = hp.ud_grade(hp.read_map(folder / "ivar.fits"), 256) > 0
    header("L", "Rms of the estimate over the truth's", "Correlation")
    for low, high in ((2, 4), (5, 10), (11, 40), (41, 200)):
        band, lmax = np.arange(high + 1) >= low, hp.Alm.getlmax(found.size)
        alms = (hp.almxfl(hp.resize_alm(alm, lmax, lmax, high, high), band) for alm in (found, truth))
        a, b = (hp.alm2map(alm.astype(complex), 256)[seen] for alm in alms)
        row(f"{low}-{high}", a.std() / b.std(), np.corrcoef(a, b)[0, 1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--part", choices=["run", "pair"], default="run")
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("--simulations", type=int, default=12)
    parser.add_argument("--rdn0", type=int, default=0, help="draws of the data's RDN0")
    parser.add_argument("--workers", type=int)
    parser.add_argument("--mean-field-sims", type=int, default=12)
    parser.add_argument("--map-mean-field-sims", type=int, default=2)
    args = parser.parse_args()
    mask, names, count = (
        ("deep", ["qe-cross", "map-cross"], 4) if args.part == "run" else ("wide", ["map-cross"], 2)
    )
    splits, config = [f"split{index}.fits" for index in range(count)], args.folder / "config.toml"
    args.folder.mkdir(parents=True, exist_ok=True)
    config.write_text(
        (SHARED + (RUN if args.part == "run" else PAIR)).format(estimators=names, splits=splits, **vars(args))
    )
    print(hardware())
    header("Command", "Seconds", "Peak GiB")
    if not (args.folder / splits[-1]).exists():
        write_ivar(args.folder / "ivar.fits", mask, args.shrink)
        command("simulate", config, "--overwrite")
    if args.part == "pair":
        command("reconstruct", config, "--overwrite")
        return largest_scales(args.folder)
    command("run", config, *(["--workers", args.workers] if args.workers else []))
    result = tl.read_bandpowers(args.folder / "out" / "bandpowers.h5")
    header("Estimator", "Amplitude", "Error", "PTE")
    for name in names:
        row(name, *(f"{value:.4f}" for value in result[name].amplitude()), result[name].pte)


if __name__ == "__main__":
    main()
