"""Band powers of Gaussian modes, drawn one by one."""

import numpy as np

CENTRES = np.arange(325.0, 900, 50)
NAMES = "TT,TE,EE"
SIGNAL, NOISE = np.array([[2.0, 0.5], [0.5, 1.0]]), np.array([[1.0, 0.0], [0.0, 3.0]])
PAIRS = ((0, 0), (0, 1), (1, 1))


def draw(random, splits=12, signal=SIGNAL, noise=NOISE, pairs=PAIRS, modes=100, sims=200, noise_weight=1.0):
    """Cross band powers, and those of signal simulations. `noise` is the co-add's."""

    def maps(count, covariance):
        values, basis = np.linalg.eigh(covariance)
        white = random.standard_normal((count, len(CENTRES), len(covariance), modes))
        return basis * np.sqrt(np.maximum(values, 0)) @ white

    observed = (maps(1, signal) + noise_weight * maps(splits, splits * noise)).transpose(2, 1, 0, 3)
    cross = np.array([observed[a] @ observed[b].mT for a, b in pairs]).transpose(2, 3, 0, 1) / modes
    skies = maps(sims, signal)
    return cross, np.stack([(skies[:, :, a] * skies[:, :, b]).mean(-1) for a, b in pairs], axis=1)


def in_bins(matrix, pairs=PAIRS):
    return np.array([np.full(len(CENTRES), matrix[pair]) for pair in pairs])
