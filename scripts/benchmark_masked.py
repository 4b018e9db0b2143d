"""Time the MAP of `s4-p` on a wide survey and on a deep field.

    python scripts/benchmark_masked.py sky --shrink 1    # mean fields, then the co-add MAP and six pair MAPs
    python scripts/benchmark_masked.py peer --shrink 4 -- python my_delensalot_driver.py

`peer` times one pair MAP beside another code, with the same maps and the same mean field. The command after
`--` is run as `COMMAND CASE.npz --save RESULT.npz`. The case has `preset`, `shrink`, `maps`, `ivar`, `start`
(the Wiener-filtered QE, which only torchlens is timed for) and `mean_field` (of the raw QE). The command must
save `phi`, and end its output with a line of JSON that has `seconds` and `peak_gib`.
"""

import argparse
import json
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from footprints import FOOTPRINTS, distances, on_observed_pixels, survey
from measure import hardware, header, measured, row

import torchlens as tl
from torchlens.model.simulation import convergence
from torchlens.sphere import almxfl


def sky(args):
    header("Mask", "Sky fraction", "Work", "Seconds", "Peak GiB")
    for name in args.masks:
        theory, experiment = survey(name, args.shrink, args.seed)
        rec = tl.Reconstructor(theory, experiment)

        def timed(work, function, *arguments, name=name, rec=rec, **options):
            result, *cost = measured(lambda: function(*arguments, **options), rec.engine.device)
            row(name, rec.experiment.coverage.sky_fraction, work, *cost)
            return result

        data = timed("Reduce four splits", rec.prepare, tl.simulate(theory, experiment).splits)
        timed("The first pair MAP, with its mean fields", rec.iterative, data, subset=(0, 1))
        timed("The first co-add MAP, with its mean fields", rec.iterative, data, cross=False)
        timed("Co-add MAP", rec.iterative, data, cross=False)
        timed("Six pair MAPs", rec.pairs, data)


def ours(name, shrink, seed, file):
    """In a process of its own, so that set-up counts in the time and nothing else in the memory."""
    tiny = survey("wide", 200)  # neither code's time includes importing its libraries
    tl.Reconstructor(*tiny).iterative(tl.simulate(*tiny).splits, steps=1, mean_field=False)
    case, (theory, experiment) = dict(np.load(file)), survey(name, shrink, seed)
    del case["ivar"], case["start"], case["mean_field"]

    def work():
        return tl.Reconstructor(theory, experiment).iterative(case["maps"], mean_field=case["qe_mean"])

    estimate, seconds, peak = measured(work, tl.sphere.get_engine().device)
    return estimate.phi_wiener.cpu().numpy(), [sum(step.cg_steps) for step in estimate.history], seconds, peak


def peer(args):
    names = "Mask", "Sky fraction", "CG steps", "Seconds", "Peer", "Ratio", "Peak GiB", "Peer"
    header(*names, "Correlation", "Peer", "Distances", "Peer")
    for name in args.masks:
        theory, experiment = survey(name, args.shrink, args.seed)
        simulated, rec = tl.simulate(theory, experiment, 4, args.seed), tl.Reconstructor(theory, experiment)
        data = rec.prepare(simulated.splits[:2])
        qe = rec.quadratic(data)
        case = {"preset": "s4-p", "shrink": args.shrink, "ivar": experiment.coverage.ivar[0]}
        arrays = {"maps": simulated.splits[:2], "start": qe.phi_wiener, "qe_mean": qe.mean_field}
        arrays["mean_field"] = almxfl(qe.mean_field, qe.response)
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            file, result = Path(folder) / "case.npz", Path(folder) / "result.npz"
            np.savez(file, **case, **{key: values.cpu().numpy() for key, values in arrays.items()})
            output = subprocess.run(
                [*args.command, file, "--save", result], check=True, stdout=subprocess.PIPE
            )
            theirs = json.loads(output.stdout.splitlines()[-1])
            phi, steps, seconds, peak = pool.submit(ours, name, args.shrink, args.seed, file).result()
            found = [rec.engine.tensor(alm, complex=True) for alm in (phi, np.load(result)["phi"])]
        truth = on_observed_pixels(simulated.kappa, experiment)
        quality = [
            f"{np.corrcoef(on_observed_pixels(convergence(x), experiment), truth)[0, 1]:.4f}" for x in found
        ]
        maximum = rec.iterative(data, tolerance=args.tolerance, mean_field=qe.mean_field).phi_wiener
        apart = [distances(x, maximum, data.estimators.posterior.curvature, experiment) for x in found]
        times = seconds, theirs["seconds"], theirs["seconds"] / seconds
        row(name, data.sky_fraction, steps, *times, peak, theirs["peak_gib"], *quality, *apart)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = {part.__name__: part for part in (sky, peer)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("--masks", nargs="+", choices=FOOTPRINTS, default=["wide", "deep"])
    parser.add_argument("--shrink", type=int, default=4)
    parser.add_argument("--seed", type=int, default=1, help="of the mask and the sky")
    parser.add_argument("--tolerance", type=float, default=0.15, help="of the maximum that both are held to")
    parser.add_argument("command", nargs="*")
    args = parser.parse_intermixed_args()
    print(hardware())
    parts[args.part](args)


if __name__ == "__main__":
    main()
