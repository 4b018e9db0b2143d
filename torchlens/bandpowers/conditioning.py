"""Conditioning for any pipeline: the schemes of Balkenhol & Reichardt (2022), and the defaults."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchlens.bandpowers.arrays import ASYMMETRY, bin_centres, form_factor, positive, symmetric_matrix
from torchlens.bandpowers.bands import REACH, definite, smooth_bands
from torchlens.bandpowers.covariance import (
    checked_cross,
    checked_simulations,
    sample_covariance,
    split_moments,
    to_blocks,
    wick,
)
from torchlens.bandpowers.denoising import AUTO, denoised, local_root
from torchlens.bandpowers.labels import Labels, Names, labels_for
from torchlens.bandpowers.layout import Layout
from torchlens.bandpowers.likelihood import Covariance
from torchlens.bandpowers.shared_modes import separate
from torchlens.errors import InputError, choose

SCHEMES = ("none", "diagonal", "moderate", "deep", "deep-auto")
SMOOTHING = 2.0  # bins, the width of the Gaussian that smooths the noise spectrum
SIGNIFICANT = 2.5  # standard errors
RIDGE = 0.01  # of the sample variance, which is singular where frequencies see the same signal


def condition(
    covariance: ArrayLike,
    multipoles: ArrayLike | Sequence[ArrayLike],
    scheme: str = AUTO,
    spectra: Names | None = None,
    reach: float = REACH,
) -> Covariance:
    """Condition a matrix by a scheme that needs nothing else. The default removes only its noise.

    `multipoles` are the bin centres that all spectra share, or each one's own: as lists, or end to end.
    """
    scheme, reach = choose("conditioning scheme", scheme, (AUTO, *SCHEMES)), positive(reach, "The reach")
    matrix = symmetric_matrix(covariance)
    layout = Layout.of(multipoles, spectra, len(matrix))
    raw = Covariance(matrix, spectra, bins=layout.counts)
    if scheme.startswith("deep"):
        raise InputError("Deep conditioning needs the cross band powers and the simulations, not one matrix.")
    if scheme == "none":
        return raw
    if scheme == AUTO:
        return denoised(raw, layout, reach)
    kept = matrix * layout.overlapping
    if scheme == "moderate":
        for own, centres in zip(layout.spans, layout.centres, strict=True):
            sigma = np.sqrt(np.abs(matrix[own, own].diagonal()))
            scale = np.outer(sigma, sigma)
            bands = smooth_bands(raw.correlation[own, own], centres, reach) - np.eye(len(centres))
            kept[own, own] += scale * bands
    return Covariance(kept, spectra, scheme, bins=layout.counts)


def measure(
    cross: ArrayLike,
    simulations: ArrayLike,
    multipoles: ArrayLike,
    spectra: Names | None = None,
    form: str = "Dl",
) -> "SplitEstimate":
    """Band powers and their raw covariance, from those of pairs of splits and of signal-only simulations.

    `cross` is as for `noise_covariance`, and `simulations` as for `sample_covariance`. `multipoles` are
    the bin centres. `form` says whether the band powers are of `l(l+1)C_l/2pi`, or `Cl`.
    """
    cross, simulations, centres = (
        checked_cross(cross),
        checked_simulations(simulations),
        bin_centres(multipoles),
    )
    if simulations.shape[1] == 1 and spectra is not None:  # either may hold its spectra end to end
        simulations = _by_spectrum(simulations, spectra, len(centres))
    if cross.shape[2] == 1 and spectra is not None:
        cross = _by_spectrum(cross, spectra, len(centres))
    if cross.shape[2:] != simulations.shape[1:] or cross.shape[3] != len(centres):
        shapes = (" x ".join(map(str, values.shape[-2:])) for values in (cross, simulations))
        raise InputError(
            "The bins do not match: the cross band powers have {} spectra x bins, the simulations {}, "
            "and there are {} bin centres.".format(*shapes, len(centres))
        )
    mean, noise, variance = split_moments(cross)
    labels, sample = labels_for(spectra, len(mean)), sample_covariance(simulations)
    own = cross[:, :, np.equal(*labels.legs)]
    if (np.abs(own - own.swapaxes(0, 1)) > ASYMMETRY * np.abs(own).max((0, 1))).any():
        raise InputError(
            "The cross band powers of a field with itself must be the same for splits [a, b] and [b, a]. "
            "Are the splits on the first two axes, and the spectra named in their order?"
        )
    form_factor(centres, form)
    return SplitEstimate(
        labels,
        centres,
        len(cross),
        len(simulations),
        mean,
        variance,
        sample,
        simulations.mean(0),
        noise,
        form,
    )


def _by_spectrum(values: NDArray, spectra: Names, bins: int) -> NDArray:
    shape = (len(Labels.of(spectra).names), bins)
    return values.reshape(*values.shape[:-2], *shape) if values.shape[-1] == np.prod(shape) else values


@dataclass(frozen=True, eq=False, repr=False)
class SplitEstimate:
    """`band_powers`, the simulations' `signal` and the auto-spectra's `noise` are `(spectra, bins)`."""

    labels: Labels
    multipoles: NDArray
    n_splits: int
    n_simulations: int
    band_powers: NDArray
    noise_variance: NDArray
    sample_variance: NDArray
    signal: NDArray
    noise: NDArray
    form: str = "Dl"

    def __repr__(self) -> str:
        return f"SplitEstimate({self.labels.names}, {len(self.multipoles)} bins, {self.n_splits} splits)"

    @cached_property
    def raw(self) -> NDArray:
        return self.noise_variance + self.sample_variance

    @property
    def has_autos(self) -> bool:
        """Whether the splits' auto-spectra were given. True ones always exceed the mean cross-spectrum."""
        return bool((self.noise[np.equal(*self.labels.legs)] > 0).all())

    @property
    def default_scheme(self) -> str:
        """`deep-auto`, unless auto-spectra are missing or Eq. 3 finds more variance than they explain."""
        if not self.has_autos:
            return "deep"
        excess, error = self.noise_excess
        return "deep" if excess > SIGNIFICANT * error else "deep-auto"

    @cached_property
    def noise_excess(self) -> tuple[float, float]:
        """The fraction by which Eq. 3 exceeds the noise variance that the auto-spectra imply, and its error.

        Noise that is uneven on the sky or in direction has fewer effective modes than the signal.
        """
        total = self._gaussian(self._auto_noise()).diagonal().T
        expected = 1 - self._gaussian(0 * self._signal).diagonal().T / total
        found = self.noise_variance.diagonal().reshape(total.shape) / total
        ratio = np.sum(found * expected) / np.sum(expected**2)
        scatter = np.sum(expected * (found - ratio * expected), axis=0)  # a bin's spectra are not independent
        return float(ratio - 1), float(np.linalg.norm(scatter) / np.sum(expected**2))

    def covariance(self, scheme: str | None = None, reach: float = REACH) -> Covariance:
        """The covariance, conditioned with correlations out to a difference of `reach` in l.

        The default, `auto`, is a deep scheme plus whatever modes distant bins share beyond chance.
        """
        scheme = choose("conditioning scheme", AUTO if scheme is None else scheme, (AUTO, *SCHEMES))
        if scheme == AUTO:
            return self._with_modes(positive(reach, "The reach"))
        if not scheme.startswith("deep"):
            return condition(self.raw, self.multipoles, scheme, self.labels.names, reach)
        gaussian = self._gaussian(self._fitted_noise() if scheme == "deep" else self._auto_noise())
        sigma = np.sqrt(gaussian.diagonal().T)
        own = np.einsum("ssab->sab", to_blocks(self.raw, len(self.multipoles)))
        correlation = np.mean(own / (sigma[:, :, None] * sigma[:, None]), axis=0)
        smooth = definite(smooth_bands(correlation, self.multipoles, positive(reach, "The reach"), degree=2))
        try:
            roots = np.linalg.cholesky(gaussian.transpose(2, 0, 1)).swapaxes(0, 1).reshape(len(self.raw), -1)
        except np.linalg.LinAlgError:
            raise InputError("Some of the spectra have the same signal and noise: leave them out.") from None
        return Covariance(roots @ roots.T * np.tile(smooth, (len(sigma),) * 2), self.labels.names, scheme)

    def rebinned(self, weights: NDArray) -> "SplitEstimate":
        """In wider bins, each the mean of the present ones with a row of `weights`."""
        every = np.kron(np.eye(len(self.signal)), weights)
        matrices = {
            name: every @ getattr(self, name) @ every.T for name in ("noise_variance", "sample_variance")
        }
        vectors = {
            name: getattr(self, name) @ weights.T for name in ("multipoles", "band_powers", "signal", "noise")
        }
        return replace(self, **matrices, **vectors)

    def _with_modes(self, reach: float) -> Covariance:
        """The simulations' shared modes go first, or Eq. 2 would count them in every bin's own scatter."""
        layout = Layout((self.multipoles,) * len(self.signal))
        signal = [self._signal[tuple(self.labels.legs)].ravel()]
        simulated = separate(
            self.sample_variance,
            layout,
            lambda matrix: local_root(matrix + RIDGE * np.diag(matrix.diagonal()), layout, reach),
            signal,
            self.n_simulations - 1,
        )
        local = replace(self, sample_variance=simulated.rest)
        scheme = local.default_scheme

        def deep(raw: NDArray) -> NDArray:
            return replace(local, noise_variance=raw - simulated.rest).covariance(scheme, reach).matrix

        whole = separate(local.raw, layout, lambda raw: np.linalg.cholesky(deep(raw)), signal)
        if not (simulated.found or whole.found):
            return self.covariance(scheme, reach)
        matrix = deep(whole.rest) + whole.modes + simulated.modes
        return Covariance(matrix, self.labels.names, f"{scheme}+modes")

    @cached_property
    def _signal(self) -> NDArray:
        signal = self.labels.matrix(self.signal, "Deep conditioning")
        if signal.diagonal().min() <= 0 or self.sample_variance.diagonal().min() <= 0:
            raise InputError(
                "Deep conditioning needs simulations that differ, and whose auto-spectra are positive in "
                "every bin. Are the spectra named in their order?"
            )
        return signal

    @cached_property
    def _inverse_modes(self) -> NDArray:
        """The prefactor of Eq. 2 in each bin, from the scatter of the simulations."""
        expected = wick(self._signal, 0 * self._signal, self.labels, None).diagonal().T
        return np.mean(self.sample_variance.diagonal().reshape(expected.shape) / expected, axis=0)

    def _gaussian(self, noise: NDArray) -> NDArray:
        """Eq. 2, `(spectra, spectra, bins)`."""
        return self._inverse_modes * wick(self._signal, noise, self.labels, self.n_splits)

    def _auto_noise(self) -> NDArray:
        if not self.has_autos:
            raise InputError("The scheme deep-auto needs each split's auto-spectra, as the entries [a, a].")
        return self.labels.matrix(self.noise, "Deep conditioning")

    def _fitted_noise(self) -> NDArray:
        """The noise for which Eq. 2 gives Eq. 3, smoothed. Only fields of one kind can share any."""
        signal, r, bins = self._signal, self.n_splits / (self.n_splits - 1), len(self.multipoles)
        variance = np.einsum("stbb->stb", to_blocks(self.noise_variance, bins)) / (2 * self._inverse_modes)
        index = self.labels.matrix(np.arange(len(self.signal)), "Deep conditioning").astype(int)
        own, power = index.diagonal(), signal.diagonal().T
        kernel = np.exp(-0.5 * (np.subtract.outer(np.arange(bins), np.arange(bins)) / SMOOTHING) ** 2)
        factor = form_factor(self.multipoles, self.form)
        smoothing = kernel / kernel.sum(0) * factor / factor[:, None]
        # With s + n for each C, Cov(AA, AA) is quadratic in n_AA, and Cov(AA, AB) is then linear in n_AB.
        level = (np.sqrt(np.maximum(power**2 + r * variance[own, own], 0)) - power) / r @ smoothing
        level = np.abs(level)[:, None]  # Eq. 3 of very few splits can be negative
        shared = (variance[own[:, None], index] - level * signal) / (power[:, None] + r * level) @ smoothing
        kinds = np.array([name[0] for name in self.labels.fields])
        scale = np.sqrt(level * level.swapaxes(0, 1))
        coherence = np.equal.outer(kinds, kinds)[..., None] * (shared + shared.swapaxes(0, 1)) / 2
        coherence /= np.where(scale > 0, scale, 1)
        coherence[range(len(own)), range(len(own))] = 1
        return scale * definite(coherence.T, 0.01).T
