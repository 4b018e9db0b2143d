"""Time the MAP beside another code, on that code's own splits, and compare both with the maximum.

    python scripts/benchmark_peer.py --shrink 3 -- python my_delensalot_driver.py

The command after `--` is run as `COMMAND PRESET --shrink K --estimator pair|coadd --save FILE`. It must
save `splits` and `phi`, the maximum that it found, to that .npz file, and end its output with a line of
JSON that has `seconds` and `peak_gib`.
"""

import argparse
import json
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from measure import distances, hardware, header, measured, row

import torchlens as tl


def ours(preset, shrink, file, device, errors):
    """In a process of its own, so that set-up counts in the time and nothing else in the memory."""
    with np.load(file) as saved:
        splits, theirs = saved["splits"].astype(np.complex64), saved["phi"]
    cross = len(splits) > 1

    # Neither code's time includes importing its libraries.
    tiny = tl.Theory.planck2018().shrunk(200), tl.Experiment.preset(preset).shrunk(200)
    tl.Reconstructor(*tiny, device=device).iterative(tl.simulate(*tiny, device=device).splits, steps=1)

    def work():
        theory, experiment = (
            tl.Theory.planck2018().shrunk(shrink),
            tl.Experiment.preset(preset).shrunk(shrink),
        )
        rec = tl.Reconstructor(theory, experiment, device=device)
        return rec, rec.iterative(splits, cross)

    (rec, estimate), seconds, peak = measured(work, device)
    if not errors:
        return seconds, peak, "", ""
    data = rec.prepare(splits)
    maximum = rec.iterative(data, cross, tolerance=0.02).phi_wiener
    curvature = data.estimators.posterior.curvature
    return (
        seconds,
        peak,
        *(distances(phi, maximum, curvature, shrink) for phi in (estimate.phi_wiener, theirs)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--presets", nargs="+", default=["act-t", "so-t", "so-tp", "s4-p"])
    parser.add_argument("--estimators", nargs="+", default=["pair", "coadd"])
    parser.add_argument("--shrink", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-errors", action="store_true", help="skip the slow search for the maximum")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    print(hardware())
    header("Case", "Seconds", "Peer", "Ratio", "Peak GiB", "Peer", "Distances", "Peer")
    for preset in args.presets:
        for estimator in args.estimators:
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, get_context("spawn")) as pool,
            ):
                file = Path(folder) / "case.npz"
                options = [preset, "--shrink", str(args.shrink), "--estimator", estimator, "--save", file]
                output = subprocess.run([*args.command, *options], check=True, stdout=subprocess.PIPE).stdout
                peer = json.loads(output.splitlines()[-1])
                seconds, peak, *apart = pool.submit(
                    ours, preset, args.shrink, file, args.device, not args.no_errors
                ).result()
            times = seconds, peer["seconds"], peer["seconds"] / seconds
            row(f"{preset} {estimator}", *times, peak, peer["peak_gib"], *apart)


if __name__ == "__main__":
    main()
