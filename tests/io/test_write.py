import errno
import os

import healpy as hp
import numpy as np
import pytest
import torch
from astropy.io import fits
from pixell import enmap

from torchlens.errors import InputError, ResourceError
from torchlens.io import atomic, write_alm, write_map
from torchlens.sphere.pixels import pixels_of


@pytest.fixture(params=["hard links", "no hard links"])
def target(request, tmp_path, monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse)
    return tmp_path / "out" / "result.txt"


def test_atomic_writes_an_ordinary_file_and_overwrites_only_when_asked(target, tmp_path):
    with atomic(target) as temporary:
        temporary.write_text("first")
        assert temporary.suffix == ".txt" and not target.exists()
    (tmp_path / "plain").touch()
    assert target.stat().st_mode == (tmp_path / "plain").stat().st_mode
    with pytest.raises(InputError, match="exists"), atomic(target):
        pytest.fail("The work must not start.")
    with atomic(target, overwrite=True) as temporary:
        temporary.write_text("second")
    assert [file.read_text() for file in target.parent.iterdir()] == ["second"]


def test_atomic_loses_a_race(target):
    with pytest.raises(InputError, match="exists"), atomic(target) as temporary:
        temporary.write_text("ours")
        target.write_text("theirs")
    assert [file.read_text() for file in target.parent.iterdir()] == ["theirs"]


@pytest.mark.parametrize(
    ("fault", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), ResourceError)],
)
def test_a_failed_write_keeps_the_old_file(tmp_path, fault, raised):
    (tmp_path / "result").write_text("old")
    with pytest.raises(raised), atomic(tmp_path / "result", overwrite=True) as temporary:
        temporary.write_text("half")
        raise fault
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(("name", "dtype"), [("map.fits", np.float32), ("map.fits.gz", np.float64)])
def test_healpy_reads_our_maps(tmp_path, name, dtype):
    maps = np.random.default_rng(0).normal(size=(3, 12 * 12**2)).astype(dtype)
    maps[1, 5] = np.nan
    write_map(tmp_path / name, torch.from_numpy(maps), frame="Galactic", pixel_window=False, shrink=4)
    read, header = hp.read_map(tmp_path / name, field=None, h=True)
    assert np.isnan(maps[1, 5]) and read.dtype.itemsize == maps.itemsize
    np.testing.assert_array_equal(read, np.nan_to_num(maps, nan=hp.UNSEEN))
    expected = {"POLCCONV": "COSMO", "COORDSYS": "G", "TUNIT3": "uK", "PIXWIN": False, "SHRINK": 4}
    assert expected.items() <= dict(header).items()


@pytest.mark.parametrize("planes", [(), (2,), (3,)])
def test_pixell_reads_our_maps(tmp_path, planes):
    shape, wcs = enmap.band_geometry(np.radians([-60, 20]), res=np.radians(10), dims=planes)
    maps = enmap.ndmap(np.random.default_rng(0).normal(size=shape), wcs)[..., ::-1, 3:20]
    write_map(tmp_path / "map.fits", maps)
    read = enmap.read_map(str(tmp_path / "map.fits"))
    np.testing.assert_array_equal(read, maps)
    assert pixels_of(read) == pixels_of(maps)


def test_healpy_reads_our_alm(tmp_path):
    alm = (np.random.default_rng(0).normal(size=(3, 66, 2)) @ [1, 1j]).astype(np.complex64)
    write_alm(tmp_path / "teb.fits", torch.from_numpy(alm))
    np.testing.assert_array_equal(hp.read_alm(tmp_path / "teb.fits", (1, 2, 3)), alm)
    write_alm(tmp_path / "kappa.fits", alm[0], names="KAPPA", units="")
    np.testing.assert_array_equal(hp.read_alm(tmp_path / "kappa.fits"), alm[0])
    assert fits.getval(tmp_path / "kappa.fits", "EXTNAME", 1) == "KAPPA"


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("caf\u00e9\nEND", r"caf\xe9\nEND"),
        ("scale: 2", r"scale\x3a 2"),
        ("scale: 2 K", "scale: 2 K"),
        ("it's /data/x", "it's /data/x"),
        ("a' / b", r"a' \x2f b"),
        ("x" * 62 + "'ORDERING= 'NESTED'" * 9, "x" * 62 + "'ORDERING= 'NESTED'" * 9),
    ],
)
def test_users_text_stays_text(tmp_path, text, stored):
    cards = {"config": text, "estimator": text, "seed": (np.int64(3), "of the sky"), "loss": np.nan}
    write_map(tmp_path / "map.fits", np.arange(12.0), cards=cards)
    header = fits.getheader(tmp_path / "map.fits", 1)
    assert [header[key] for key in cards] == [stored, stored, 3, "nan"]
    assert hp.read_map(tmp_path / "map.fits").tolist() == list(range(12))


@pytest.mark.parametrize("key", ["ordering", "TZERO1", "TTYPE1", "a=b"])
def test_cards_cannot_change_the_data(tmp_path, key):
    with pytest.raises(InputError, match="card"):
        write_map(tmp_path / "map.fits", np.arange(12.0), cards={key: 1})
    assert not list(tmp_path.iterdir())
