"""Pictures of a run's maps. They are drawn from the alm, so the pixelisation and its size do not matter."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import ducc0
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchlens.analysis.figure import LMAX_SHOWN, PATCH_DEGREES, cut_patch
from torchlens.bandpowers.result import Measurement
from torchlens.errors import InputError
from torchlens.estimators.response import reciprocal
from torchlens.io.formats import opened
from torchlens.sphere import almxfl, lmax_of, n_alm, resize, spectrum

WIDTH, PATCH_WIDTH = 720, 360  # pixels
LMAX_WHOLE = 128  # what the whole sky's picture can show, in this sky's multipoles
RANGE = 3.0  # of the colour scale, in standard deviations
BANDS = 12


@dataclass(frozen=True)
class Picture:
    image: str  # a data URI
    caption: str
    limit: float | None  # of the colour scale; None if blinded, since it would give the amplitude away


class Pictures:
    """Of the files that belong to one result. `missing` says why others are not shown."""

    def __init__(self, result: Measurement, folder: Path) -> None:
        self._result, self._folder = result, folder
        self._lmax = min(max(2 * LMAX_SHOWN // result.shrink, LMAX_WHOLE), result.signal.size - 1)
        self._centre: tuple[float, float] | None = None
        self.missing: list[str] = []

    def convergence(self, name: str) -> list[Picture]:
        """The whole sky, and a patch of it if that shows more."""
        if (alm := self._read(f"{name}_kappa_alm.fits")) is None:
            return []
        alm = almxfl(alm, self._wiener(alm))
        picture, sky = self._whole(alm, f"{name}, Wiener-filtered")
        if self._lmax <= LMAX_WHOLE:
            return [picture]
        theta, phi = self._centre = self._centre or self._observed(sky)
        degrees = min(2 * PATCH_DEGREES * self._result.shrink, 100)
        patch = cut_patch(alm, self._centre, np.radians(degrees), PATCH_WIDTH)[::-1]
        where = f"{degrees:.0f}° around ({np.degrees(phi):.0f}°, {90 - np.degrees(theta):.0f}°)"
        return [
            picture,
            self._picture(patch, patch.std(), f"{where}, to L = {self._lmax * self._result.shrink}"),
        ]

    def mean_field(self, name: str) -> list[Picture]:
        alm = self._read(f"{name}_mean_field_alm.fits") if self._result[name].mean_field.any() else None
        return [] if alm is None else [self._whole(alm, name)[0]]

    def _read(self, name: str) -> Tensor | None:
        alm = np.zeros((1, n_alm(self._lmax)), complex)
        try:
            with opened(self._folder / name) as contents:
                if str(contents.header.get("RUNKEY")) != self._result.key or contents.pixels is not None:
                    raise InputError("It belongs to another run.")
                contents.read([0], alm)
        except InputError as error:
            self.missing.append(
                str(error).replace(str(self._folder / name), f"{self._folder.name}/{name}", 1)
            )
            return None
        return torch.from_numpy(alm[0])

    def _wiener(self, alm: Tensor) -> NDArray:
        """The fiducial power over the map's own, which holds its noise whatever the estimator."""
        big_l, signal = np.arange(self._lmax + 1), self._result.signal[: self._lmax + 1]
        bands = np.array_split(big_l[2:], min(BANDS, max(self._lmax // 8, 1)))
        power = spectrum(alm).numpy() / self._result.sky_fraction
        share = np.array([signal[band].mean() for band in bands])
        share *= reciprocal(np.array([power[band].mean() for band in bands]))
        return np.interp(big_l, [band.mean() for band in bands], np.minimum(share, 1))

    def _whole(self, alm: Tensor, caption: str) -> tuple[Picture, NDArray]:
        """Tapered, so that a mask's edge does not ring."""
        lmax, (where, inside) = min(lmax_of(alm), LMAX_WHOLE), _mollweide()
        tapered = almxfl(resize(alm, lmax), np.cos(np.pi / 2 * np.arange(lmax + 1) / (lmax + 1))).numpy()
        sky = ducc0.sht.synthesis_general(alm=tapered[None], spin=0, lmax=lmax, loc=where, epsilon=1e-4)[0]
        image = np.full(inside.shape, np.nan)
        image[inside] = sky
        scatter = sky.std() / np.sqrt(self._result.sky_fraction)
        return self._picture(image, scatter, f"{caption}, to L = {lmax * self._result.shrink}"), sky

    def _observed(self, sky: NDArray) -> tuple[float, float]:
        """Colatitude and longitude of where a masked map has most of its power."""
        if self._result.sky_fraction > 0.99 or not sky.any():
            return np.pi / 2, 0.0
        sample = np.random.default_rng(0).choice(_mollweide()[0], 1000, p=sky**2 / (sky @ sky))
        vectors = ducc0.healpix.ang2vec(sample)
        reach = np.arccos(1 - 2 * min(self._result.sky_fraction, 0.1))
        return tuple(sample[np.argmax(np.maximum(vectors @ vectors.T - np.cos(reach), 0).sum(1))])

    def _picture(self, values: NDArray, scatter: float, caption: str) -> Picture:
        from matplotlib.image import imsave

        file, limit = io.BytesIO(), RANGE * float(scatter)
        options = {"quality": 80, "method": 0}
        imsave(file, values, -limit, limit, "RdBu_r", "webp", pil_kwargs=options)
        return Picture(data_uri("webp", file.getvalue()), caption, None if self._result.blinded else limit)


def data_uri(kind: str, contents: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(contents).decode()}"


def _mollweide() -> tuple[NDArray, NDArray]:
    """Colatitude and longitude of the pixels inside the ellipse, and which those are. East is left."""
    x, y = np.meshgrid(*((1 - (2 * np.arange(size) + 1) / size) for size in (WIDTH, WIDTH // 2)))
    inside = x**2 + y**2 < 1
    angle = np.arcsin(y[inside])
    theta, phi = np.arccos((2 * angle + np.sin(2 * angle)) / np.pi), np.pi * x[inside] / np.cos(angle)
    return np.stack([theta, phi % (2 * np.pi)], -1), inside
