"""Whether noise that the filter does not know still cancels in the cross-only MAP of a masked sky.

python scripts/validate_noise.py            # the default stopping rule
python scripts/validate_noise.py --steps 3  # a fixed schedule, as in `torchlens run`

Each sky is reconstructed as it is, and with its noise power doubled on average, in an uneven pattern. The
added noise of a pair's two splits takes all four signs. The mean over those has no term that is odd in
either, so what is left is the noise that does not cancel. It uses only the public API, and so can measure
other releases too.
"""

import argparse
import time
from itertools import pairwise, product

import healpy as hp
import numpy as np
from footprints import survey
from measure import hardware, header, row

import torchlens as tl

PAIRS = (0, 1), (2, 3)
EDGES = np.array([2, 200, 500, 1000, 2000])  # of the bands, on the real sky


class Trial:
    def __init__(self, shrink, steps):
        self.theory, self.experiment = survey("wide", shrink)
        self.rec = tl.Reconstructor(self.theory, self.experiment, mean_field_sims=8)
        self.seen = self.experiment.coverage.mask > 0
        theta, phi = self.experiment.pixels.angles()
        self.pattern = np.sin(theta) ** 4 * np.cos(4 * phi)
        mean_field = self.rec.quadratic(self.sky(10**6)).mean_field
        self.options = {"mean_field": mean_field, "steps": steps}

    def sky(self, seed):
        return tl.simulate(self.theory, self.experiment, 4, seed).splits.cpu().numpy()

    def added_noise(self, seed, shape):
        variance = 4 * (1 + 0.8 * self.pattern) / np.where(self.seen, self.experiment.ivar, np.inf)
        return np.random.default_rng(seed).standard_normal(shape) * np.sqrt(variance)

    def convergences(self, splits, subsets=PAIRS, cross=True):
        """The maps of these subsets' maxima, zero under the mask."""
        data, ell = self.rec.prepare(splits), np.arange(self.experiment.lmax + 1.0)
        found = [self.rec.iterative(data, cross, subset=one, **self.options).phi_wiener for one in subsets]
        alms = [hp.almxfl(np.asarray(phi.cpu(), complex), ell * (ell + 1) / 2) for phi in found]
        return self.seen * np.array([hp.alm2map(alm, self.experiment.pixels.nside) for alm in alms])

    def band_powers(self, maps):
        ell = np.arange(self.experiment.lmax + 1)
        band = np.digitize(ell * self.experiment.shrink, EDGES) * (ell > 1)
        return np.bincount(band, (2 * ell + 1) * hp.anafast(*maps, lmax=ell[-1], iter=0))[1 : len(EDGES)]

    def paired(self, seed):
        """A sky's two maps, and their mean over the signs of the added noise."""
        splits = self.sky(seed)
        noise = self.added_noise(seed, splits.shape)
        signs = [np.tile(pair, 2)[:, None, None] for pair in product((1, -1), repeat=2)]
        noisier = [self.convergences(splits + sign * noise) for sign in signs]
        return self.convergences(splits), np.mean(noisier, 0)

    def coadd_shift(self, seed):
        """What the same noise does to the co-add MAP, for scale."""
        splits = self.sky(seed)
        noise = self.added_noise(seed, splits.shape)
        maps = [self.convergences(splits + sign * noise, [None], False)[0] for sign in (1, -1, 0)]
        return (maps[0] + maps[1]) / 2 - maps[2]

    def along_pattern(self, shift):
        """The rms convergence of the part of a map that follows the noise's pattern."""
        pattern = self.pattern[self.seen] - self.pattern[self.seen].mean()
        return shift[..., self.seen] @ pattern / len(pattern) / pattern.std()


def mean_and_error(values):
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=1) / np.sqrt(len(values)):.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--skies", type=int, default=16)
    parser.add_argument("--shrink", type=int, default=32)
    parser.add_argument("--steps", type=int, help="by default each MAP stops by itself")
    args = parser.parse_args()
    print(f"torchlens {tl.__version__}; {hardware()}")
    trial = Trial(args.shrink, args.steps)
    plain, noisier = np.array([trial.paired(seed) for seed in range(args.skies)]).swapaxes(0, 1)
    # Both in per cent: of the maps' rms convergence, and of their mean band powers.
    unit = plain[..., trial.seen].std() / 100
    powers = [np.array([trial.band_powers(maps) for maps in skies]) for skies in (plain, noisier)]
    changes = 100 * (powers[1] - powers[0]) / powers[0].mean(0)
    coadd = [trial.along_pattern(trial.coadd_shift(seed)) / unit for seed in range(3)]
    bands = [f"Power at L = {low}-{high}" for low, high in pairwise(EDGES)]
    header("Mean field", "That of the co-add", *bands, "CPU seconds")
    mean_field = trial.along_pattern((noisier - plain).mean(1)) / unit
    row(*map(mean_and_error, (mean_field, coadd, *changes.T)), time.process_time())


if __name__ == "__main__":
    main()
