"""Which conditioning is enough for a survey, by simulating its band powers without any maps.

In a bin of nu Gaussian modes, the products of the sky and the splits' noise follow a Wishart distribution.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import brentq
from scipy.special import ndtr

from torchlens import progress
from torchlens.bandpowers.arrays import MIN_SPLITS, bin_edges, count, form_factor, positive, real_array
from torchlens.bandpowers.conditioning import SCHEMES, SplitEstimate
from torchlens.bandpowers.covariance import analytic_covariance, sample_covariance, split_moments
from torchlens.bandpowers.labels import Labels, Names
from torchlens.bandpowers.likelihood import Covariance
from torchlens.bandpowers.survey import LABELS, Survey, noise_power
from torchlens.errors import InputError
from torchlens.model.experiment import ARCMIN
from torchlens.model.theory import Theory
from torchlens.sphere import get_engine

PARAMETERS = ("peak position", "amplitude")
MOST_BAND_POWERS, MOST_SPLITS = 1500, 200
ONE_SIGMA = ndtr(np.array([-1, 0, 1]))


@dataclass(frozen=True)
class Outcome:
    """What a scheme does. Each array has an entry for each of `PARAMETERS`, in units of its true error."""

    negative: float  # the fraction of the eigenvalues
    error: NDArray  # the median of those that the likelihood reports
    shift: NDArray  # the median, from the fit with the true covariance
    scatter: NDArray  # half the central 68% of those shifts
    inflation: NDArray  # the factor on the reported errors with which they cover the truth 68% of the time


@dataclass(frozen=True)
class Advice:
    """`scheme` is the mildest that is `enough`, or else the best. Multiply its errors by `inflation`."""

    outcomes: dict[str, Outcome]
    scheme: str
    inflation: float
    enough: bool


def noise_spectra(
    depth: float,
    beam_fwhm: float = 0.0,
    knee_t: tuple[float, float] | None = None,
    knee_p: tuple[float, float] | None = None,
    lmax: int = 8000,
) -> dict[str, NDArray]:
    """Eq. 5 over the square of a Gaussian beam. A knee is (multipole, slope); E has twice T's power."""
    ell, width = np.arange(lmax + 1.0), float(real_array(beam_fwhm, "The beam", 0)) * ARCMIN
    level = positive(depth, "The depth") ** 2 * np.exp(
        np.minimum(ell * (ell + 1) * width**2 / np.log(256), 50)
    )
    for knee in filter(None, (knee_t, knee_p)):
        if not (len(knee) == 2 and knee[0] > 0 >= knee[1] > -20):
            raise InputError(
                f"A knee is a multipole and a negative slope, such as 1000 and -3.5, not {knee}."
            )
    return {
        name.lower(): level * noise_power(ell, name, knee) for name, knee in (("TT", knee_t), ("EE", knee_p))
    }


