"""Whole estimates on a CUDA card, or without one on a stand-in that is as strict, with emulated kernels."""

from contextlib import nullcontext, suppress
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

import torchlens as tl
from skies import apart, cap, car, small
from torchlens.io import write_map

with suppress(ImportError):  # then only the tests of that engine fail
    import torchlens.sphere.engines.harmonics  # its library must load outside the stand-in

CARD = torch.device("cuda:0")
TAKE_HOST_SCALARS = {"add", "sub", "rsub", "mul", "div", "rdiv", "pow", "where", "lt", "le", "gt", "ge"}


def tensors(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def on_card(tensor):
    """The mark is on the memory, since a tensor can change its type unseen by the stand-in."""
    return hasattr(tensor.untyped_storage(), "on_card")


def refuse_mixing(name, args, given):
    if name in ("__getitem__", "__setitem__"):  # the host may supply indices
        given = [args[0], *filter(on_card, tensors(args[1])), *tensors(args[2:])]
    elif name.strip("_") in TAKE_HOST_SCALARS:
        in_place = name[-1] == "_" != name[0]
        given = [t for t in given if t.ndim or on_card(t) or (in_place and t is args[0])]
    if len(set(map(on_card, given))) > 1:
        raise RuntimeError(f"{name} got tensors on both cuda:0 and cpu")


class StandIn(TorchFunctionMode):
    """Marks CPU tensors as being on a card, and keeps them apart from the others and from NumPy."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        given = tensors([args, list(kwargs.values())])
        source = target = any(map(on_card, given))
        if source and name in ("device", "is_cuda"):
            return CARD if name == "device" else True
        if source and name in ("numpy", "__array__") and not kwargs.get("force"):
            raise TypeError("can't convert a cuda:0 tensor to numpy")
        if name == "to" and args[1:] and isinstance(args[1], str | torch.device):
            kwargs |= dict(zip(("device", "dtype", "non_blocking"), args[1:], strict=False))
            args = args[:1]
        if kwargs.get("device") or name == "cpu":
            target = str(kwargs.get("device")) in ("cuda", "cuda:0")
            kwargs |= {"device": "cpu"} if target else {}
        refuse_mixing(name, args, given)
        result = function(*args, **kwargs)
        if source != target and given and result is given[0]:
            result = result.clone()
        for tensor in tensors(result) if target else ():
            tensor.untyped_storage().on_card = True
        return result


@pytest.fixture
def card(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2**33, 2**33))
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(total_memory=2**33))
    with nullcontext() if torch.cuda.is_available() else StandIn():
        yield


@pytest.mark.parametrize(
    "slip", [lambda x: x + torch.ones(2), lambda x: x.sum().numpy(), lambda x: torch.ones(2)[x.long()]]
)
def test_the_card_refuses_the_host(card, slip):
    with pytest.raises((RuntimeError, TypeError), match=r"cuda|cpu"):
        slip(torch.ones(2, device="cuda"))


@pytest.fixture
def survey(request):
    theory, experiment = small("so-tp", 250)
    if request.param == "alm":
        return theory, experiment
    maps = experiment.replace(pixel_window=True, noise_t=20 * experiment.noise_t, lmin=5)
    if request.param == "healpix":
        beam, mask = experiment.beams(30)[0], cap(tl.Healpix(8), 0.7)
        return theory, maps.replace(fields="P", mask=mask, beam=[beam, beam**1.1, beam**0.9, beam])
    mask = cap(car(7.5, band=(-60, 40)), 0.8)
    return theory, maps.replace(fields="T", mask=mask, stripes=(1, 1), filter="isotropic")


@pytest.mark.parametrize("engine", ["triton", "harmonics"])
@pytest.mark.parametrize("survey", ["alm", "healpix", "car"], indirect=True)
def test_a_card_gives_the_cpus_results(survey, card, engine):
    (theory, experiment), results = survey, []
    for backend in ({"device": "cuda", "engine": engine}, {"device": "cpu"}):
        sky = tl.simulate(theory, experiment, **backend)
        rec = tl.Reconstructor(theory, experiment, mean_field_sims=2, map_mean_field_sims=0, **backend)
        data = rec.prepare(sky.splits)
        found = [sky.phi, rec.quadratic(data).phi, rec.gradient(data, sky.phi)]
        if experiment.filter != "isotropic":  # whose MAP needs an apodised mask
            found.append(rec.iterative(data, steps=2).phi)
        assert {alm.device.type for alm in found} == {backend["device"]}
        results.append([alm.cpu() for alm in found])
    assert max(map(apart, *results)) < 1e-3


def test_a_run_on_a_card_gives_the_cpus_band_powers(card, tmp_path, monkeypatch):
    monkeypatch.setattr("torchlens.estimators.n1.MULTIPOLES", 4)
    write_map(tmp_path / "mask.fits", cap(tl.Healpix(8), 0.7), units="")
    tables = {
        "shrink": 250,
        "estimators": ["qe-cross", "map"],
        "experiment": {"preset": "s4-p", "noise_t": 4, "mask": tmp_path / "mask.fits"},
        "reconstruction": {"steps": 1, "partitions": 1, "mean_field_sims": 2},
        "run": {
            "simulations": 4,
            "rdn0_simulations": 2,
            "n1_simulations": 2,
            "keep_kappa": True,
            "report": False,
        },
    }
    found, expected = (
        tl.run(tables | backend | {"output": tmp_path / backend["device"]})
        for backend in ({"device": "cuda"}, {"device": "cpu"})
    )
    assert found.config["engine"] == "triton"
    for name, bands in expected.estimators.items():
        assert (abs(found[name].values - bands.values) < 0.02 * bands.sigma).all()


def test_a_card_that_cannot_be_used_says_why(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "zeros", Mock(side_effect=RuntimeError("CUDA error: device is busy\nHints")))
    with pytest.raises(tl.ResourceError, match=r"cannot be used \(CUDA error: device is busy\)"):
        tl.sphere.get_engine("cuda")


def test_matrix_products_are_not_made_in_tf32(monkeypatch, request):
    matmul, einsum, seen = torch.backends.cuda.matmul, torch.einsum, set()
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    monkeypatch.setattr(torch, "einsum", lambda *args: seen.add(matmul.fp32_precision) or einsum(*args))
    rings = tl.sphere.rings(tl.sphere.Grid.gauss_legendre(7), 7, engine="harmonics")
    rings.synthesis(rings.adjoint(torch.ones(1, rings.grid.npix)))
    assert (seen, matmul.fp32_precision) == ({"ieee"}, "tf32")
