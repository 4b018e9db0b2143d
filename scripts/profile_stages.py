"""Each stage of a deflection, and of a whole sky, as a multiple of its floor on this device.

    python scripts/profile_stages.py [--shrink 8]

A floor is the longer of a stage's operations at the measured float32 rate and its bytes at the measured
bandwidth. For transforms both are the least that the method needs, whatever the engine. For the elementwise
work between them they are what torch is asked to move. The CPU is profiled on one thread. A card is waited
for around each stage, so the total is above that of `benchmark.py --only sky`.
"""

import argparse
import sys
from collections import Counter, defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import ducc0
import numpy as np
import torch
from benchmark import whole_sky
from measure import Stopwatch, hardware, header, measured, row
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchlens as tl
from torchlens.estimators.recipe import COARSE_GRID
from torchlens.model.fields import Lensing, spin_fields
from torchlens.model.simulation import Simulator
from torchlens.sphere import Engine, Transform, n_alm
from torchlens.sphere.engines.base import without_tf32
from torchlens.sphere.engines.ducc import DuccRings

REST, FUSED = "Elementwise and host", "Rings: Legendre and FFTs"
TAPS, OVERSAMPLING, POINT_BYTES = 8, 1.5, 12
READS = {"cpu", "item", "tolist", "__bool__", "__float__", "__int__"}


def ceilings(device):
    """Bytes, and floating-point operations, per second."""
    on_card = device.type == "cuda"
    source, size = torch.ones(2**28 if on_card else 2**25, device=device), 8192 if on_card else 1024
    target, matrix = torch.empty_like(source), torch.randn(size, size, device=device)

    def products(values):
        return 2 * size**3 / measured(partial(torch.mm, values, values), device, 4)[1]

    found = {"bytes": 2 * source.nbytes / measured(partial(torch.neg, source, out=target), device, 4)[1]}
    with without_tf32():
        found |= {"float32": products(matrix), "float64": products(matrix.double())}
        if on_card:
            torch.backends.cuda.matmul.fp32_precision = "tf32"
            found |= {"TF32": products(matrix), "bfloat16": products(matrix.bfloat16())}
    return found


def stages(engine):
    """The functions that do each stage's work. What a transform does outside them is moving data."""
    found = {"Copies inside transforms": [(Transform, name) for name in ("synthesis", "adjoint", "gradient")]}
    found["Planning points"] = [(Engine, "displaced")]
    if engine.name == "triton":
        from torchlens_kernels import legendre, points, rings, torus

        return found | {
            "Legendre": [(legendre.Legendre, name) for name in ("synthesis", "adjoint")],
            "FFTs on rings": [(rings.Rings, name) for name in ("synthesis", "adjoint")],
            "FFTs to the fine grid": [(torus.Torus, name) for name in ("synthesis", "adjoint")],
            "Interpolation": [(points.Points, "interpolate")],
            "Spreading": [(points.Points, "spread")],
            "Building tables": [(kind, "__init__") for kind in (legendre.Legendre, rings.Rings, torus.Torus)],
        }
    from torchlens.sphere.engines import ducc_planned, equiangular, stencil

    return found | {
        FUSED: [(DuccRings, "_synthesis"), (DuccRings, "_adjoint")],
        "Legendre": [(equiangular.Equiangular, name) for name in ("legs", "legs_adjoint")],
        "FFTs to the fine grid": [(equiangular.Equiangular, name) for name in ("refine", "coarsen")]
        + [(ducc_planned.Band, name) for name in ("synthesis", "adjoint")],
        "Interpolation": [(stencil, "interpolate"), (stencil, "contract")],
        "Spreading": [(stencil, "spread")],
    }