def advise(
    n_splits: int,
    edges: ArrayLike,
    noise: Mapping[str, ArrayLike],
    sky_fraction: float,
    *,
    spectra: Names = "TT,TE,EE",
    n_simulations: int = 300,
    correlation: float = 0.05,
    tolerance: float = 0.02,
    theory: Theory | None = None,
    trials: int = 300,
    seed: int = 0,
    device: str | None = None,
) -> Advice:
    """Try every scheme on simulated band powers.

    `noise` has the co-add's N_l over the beam, as `tt` and `ee`. `correlation` is that of neighbouring bins,
    by the mask. A scheme is enough if neither the peak position nor the amplitude needs its error inflated
    by more than `tolerance`.
    """
    n_splits, edges = count(n_splits, "splits", MIN_SPLITS), bin_edges(edges)
    n_simulations, trials = count(n_simulations, "simulations", 2), count(trials, "trials", 10)
    tolerance, kept = positive(tolerance, "The tolerance"), Labels.of(spectra)
    LABELS.entries(kept.names, 1)
    labels = LABELS if len(kept.fields) == 2 else kept
    if n_splits > MOST_SPLITS or len(labels.names) * (len(edges) - 1) > MOST_BAND_POWERS:
        raise InputError(f"Advice is limited to {MOST_SPLITS} splits and {MOST_BAND_POWERS} band powers.")
    if not 0 <= correlation <= 0.4:
        raise InputError(f"The correlation of neighbouring bins must be from 0 to 0.4, not {correlation}.")
    sky = _Sky(labels, edges, theory or Theory.planck2018(), noise, sky_fraction, correlation, device)
    entries = labels.entries(kept.names, len(edges) - 1)
    truth, terms = sky.covariance(n_splits).keep(kept.names), sky.terms[:, entries]
    random, fits, negatives = np.random.default_rng(seed), [], []
    with progress.task("Trials", trials) as advance:
        for trial in range(1, trials + 1):
            measured = sky.measurement(n_splits, n_simulations, random)
            tried = [measured.covariance(scheme).keep(kept.names) for scheme in SCHEMES]
            residual = measured.band_powers.ravel()[entries] - terms[-1]
            fits.append([_each_alone(covariance, residual, terms) for covariance in (truth, *tried)])
            negatives.append([covariance.negative / len(entries) for covariance in tried])
            if trial % 50 == 0:
                advance(50, "")
    (ideal, *values), (sigma, *errors) = np.transpose(fits, (2, 1, 0, 3))
    outcomes = {
        scheme: _outcome(float(negative), (value - ideal) / sigma, error / sigma)
        for scheme, negative, value, error in zip(SCHEMES, np.mean(negatives, 0), values, errors, strict=True)
    }
    # Errors that are too wide, since directions were dropped, are no merit.
    costs = {name: np.max(np.maximum(o.inflation, o.inflation * o.error)) for name, o in outcomes.items()}
    enough = [name for name, cost in costs.items() if cost <= 1 + tolerance]
    scheme = enough[0] if enough else min(costs, key=costs.__getitem__)
    return Advice(outcomes, scheme, max(1.0, float(outcomes[scheme].inflation.max())), bool(enough))


def _each_alone(covariance: Covariance, residual: NDArray, terms: NDArray) -> NDArray:
    """The best fit and the error of each parameter, with the other fixed."""
    white, *columns = covariance.whiten(np.array([residual, *terms]))
    fisher = np.sum(np.square(columns), axis=1)
    return np.array([columns @ white / fisher, fisher**-0.5])


def _outcome(negative: float, shifts: NDArray, errors: NDArray) -> Outcome:
    def inflation(shift: NDArray, error: NDArray) -> float:
        # The ideal fit's own scatter is a unit Gaussian, which needs no sampling.
        def excess(factor: float) -> float:
            return np.mean(ndtr(factor * error - shift) - ndtr(-factor * error - shift)) - np.ptp(ONE_SIGMA)

        return brentq(excess, 0, np.max((np.abs(shift) + 2) / error))

    low, median, high = np.quantile(shifts, ONE_SIGMA, axis=0)
    factors = np.array([inflation(*pair) for pair in zip(shifts.T, errors.T, strict=True)])
    return Outcome(negative, np.median(errors, axis=0), median, (high - low) / 2, factors)


