"""A few orders at full lmax, where the recurrence must survive rounding and underflow."""

import ducc0
import numpy as np
import pytest
import torch

from torchlens_kernels.legendre import Legendre
from torchlens_kernels.recurrence import table_bytes
from torchlens_kernels.rings import mirror_pairs

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
LMAX = 4500
ORDERS = np.array([0, 1, 2, 3, 40, 700, 1655, 3000, 4400, 4500])
NORTH = np.concatenate([[0.0], ducc0.misc.GL_thetas(LMAX + 1)[[0, 1, 2, 9, 60]], np.linspace(0.1, 1.57, 24)])
THETA = np.concatenate([NORTH, [np.pi / 2], np.pi - NORTH])


def normal(rng, *shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def planes(modes, spin):
    """ducc0's (component, ring, m) from the modes of orders 0, 1, -1, ... of the complex field."""
    if spin == 0:
        return modes.T[None] / np.where(ORDERS > 0, 2, 1)
    plus = modes[np.r_[0, 1 : len(modes) : 2]].T
    minus = modes[::2].T.conj()
    return np.stack([plus + minus, (plus - minus) / 1j]) / 2


def modes_of(legs, spin):
    if spin == 0:
        return legs[0].T
    both = np.stack([legs[0] + 1j * legs[1], legs[0].conj() + 1j * legs[1].conj()], -1)
    return both.reshape(THETA.size, -1).T[1:]


@pytest.mark.parametrize(
    ("dtype", "spin", "tolerance"),
    [(torch.complex64, 0, 2e-5), (torch.complex64, 2, 2e-5), (torch.complex128, 3, 1e-9)],
)
def test_orders_at_full_lmax_match_ducc(dtype, spin, tolerance):
    rng, components = np.random.default_rng(spin), 2 if spin else 1
    starts = ORDERS * (2 * LMAX + 1 - ORDERS) // 2
    spans = [slice(start + max(m, spin), start + LMAX + 1) for m, start in zip(ORDERS, starts, strict=True)]
    options = {"lmax": LMAX, "spin": spin, "theta": THETA}
    options |= {"mval": ORDERS.astype(np.uint64), "mstart": starts.astype(np.uint64)}
    alm = np.zeros((components, (LMAX + 1) * (LMAX + 2) // 2), complex)
    for m, span in zip(ORDERS, spans, strict=True):
        values = normal(rng, components, span.stop - span.start)
        alm[:, span] = values if m else values.real
    north, slots = mirror_pairs(THETA, dtype.to_real())
    legendre = Legendre(north, ORDERS, LMAX, spin, DEVICE, dtype.to_real())

    modes = legendre.synthesis(torch.tensor(alm[None], dtype=dtype, device=DEVICE))
    true = ducc0.sht.alm2leg(alm=alm, **options)
    squares = abs(planes(modes[0].cpu().numpy()[:, slots], spin) - true) ** 2
    for others in ((0, 1), (0, 2)):  # every order by itself, and every ring
        assert np.sqrt(squares.sum(others) / (abs(true) ** 2).sum(others)).max() < tolerance

    legs = normal(rng, *true.shape)
    legs[..., 0] = legs[..., 0].real
    modes.zero_()[0, :, slots] = torch.tensor(modes_of(legs, spin), dtype=dtype, device=DEVICE)
    found, true = legendre.adjoint(modes)[0].cpu().numpy(), ducc0.sht.leg2alm(leg=legs, **options)
    for span in spans:
        assert np.linalg.norm(found[:, span] - true[:, span]) < tolerance * np.linalg.norm(true[:, span])


def test_table_bytes_is_the_size_of_the_tables():
    legendre = Legendre(NORTH, np.arange(301), 300, 2, DEVICE, torch.float32)
    held = sum(table.nbytes for table in vars(legendre).values() if isinstance(table, torch.Tensor))
    assert table_bytes(NORTH.size, 300, torch.float32) == pytest.approx(held, rel=0.05)
