"""Checks of the triton engine that take too long for the test suite.

    python scripts/check_kernels.py compile [--arch 80 89 90]    registers and spills; needs no card
    python scripts/check_kernels.py accuracy [--lmax 4500]       errors against ducc0 in double precision

Without a card, `accuracy` needs TRITON_INTERPRET=1 and an lmax of a few hundred at most.
"""

import argparse
import itertools
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from torchlens.sphere import Grid, get_engine, n_alm
from torchlens.sphere.engines import triton as engine_module
from torchlens.sphere.transform import n_components

PRECISIONS = ("single", "double")


def compiled_kernels(arch: int, precision: str, spins: list[int], batches: list[int]) -> list:
    """Every kernel that the engine starts, with the arguments that it passes, compiled but not run."""
    target, kernels, run = GPUTarget("cuda", arch, 32), {}, triton.JITFunction.run

    def compile_only(function: triton.JITFunction, *arguments: object, **options: object) -> None:
        kernel = run(function, *arguments, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    card = SimpleNamespace(
        get_current_device=lambda: arch, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(card)
    with (
        patch.object(triton.JITFunction, "run", compile_only),
        patch.object(engine_module, "INTERPRETED", True),
        patch.object(engine_module.TritonEngine, "_check"),
    ):
        engine, grid = engine_module.TritonEngine(torch.device("cpu"), precision), Grid.gauss_legendre(7)
        transforms = engine.rings(grid, 7), engine.displaced(grid, 7, torch.zeros(2, grid.npix))
        for transform, spin, batch in itertools.product(transforms, spins, batches):
            maps = transform.synthesis(torch.zeros(batch, n_components(spin), n_alm(7)), spin)
            for curl in (True, False):
                transform.adjoint(maps, spin, curl)
    return list(kernels.values())


def resources(kernel: triton.compiler.CompiledKernel) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        binary = Path(folder, "kernel.cubin")
        binary.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary]
        usage = dict(re.findall(r"(REG|STACK):(\d+)", subprocess.check_output(command, text=True)))
    names = kernel.src.fn.arg_names
    return {
        "kernel": kernel.name,
        "registers": int(usage["REG"]),
        "stack": int(usage["STACK"]),  # spills, and the slow path of a float64 sine
        "shared": kernel.metadata.shared,
        "constants": {names[index[0]]: value for index, value in kernel.src.constants.items()},
    }


def compile_report(options: argparse.Namespace) -> Iterator[dict]:
    for arch, precision in itertools.product(options.arch, options.precision):
        for kernel in compiled_kernels(arch, precision, options.spins, options.batches):
            yield {"arch": arch, "precision": precision} | resources(kernel)


def accuracy_report(options: argparse.Namespace) -> Iterator[dict]:
    lmax, reference = options.lmax, get_engine("cpu", "ducc", "double")
    grids = {"thinned": Grid.gauss_legendre(lmax, thinned=True), "healpix": Grid.healpix(lmax // 2)}
    torch.manual_seed(0)
    for (name, grid), spin in itertools.product(grids.items(), options.spins):
        alm = torch.randn(2, n_components(spin), n_alm(lmax), dtype=torch.complex64)
        maps = torch.randn(2, n_components(spin), grid.npix)
        displacement = torch.randn(2, grid.npix) * 3 / lmax
        calls = {"synthesis": (alm,), "adjoint": (maps,), "gradient": (alm, maps)}
        kinds = {"rings": (), "displaced": (displacement,)}
        for (kind, plan), (call, inputs) in itertools.product(kinds.items(), calls.items()):
            engines = [reference] + [get_engine(None, "triton", precision) for precision in options.precision]
            transforms = [getattr(engine, kind)(grid, lmax, *plan) for engine in engines]
            true, *found = [getattr(transform, call)(*inputs, spin).cpu() for transform in transforms]
            errors = [float((values - true).norm() / true.norm()) for values in found]
            case = {"grid": name, "spin": spin, "transform": kind, "call": call}
            yield case | dict(zip(options.precision, errors, strict=True))


def main() -> None:
    reports = {"compile": compile_report, "accuracy": accuracy_report}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", choices=reports)
    parser.add_argument("--arch", type=int, nargs="+", default=[80, 89, 90])
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--spins", type=int, nargs="+", default=[0, 1, 2, 3])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--lmax", type=int, default=4500)
    options = parser.parse_args()
    wrong = 0
    for line in reports[options.report](options):
        print(json.dumps(line), flush=True)
        wrong += any(not line.get(name, 0) < limit for name, limit in engine_module.TOLERANCE.items())
    if wrong:
        raise SystemExit(f"{wrong} cases are less accurate than {engine_module.TOLERANCE}.")


if __name__ == "__main__":
    main()