class _Sky:
    """Independent bins of Gaussian modes, each then mixed a little with its neighbours."""

    def __init__(
        self,
        labels: Labels,
        edges: NDArray,
        theory: Theory,
        noise: Mapping[str, ArrayLike],
        sky_fraction: float,
        correlation: float,
        device: str | None,
    ) -> None:
        self.labels, self.device = labels, get_engine(device).device
        theory.require("lensed", int(np.ceil(edges[-1])), "the last bin")
        ell = np.arange(int(np.ceil(edges[-1])))
        weights = (2 * ell + 1) * (np.digitize(ell, edges) == np.arange(1, len(edges))[:, None])
        self.modes = np.round(weights.sum(1) * positive(sky_fraction, "The sky fraction", 1))
        if self.modes.min() < 2:
            raise InputError("Some bins have fewer than two modes on this much sky. Use wider bins.")
        weights = weights / weights.sum(1, keepdims=True)
        self.centres, factor = weights @ ell, form_factor(ell, "Dl")
        curves = {key.lower(): real_array(cl, f"The noise {key}", 1)[: len(ell)] for key, cl in noise.items()}
        curves["te"] = np.zeros(len(ell))
        for name in (2 * field.lower() for field in labels.fields):
            if len(curves.get(name, ())) < len(ell) or curves[name][int(edges[0]) :].min() <= 0:
                raise InputError(f"The noise needs {name}, positive in all bins and from l = 0 to {ell[-1]}.")
        signal = np.array([theory.lensed[name.lower()][: len(ell)] * factor for name in labels.names])
        self.signal = signal @ weights.T
        self.noise = np.array([curves[name.lower()] * factor for name in labels.names]) @ weights.T
        neighbours = correlation / 2 * (np.eye(len(weights), k=1) + np.eye(len(weights), k=-1))
        self.mixing = neighbours + np.diag(1 - neighbours.sum(1))
        stretch = -ell * np.gradient(signal, axis=1) @ weights.T
        self.terms = (np.array([stretch, self.signal]) @ self.mixing).reshape(2, -1)  # as in PARAMETERS
        self.roots = [np.linalg.cholesky(labels.matrix(x, "Advice").T) for x in (self.signal, self.noise)]

    def covariance(self, n_splits: int) -> Covariance:
        mixing = np.kron(np.eye(len(self.signal)), self.mixing)
        independent = analytic_covariance(self.signal, self.noise, self.modes, self.labels.names, n_splits)
        return Covariance(mixing @ independent @ mixing, self.labels.names)

    def measurement(self, n_splits: int, n_simulations: int, random: np.random.Generator) -> SplitEstimate:
        simulations = self._products(0, n_simulations, random)[:, 0, 0].numpy(force=True)
        cross = Survey.cross(self._products(n_splits, 1, random)[0], n_splits, 1.0)
        mean, noise, variance = (values.numpy(force=True) for values in split_moments(cross))
        sample, signal = sample_covariance(simulations), simulations.mean(0)
        return SplitEstimate(
            self.labels, self.centres, n_splits, n_simulations, mean, variance, sample, signal, noise
        )

    def _products(self, n_splits: int, draws: int, random: np.random.Generator) -> torch.Tensor:
        """As `Survey.products`, `(draws, N + 1, N + 1, spectra, bins)`, by Bartlett's decomposition."""
        fields, bins = len(self.labels.fields), len(self.modes)
        size = fields * (n_splits + 1)
        left = self.modes[:, None] - np.arange(size)  # columns past the number of modes are empty
        triangle = np.zeros((draws, bins, size, size))
        rows, columns = np.tril_indices(size, -1)
        triangle[..., rows, columns] = random.standard_normal((draws, bins, len(rows)))
        triangle[..., range(size), range(size)] = np.sqrt(
            random.chisquare(np.maximum(left, 1), (draws, bins, size))
        )
        triangle *= ((left > 0) / np.sqrt(self.modes[:, None]))[:, None]
        stacked = np.stack([self.roots[0], *[self.roots[1]] * n_splits], 1)
        roots, unit, mixing = (
            torch.as_tensor(x, device=self.device) for x in (stacked, triangle, self.mixing)
        )
        maps = torch.einsum("bnfg,dbngk->fdbnk", roots, unit.unflatten(2, (-1, fields)))
        products = torch.stack([maps[a] @ maps[b].mT for a, b in self.labels.pairs], 1)
        return products.permute(0, 3, 4, 1, 2) @ mixing