def least_work(transform, call, batch, spin, curl):
    """The operations and bytes of each stage of one call. A gradient is two derivatives of one field."""
    grid, lmax, planes = transform.grid, transform.lmax, batch * (2 if spin else 1)
    on_rings, twice = "Rings" in type(transform).__name__, 2 if call == "gradient" else 1
    theta = grid.theta if on_rings else ducc0.misc.GL_thetas(lmax + 1)
    # Two mirrored rings share the functions with m < l sin(theta). Each is two FMAs, and one for each column.
    orders, columns = (lmax + 1) * np.sin(theta).sum(), 4 if spin and curl else 2
    sums = orders * lmax / 4 * (2 if spin else 1) * 2 * (2 + batch * columns)
    legendre, maps = np.array([sums, 8 * planes * (n_alm(lmax) + orders)]), 4 * planes * grid.npix
    if on_rings:
        ffts = np.array([2.5 * planes * grid.nphi @ np.log2(grid.nphi), 8 * planes * orders + maps])
        if isinstance(transform, DuccRings):
            return {FUSED: twice * (legendre + ffts)}
        return {"Legendre": twice * legendre, "FFTs on rings": twice * ffts}
    # Real values in the FFTs: to the series in theta, to fine rings, and along those.
    fine = 2 * OVERSAMPLING * lmax
    values = planes * np.array([2 * lmax**2, lmax * fine, fine**2 / 2])
    ffts = np.array(
        [2.5 * values @ np.log2([2 * lmax, fine, fine]), 4 * (values[0] + 2 * values[1] + values[2])]
    )
    points = np.array([2 * TAPS * (TAPS + 1) * planes * grid.npix, 4 * values[2] + maps])
    return {
        "Legendre": legendre,
        "FFTs to the fine grid": twice * ffts,
        "Spreading" if call == "adjoint" else "Interpolation": twice * points + [0, POINT_BYTES * grid.npix],
    }


class Census(ExitStack):
    """While entered, counts each stage's work, and the transforms, kernel launches and reads by the host."""

    def __init__(self, engine):
        super().__init__()
        self.engine, self.inside = engine, False
        self.work, self.counts, self.reads = defaultdict(lambda: np.zeros(2)), Counter(), Counter()

    def __enter__(self):
        for name in ("synthesis", "adjoint", "gradient"):
            self._wrap(Transform, name, partial(self._transform, name))
        self._wrap(Engine, "displaced", self._plan)
        if self.engine.name == "triton":
            from triton.runtime import KernelInterface

            self._wrap(KernelInterface, "__getitem__", lambda *_: self.counts.update(["Triton launches"]))
        self.enter_context(Operations(self))
        self.enter_context(Reads(self))
        return self

    def _wrap(self, owner, name, count):
        function = getattr(owner, name)

        def counted(*arguments, **options):
            before, self.inside = self.inside, None  # what counting itself does is left out
            count(*arguments, **options)
            self.inside = True
            try:
                return function(*arguments, **options)
            finally:
                self.inside = before

        self.enter_context(patch.object(owner, name, counted))

    def _transform(self, call, transform, values, *arguments, curl=True, plus=None):
        spin = arguments[-1] if len(arguments) > (call == "gradient") else 0
        batch, curl = (
            values.shape[:-2].numel(),
            curl if call == "adjoint" else bool(values[..., 1:, :].ne(0).any()),
        )
        kind = "Ring" if "Rings" in type(transform).__name__ else "Deflected"
        self.counts.update({f"{kind} transforms, calls": 1, f"{kind} transforms, maps": batch})
        for stage, work in least_work(transform, call, batch, spin, curl).items():
            self.work[stage] += work

    def _plan(self, engine, grid, *_):
        self.counts["Plans"] += 1
        self.work["Planning points"][1] += (8 + POINT_BYTES) * grid.npix


class Operations(TorchDispatchMode):
    """On a card, each operation that is no view and no bare allocation starts at least one kernel."""

    def __init__(self, census):
        super().__init__()
        self.census = census

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, census = function(*args, **(kwargs or {})), self.census
        if census.inside is not None and not function.is_view and "empty" not in function.__name__:
            census.counts[f"Torch launches {'inside' if census.inside else 'between'} transforms"] += 1
            if not census.inside:
                moved = [result] if "new_" in function.__name__ else tree_leaves((args, result))
                census.work[REST][1] += sum(x.nbytes for x in moved if isinstance(x, torch.Tensor))
        return result


