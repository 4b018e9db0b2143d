"""Time a survey of the study beside plain NumPy: `python scripts/benchmark_covariance.py [DEVICE]`."""

import sys
import time

import numpy as np

import torchlens as tl
from torchlens.bandpowers import survey as paper

SPLITS, DEPTH, SIMULATIONS, REPEATS = 30, 10.0, 300, 3


class Plain:
    """The same survey on the whole grid, with real FFTs in double precision."""

    def __init__(self, lensed):
        n, pixel = paper.PIXELS, np.radians(paper.PIXEL_ARCMIN / 60)
        ell = 2 * np.pi * np.hypot(np.fft.fftfreq(n, pixel)[:, None], np.fft.rfftfreq(n, pixel))
        tt, te, ee = (np.interp(ell, range(len(lensed[key])), lensed[key]) for key in ("tt", "te", "ee"))
        slope = te / np.sqrt(np.where(tt > 0, tt, 1))
        self.signal = np.sqrt(tt), slope, np.sqrt(ee - slope**2)
        t, e = (
            DEPTH * np.sqrt(SPLITS * paper.noise_power(ell, *knee)) * (ell > 0)
            for knee in paper.KNEES.items()
        )
        self.noise, self.window = (t, 0, e), np.outer(paper.taper(), paper.taper())
        bins = np.digitize(ell.ravel(), paper.EDGES) - 1
        self.index = np.concatenate([np.flatnonzero(bins == b) for b in range(len(paper.EDGES) - 1)])
        bins, ell = bins[self.index], ell.ravel()[self.index]
        self.starts = np.searchsorted(bins, range(len(paper.EDGES)))
        self.weights = np.sqrt(ell * (ell + 1) / (4 * np.pi * np.diff(self.starts)[bins]))

    def draw(self, random, roots):
        first, second = random.standard_normal((2, *roots[0].shape, 2)).view(complex)[..., 0]
        return np.array([roots[0] * first, roots[1] * first + roots[2] * second])

    def observe(self, modes):
        return np.fft.rfft2(self.window * np.fft.irfft2(modes)).reshape(2, -1)[:, self.index] * self.weights

    def run(self, seed):
        random, simulations, pairs = np.random.default_rng(seed), [], paper.LABELS.pairs
        for _ in range(SIMULATIONS):
            m = self.observe(self.draw(random, self.signal))
            simulations.append(
                [np.add.reduceat((m[a] * m[b].conj()).real, self.starts[:-1]) for a, b in pairs]
            )
        sky = self.draw(random, self.signal)
        splits = np.stack([self.observe(sky + self.draw(random, self.noise)) for _ in range(SPLITS)], 1)
        bins = np.split(splits, self.starts[1:-1], axis=-1)
        cross = np.array([[(m[a] @ m[b].conj().T).real for m in bins] for a, b in pairs]).transpose(
            2, 3, 0, 1
        )
        return tl.bandpowers.noise_covariance(cross) + tl.bandpowers.sample_covariance(simulations)


def main(device="cpu"):
    lensed = tl.Theory.planck2018().lensed
    plain, survey = Plain(lensed), paper.Survey(lensed, device=device)

    def fast(seed):
        found = survey.run([seed], [(SPLITS, DEPTH)], SIMULATIONS)
        return found["noise_variance"][0] + found["sample_variance"]

    clock = time.process_time if device == "cpu" else time.perf_counter
    seconds, variances = np.zeros((2, REPEATS)), np.zeros((2, 3 * (len(paper.EDGES) - 1)))
    for seed in range(REPEATS):
        for row, run in enumerate((plain.run, fast)):
            start = clock()
            variances[row] += run(seed).diagonal()
            seconds[row, seed] = clock() - start
    slow, quick = seconds.min(1)
    print(f"NumPy {slow:.2f} s, torchlens on {device} {quick:.2f} s: a ratio of {quick / slow:.2f}")
    print(f"Median ratio of their variances: {np.median(variances[1] / variances[0]):.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
