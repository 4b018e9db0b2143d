"""An approximate inverse of the Wiener filter's system."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchlens.model.fields import diagonal, multiply
from torchlens.model.noise import Noise


class Preconditioner:
    def __init__(self, noise: Noise, design: NDArray) -> None:
        level = diagonal(noise.level, len(design) - 1)
        self.isotropic = np.linalg.inv(np.eye(design.shape[2]) + design.mT @ level @ design)

    def __call__(self, residual: Tensor) -> Tensor:
        return multiply(self.isotropic, residual)
