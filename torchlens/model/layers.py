"""The observation, the lensing and the Wiener filter as layers of a PyTorch model.

They have no parameters, and act on batches of T, E, B alm or I, Q, U maps: `(batch, components, ...)`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchlens.errors import InputError, choose
from torchlens.model.experiment import COMPONENTS, Experiment
from torchlens.model.fields import Lensing, by_spin, diagonal, multiply
from torchlens.model.noise import noise_model
from torchlens.model.splits import inspected
from torchlens.model.theory import Theory
from torchlens.model.wiener import MAX_STEPS, DataSystem, SkySystem, Whitened, WienerFilter, unweighting
from torchlens.solvers.cg import conjugate_gradients
from torchlens.sphere import Engine, checked_lmax, checked_potentials, get_engine, lmax_of, n_alm
from torchlens.sphere.alm import scale_pairs
from torchlens.sphere.autograd import keeping_graphs, tracked
from torchlens.sphere.pixels import Pixels

Values = ArrayLike | Tensor
TOLERANCE = {"single": 1e-6, "double": 1e-11}


class Layer(torch.nn.Module):
    """`device`, `engine` and `precision` are as for a Reconstructor.

    Lensing goes through a grid for `oversampling` times the higher band limit.
    """

    def __init__(
        self,
        fields: str,
        device: str | torch.device | None = None,
        engine: str | None = None,
        precision: str = "single",
        oversampling: float = 1.2,
    ) -> None:
        super().__init__()
        if not 1 <= oversampling <= 4:
            raise InputError(f"oversampling must be from 1 to 4, not {oversampling}.")
        self.oversampling = oversampling
        self.components = COMPONENTS[choose("fields", fields, COMPONENTS)]
        self.engine: Engine = get_engine(device, engine, precision)

    @keeping_graphs()
    def _batch(self, values: Values, shape: tuple[int, ...], complex: bool) -> Tensor:
        batch, item = self.engine.tensor(values, complex), (len(self.components), *shape)
        if batch.shape[1:] != item or not len(batch):
            raise InputError(f"This layer takes a batch of shape {('n', *item)}, not {tuple(batch.shape)}.")
        return batch

    def _lensings(
        self, phi: Values | None, curl: Values | None, count: int, lmax_in: int, lmax_out: int
    ) -> Iterator[tuple[slice, Lensing]]:
        """The items of a batch that share a deflection, with its operator."""
        if phi is None:
            if curl is not None:
                raise InputError("A curl needs a phi as well, which may be zero.")
            yield slice(count), Lensing(self.engine, self.components, lmax_in, lmax_out, lmax_in, None)
            return
        with keeping_graphs():
            given = [self.engine.tensor(alm, complex=True) for alm in (phi, curl) if alm is not None]
        if any(alm.shape != given[0].shape for alm in given) or given[0].shape[:-1] not in ((), (count,)):
            raise InputError(f"phi and curl must share one shape: (n_alm,), or ({count}, n_alm) here.")
        for index, row in enumerate(zip(*map(torch.atleast_2d, given), strict=True)):
            potentials = torch.stack(checked_potentials(self.engine, *row))
            grid = max(int(self.oversampling * max(lmax_in, lmax_out)), lmax_of(row[0]))
            lensing = Lensing(self.engine, self.components, lmax_in, lmax_out, grid, potentials)
            yield slice(count) if given[0].ndim == 1 else slice(index, index + 1), lensing


class MapLayer(Layer):
    """Alm up to lmax to HEALPix or CAR maps."""

    def __init__(self, fields: str, lmax: int, pixels: Pixels, *, pixel_window: bool, **options: Any) -> None:
        super().__init__(fields, **options)
        self.sampler = pixels.sampler(self.engine, checked_lmax(lmax), pixel_window)

    def forward(self, alm: Values) -> Tensor:
        batch = self._batch(alm, (n_alm(self.sampler.lmax),), complex=True)
        return by_spin(self.sampler.synthesis, batch, self.components)

    def adjoint(self, maps: Values) -> Tensor:
        batch = self._batch(maps, self.sampler.shape, complex=False)
        return by_spin(self.sampler.adjoint, batch, self.components)


class LensLayer(Layer):
    """Unlensed alm up to `lmax_unlensed` to lensed alm up to lmax.

    phi, and its curl, are one alm for the whole batch or one for each item.
    """

    def __init__(self, fields: str, lmax_unlensed: int, lmax: int, **options: Any) -> None:
        super().__init__(fields, **options)
        self.lmax_unlensed, self.lmax = checked_lmax(lmax_unlensed), checked_lmax(lmax)

    def forward(self, alm: Values, phi: Values, curl: Values | None = None) -> Tensor:
        batch = self._batch(alm, (n_alm(self.lmax_unlensed),), complex=True)
        lensings = self._lensings(phi, curl, len(batch), self.lmax_unlensed, self.lmax)
        return torch.cat([lensing(batch[part]) for part, lensing in lensings])

    def adjoint(self, alm: Values, phi: Values, curl: Values | None = None) -> Tensor:
        batch = self._batch(alm, (n_alm(self.lmax),), complex=True)
        lensings = self._lensings(phi, curl, len(batch), self.lmax_unlensed, self.lmax)
        return torch.cat([lensing.adjoint(batch[part]) for part, lensing in lensings])


class WienerFields(NamedTuple):
    sky: Tensor  # x, the Wiener-filtered sky
    residual: Tensor  # r, the inverse-variance-filtered data


class WienerLayer(Layer):
    """The estimators' filter, on data with the co-add's beam and noise: alm, or maps under a mask or ivar.

    Each solve, forward or backward, stops when its error is `tolerance` times its solution.
    """

    def __init__(
        self,
        theory: Theory,
        experiment: Experiment,
        *,
        spectra: str = "unlensed",
        lmax_sky: int | None = None,
        tolerance: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(experiment.fields, **options)
        experiment.require_same_sky(theory)
        experiment.require_room(experiment.pixels)
        if experiment.coverage is not None and not experiment.pixel_filter:
            raise InputError("With a mask or an ivar the layer needs filter = 'pixel'.")
        kind = choose("spectra", spectra, ("unlensed", "lensed"))
        lmax_sky = checked_lmax(experiment.lmax_unlensed if lmax_sky is None else lmax_sky)
        self.tolerance = TOLERANCE[self.engine.precision] if tolerance is None else tolerance
        if lmax_sky < experiment.lmax or not 0 < self.tolerance < 1:
            raise InputError(f"lmax_sky must be at least {experiment.lmax}, and tolerance between 0 and 1.")
        for name in (kind, "lensed"):
            theory.require(name, lmax_sky, "lmax_sky")
        self.noise = noise_model(theory, experiment, self.engine, experiment.pixels)
        self.filter = WienerFilter(self.noise, theory, kind, lmax_sky)
        self.steps: list[int] = []  # of the latest solve, for each item

    def forward(self, data: Values, phi: Values | None = None, curl: Values | None = None) -> WienerFields:
        items, pixels, bad = inspected(data, self.noise.experiment)
        if pixels != self.noise.pixels:
            raise InputError("Without a mask or an ivar the layer takes alm, not maps.")
        if bad is not None:
            raise InputError(f"{bad.sum()} pixels outside the mask are NaN, infinite or UNSEEN. Mask them.")
        with keeping_graphs():
            weighted = torch.stack([self.noise.reduce(item) for item in items])
        lensings = self._lensings(phi, curl, len(items), self.filter.lmax_sky, self.noise.lmax)
        solve = self._in_data_space if self.filter.in_data_space else self._in_sky_space
        parts = [solve(weighted[part], lensing) for part, lensing in lensings]
        return WienerFields(*map(torch.cat, zip(*parts, strict=True)))

    def _in_sky_space(self, data: Tensor, lensing: Lensing) -> WienerFields:
        system = SkySystem(self.filter, lensing)
        zero = multiply(0 * system.design.sky.mT, data)
        value = self._root(system, lambda z: -system.backward(z, system.forward(z) - data), zero, data)
        residual = multiply(diagonal(self.noise.transfer), data - system.forward(value))
        return WienerFields(multiply(system.design.sky, value), residual)

    def _in_data_space(self, data: Tensor, lensing: Lensing) -> WienerFields:
        system = DataSystem(self.filter, lensing)
        target, sky = (
            multiply(system.root @ unweighting(self.noise), data),
            multiply(0 * system.spectra, data),
        )
        value = self._root(system, lambda u: target - system.backward(u, system.forward(u)), target, sky)
        return WienerFields(system.forward(value), multiply(system.root, value))

    def _root(self, system: Whitened, misfit: Callable, unknowns: Tensor, image: Tensor) -> Tensor:
        """The v at which `misfit(v) = b - A v` is zero, given tensors shaped like v and its image.

        A change of the data or the potential moves v by A^-1 times the change of the misfit at fixed v. So
        the graph holds one application of A, however many the solver takes.
        """
        shape = image.shape

        def inverse(target: Tensor) -> Tensor:
            # A gradient can have any scale, and its square may not fit in single precision.
            scale = target.abs().amax((1, 2), keepdim=True).clamp(min=torch.finfo(self.engine.real).tiny)
            target = target / scale
            target[..., : lmax_of(target) + 1].imag.zero_()
            limit = self.tolerance * system.dot(target, system.precondition(target)).sqrt()
            start = torch.zeros_like(target), target.new_zeros(shape)
            found = conjugate_gradients(system, *start, target, limit, MAX_STEPS)
            self.steps = found.steps
            return found.value.mul_(scale)

        with torch.no_grad():
            value = inverse(misfit(torch.zeros_like(unknowns)))
        if not tracked(unknowns, system.lensing.unlensed.displacement):
            return value
        return _Solved.apply(misfit(value), value, inverse)


class _Solved(torch.autograd.Function):
    """The gradient in the misfit is a second solve, since A is symmetric for `alm.dot`."""

    @staticmethod
    def forward(ctx: Any, misfit: Tensor, value: Tensor, inverse: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.inverse = inverse
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            raise InputError("The Wiener filter has first derivatives only: leave out create_graph.")
        return scale_pairs(ctx.inverse(scale_pairs(grad, 0.5)), 2), None, None
