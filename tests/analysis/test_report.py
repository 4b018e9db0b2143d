import base64
import io
import tomllib
from dataclasses import replace
from html.parser import HTMLParser

import healpy as hp
import numpy as np
import pytest
from PIL import Image

import torchlens as tl
from finished import K, folder, result, with_settings  # noqa: F401
from torchlens.analysis.report_maps import Pictures
from torchlens.bandpowers.blinding import blinded
from torchlens.io import write_alm

# ruff: noqa: F811


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(self.texts)
        self.captions = [attributes["alt"] for tag, attributes in self.tags if tag == "img"]
        self.config = tomllib.loads(next(text for text in self.texts if text.startswith("output =")))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def only(result, name, bands=None, **changes):
    kept = {"estimators": {name: bands or result[name]}}
    for part in ("curls", "normalisation", "convergence"):
        kept[part] = {key: value for key, value in getattr(result, part).items() if key == name}
    return replace(result, **kept | changes)


def test_a_run_writes_a_whole_page_that_stands_alone(folder, result):
    page = Page(folder / "report.html")
    assert "script" not in dict(page.tags) and "blind" not in page.text.lower()
    names = {attributes.get("id") for _, attributes in page.tags}
    for _, attributes in page.tags:
        target = attributes.get("src") or attributes.get("href") or "data:"
        assert target.startswith("data:") or target[1:] in names
    for name, bands in result.estimators.items():
        assert "{:.4f} ± {:.4f}".format(*bands.amplitude()) in page.texts
        assert {f"{name}: biases", f"{name}, Wiener-filtered, to L = 2000"} <= set(page.captions)
    assert f"{result.curls['qe-cross'].pte:.3f}" in page.text and "1000\N{EN DASH}1499" in page.texts
    assert page.config == {key: value for key, value in result.config.items() if value != {}}


def test_the_tables_hold_the_band_powers(folder, result):
    for name, bands in result.estimators.items():
        table = np.genfromtxt(folder / f"bandpowers_{name}.txt", names=True)
        np.testing.assert_allclose([table["value"], table["error"]], [bands.values, bands.sigma], rtol=1e-7)
        np.testing.assert_array_equal(table["L_max"], result.edges[1:] - 1)
        debiased = table["raw"] - table["rdn0"] - table["n1"] - table["residual"]
        np.testing.assert_allclose(debiased, table["value"], atol=1e-5 * bands.sigma.max())


def test_nothing_that_undoes_the_blinding_is_shown(folder, result):
    """Two skies of other amplitudes that were blinded to the same band powers give the same files."""
    bands, written = blinded(result["map"], K * result.multipoles, "secret"), []
    kappa = hp.read_alm(folder / "maps" / "map_kappa_alm.fits")
    for factor in (4, 16):  # either is well above the fiducial, so that the Wiener filter scales exactly
        distances = result.convergence["map"].copy()
        distances[0] *= factor
        sky = replace(bands, raw=factor * bands.raw, rdn0=factor * bands.rdn0)
        only(result, "map", sky, blinded=True, convergence={"map": distances}).save(folder / "bandpowers.h5")
        cards = {"RUNKEY": result.key}
        write_alm(folder / "maps" / "map_kappa_alm.fits", factor * kappa, cards=cards, overwrite=True)
        written.append([tl.report(folder).read_text("utf-8"), (folder / "bandpowers_map.txt").read_text()])
    assert written[0] == written[1]
    assert "These results are blinded" in written[0][0] and "BLINDED" in written[0][1]


def test_one_bin_without_rdn0_or_its_own_map_and_with_awkward_names(folder, result):
    def first(value):
        if isinstance(value, dict):
            return {name: first(item) for name, item in value.items()}
        return value[:1, :1] if value.ndim == 2 else value[:1]

    name = '<script>alert("&é")<\\script> {{ 1 + 1 }} $x^$'
    bands = tl.BandPowers(**first(vars(result["map"]) | {"mean_field": result["map"].fiducial}))
    config = with_settings(result, "run", rdn0_simulations=0) | {"output": name}
    one = {"edges": result.edges[:2], "multipoles": result.multipoles[:1], "windows": result.windows[:1]}
    only(result, "map", bands, key="other", config=config, noise_colour=None, **one).save(
        folder / "bandpowers.h5"
    )
    (folder / "maps" / "map_mean_field_alm.fits").write_text("damaged")
    page = Page(tl.report(folder.rename(folder.with_name(name)) / "bandpowers.h5"))
    assert "script" not in dict(page.tags) and page.config["output"] == name
    assert f"CMB lensing: {name}" in page.texts and "RDN0 was turned off" in page.text
    assert "maps/map_kappa_alm.fits: It belongs to another run" in page.text
    assert "maps/map_mean_field_alm.fits: cannot be read" in page.text
    assert not any("Wiener" in caption for caption in page.captions)
    assert any(caption.startswith("Its power") for caption in page.captions)


def test_a_masked_map_is_drawn_where_it_is(tmp_path, result):
    lmax, (longitude, latitude) = 200, (70, -30)
    distance = hp.rotator.angdist(
        hp.pix2ang(128, np.arange(12 * 128**2)), np.radians([90 - latitude, longitude])
    )
    blob = hp.map2alm(np.exp(-((distance / 0.05) ** 2)), lmax, iter=0)
    write_alm(tmp_path / "qe_kappa_alm.fits", blob, cards={"RUNKEY": result.key})
    real = replace(result, shrink=1, sky_fraction=0.01, signal=np.ones(lmax + 1))
    whole, patch = Pictures(real, tmp_path).convergence("qe")

    def reddest(picture):
        image = Image.open(io.BytesIO(base64.b64decode(picture.image.split(",")[1]))).convert("RGBA")
        red, _, blue, opaque = np.moveaxis(np.array(image, float), -1, 0)
        rows, columns = np.nonzero((red > blue + 50) & (opaque > 0))
        return 2 * columns.mean() / image.width - 1, 1 - 2 * rows.mean() / image.height

    x, y = hp.projector.MollweideProj().ang2xy(longitude, latitude, lonlat=True)
    assert reddest(whole) == pytest.approx((x / 2, y), abs=0.02)
    assert reddest(patch) == pytest.approx((0, 0), abs=0.15)
