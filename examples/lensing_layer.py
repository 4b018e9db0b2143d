"""Lensing as a layer of a PyTorch model: fit the potential that takes a known sky to its lensed self.

The layer does what lenspyx's `lensgclm` does, with gradients in the sky and in the potential.
"""

import numpy as np
import torch

import torchlens as tl
from torchlens.sphere import almxfl, dot, n_alm

LMAX, LMAX_PHI = 48, 16
theory = tl.Theory.planck2018().shrunk(50)  # a small sky, on which this takes seconds


class LensedSky(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lens = tl.LensLayer("T", lmax_unlensed=LMAX, lmax=LMAX, device="cpu")
        # The potential over its prior's amplitude, so that one learning rate suits every L.
        self.white = torch.nn.Parameter(torch.zeros(n_alm(LMAX_PHI), dtype=torch.complex64))

    def forward(self, unlensed: torch.Tensor) -> torch.Tensor:
        return self.lens(unlensed, almxfl(self.white, np.sqrt(theory.phi)))


def white(*shape: int, lmax: int) -> torch.Tensor:
    alm = torch.randn(*shape, n_alm(lmax), dtype=torch.complex64)
    alm[..., : lmax + 1] = 2**0.5 * alm[..., : lmax + 1].real  # m = 0
    return almxfl(alm, np.arange(lmax + 1) >= 2)


torch.manual_seed(0)
root, model = np.sqrt(theory.unlensed["tt"]), LensedSky()
unlensed, truth = almxfl(white(1, 1, lmax=LMAX), root), white(lmax=LMAX_PHI)  # (batch, components, n_alm)
lensed = model.lens(unlensed, almxfl(truth, np.sqrt(theory.phi)))

optimiser = torch.optim.Adam(model.parameters(), lr=0.2, betas=(0.7, 0.99))
for step in range(31):
    optimiser.zero_grad()
    residual = almxfl(model(unlensed) - lensed, 1 / root.clip(root[LMAX]))
    loss = dot(residual, residual).sum()
    loss.backward()
    optimiser.step()
    if step % 10 == 0:
        error = model.white.detach() - truth
        print(
            f"step {step}: loss {loss.item():.3f}, error {(dot(error, error) / dot(truth, truth)).sqrt():.3f}"
        )
