"""A cross-only TT estimator that is hardened against point sources, and its N0.

In plancklens this is the key `ptt_bh_s`, made for every pair of splits.
"""

import numpy as np

import torchlens as tl
from torchlens.sphere import spectrum

SHRINK = 25  # a small sky, on which this takes seconds; 1 is the real one
theory, experiment = tl.Theory.planck2018().shrunk(SHRINK), tl.Experiment.preset("act-t").shrunk(SHRINK)
sky = tl.simulate(theory, experiment, n_splits=4)  # yours: alm of shape (n_splits, 1, n_alm), with the beam

rec = tl.Reconstructor(theory, experiment, harden="sources")
kappa = rec.quadratic(sky.splits).kappa.cpu().numpy()  # normalised, and ready for healpy
raw = rec.pairs(sky.splits, "qe").spectrum().cpu().numpy()  # no split enters a product twice

forecast = tl.Forecast(theory, experiment, harden="sources")
n0, plain_n0 = forecast.n0("qe-cross"), tl.Forecast(theory, experiment).n0("qe-cross")
expected = spectrum(sky.phi).cpu().numpy() + n0 + forecast.n1("qe-cross")

big_l = np.arange(2, 2000 // SHRINK)
print(f"Spectrum over input + N0 + N1: {np.average(raw[big_l] / expected[big_l], weights=2 * big_l + 1):.3f}")
print(f"N0 over the plain estimator's: {np.mean(n0[big_l] / plain_n0[big_l]):.3f}")