class Reads(TorchFunctionMode):
    """The lines that read a tensor, and so would wait for a card."""

    def __init__(self, census):
        super().__init__()
        self.census = census

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, census = function(*args, **(kwargs or {})), self.census
        wanted = function.__name__ in READS or "force" in (kwargs or {})
        if wanted and census.inside is not None and args[0].device == census.engine.device:
            caller = sys._getframe(1)
            census.reads[f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"] += 1
        return result


def profile(title, work, engine, rates, repeats=1):
    with Census(engine) as census:
        work()
    with Stopwatch(stages(engine), engine.device) as watch:
        for _ in range(repeats):
            work()
    header(title, "Seconds", "Gflop", "GB", "Floor, s", "Bound by", "Multiple")
    floors = {stage: amounts / [rates["float32"], rates["bytes"]] for stage, amounts in census.work.items()}
    for stage, seconds in watch.seconds.most_common():
        stage, seconds = stage or REST, seconds / repeats
        if stage in floors:
            floor, bound = floors[stage].max(), ("operations", "bytes")[floors[stage].argmax()]
            row(stage, seconds, *census.work[stage] / 1e9, floor, bound, seconds / floor)
        else:
            row(stage, seconds, *[""] * 5)
    seconds, floor = watch.seconds.total() / repeats, sum(map(max, floors.values()))
    row("All", seconds, *sum(census.work.values()) / 1e9, floor, "", seconds / floor)
    header("Count", "")
    for name, count in sorted(census.counts.items()):
        row(name, count)
    row(
        "Reads by the host",
        [census.reads.total(), *(f"{n} at {at}" for at, n in census.reads.most_common(6))],
    )


def kernels(work, device):
    """The time of each kernel, by torch's profiler."""
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CUDA if device.type == "cuda" else kinds.CPU]) as profiler:
        measured(work, device)
    key = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    events = sorted(profiler.key_averages(), key=lambda event: -getattr(event, key))
    header("Kernels of one pair", "Calls", "Seconds")
    for event in events[:25] + [event for event in events[25:] if event.key.startswith("cu")]:
        row(event.key[:150], event.count, getattr(event, key) / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--preset", default="s4-p")
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("--engine", choices=["ducc", "triton"])
    parts = ["deflection", "kernels", "sky"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    theory, experiment = (
        x.shrunk(args.shrink) for x in (tl.Theory.planck2018(), tl.Experiment.preset(args.preset))
    )
    rec = tl.Reconstructor(theory, experiment, engine=args.engine)
    engine, lmax = rec.engine, experiment.lmax_unlensed
    if engine.device.type == "cpu":
        torch.set_num_threads(1)
    print(hardware())
    rates = ceilings(engine.device)
    header("Ceiling", "10^9 per second")
    for name, rate in rates.items():
        row(name, rate / 1e9)

    sky = tl.simulate(theory, experiment, engine=args.engine)
    if "deflection" in args.only:
        components = experiment.components
        lensing = Lensing(engine, components, lmax, experiment.lmax, int(COARSE_GRID * lmax), sky.phi)
        alm = Simulator(theory, experiment, engine, None).gaussian_sky(("sky",), "unlensed", lmax)
        spins = [spin for spin, _ in spin_fields(components)]

        def there_and_back(alm=alm.repeat(2, 1, 1)):  # noqa: B008
            return lensing.adjoint(lensing(alm), b_modes=False)

        there_and_back()
        profile(f"D and its adjoint, two maps, spin {spins}, lmax {lmax}", there_and_back, engine, rates, 3)
    data = rec.prepare(sky.splits)
    if {"sky", "kernels"} & set(args.only):
        for subset in (None, (0, 1)):  # tables, responses and compilation
            rec.iterative(data, bool(subset), subset=subset, steps=1)
    if "kernels" in args.only:
        kernels(partial(rec.iterative, data, subset=(0, 1)), engine.device)
    if "sky" in args.only:
        title = f"Co-add and six pair MAPs, {args.preset}, lmax {experiment.lmax}"
        profile(title, partial(whole_sky, rec, data), engine, rates)


if __name__ == "__main__":
    main()
