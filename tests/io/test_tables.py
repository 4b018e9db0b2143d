from functools import cache

import camb
import numpy as np
import pytest

from torchlens.errors import InputError
from torchlens.io import read_curve, read_spectra

LMAX = 600
ELL = np.arange(LMAX + 1.0)
KEYS = ("tt", "ee", "bb", "te")


@cache
def cosmology():
    params = camb.set_params(H0=67.4, ombh2=0.0224, omch2=0.12, tau=0.054, As=2.1e-9, ns=0.965, lmax=LMAX)
    params.set_accuracy(AccuracyBoost=0.6)
    params.NonLinear = camb.model.NonLinear_none
    return camb.get_results(params)


def cmb(lensed, raw=False, unit="muK"):
    get = cosmology().get_lensed_scalar_cls if lensed else cosmology().get_unlensed_scalar_cls
    return get(LMAX, CMB_unit=unit, raw_cl=raw).T


def potential(raw=False):
    return cosmology().get_lens_potential_cls(LMAX, CMB_unit="muK", raw_cl=raw).T


def save(folder, *columns, start=2, **options):
    np.savetxt(folder / "table.dat", np.vstack([ELL, *columns]).T[start:], **options)
    return folder / "table.dat"


def assert_holds(spectra, lensed, phi):
    found, absent = (spectra.lensed, spectra.unlensed) if lensed else (spectra.unlensed, spectra.lensed)
    np.testing.assert_allclose([found[key] for key in KEYS], cmb(lensed, raw=True), rtol=1e-6)
    assert absent is None
    if phi:
        np.testing.assert_allclose(spectra.phi, potential(raw=True)[0], rtol=1e-6)
    else:
        assert spectra.phi is None


@pytest.mark.parametrize("start", [0, 1, 2])
@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("lensed", [False, True])
def test_headerless_spectra(tmp_path, start, raw, lensed):
    assert_holds(read_spectra(save(tmp_path, cmb(lensed, raw), start=start)), lensed, phi=False)
    assert_holds(
        read_spectra(save(tmp_path, cmb(lensed, raw), potential(raw), start=start)), lensed, phi=True
    )


def test_cambs_own_file_has_lensed_spectra_in_the_columns_of_lenspotentialcls(tmp_path):
    cosmology().save_cmb_power_spectra(tmp_path / "camb.txt", LMAX)
    assert_holds(read_spectra(tmp_path / "camb.txt"), lensed=True, phi=True)


@pytest.mark.parametrize("header", ["", "L TT EE TE PP TP"])
def test_scalcls(tmp_path, header):
    pp = potential(raw=True)[0] * ELL**4 * 2.7255e6**2
    path = save(tmp_path, cmb(False)[[0, 1, 3]], pp, 0 * pp, header=header)
    assert_holds(read_spectra(path), lensed=False, phi=True)


def test_the_header_gives_the_order(tmp_path):
    columns = [*cmb(True)[[0, 3, 1, 2]], potential()[0]]
    assert_holds(read_spectra(save(tmp_path, *columns, header="L TT TE EE BB PP")), lensed=True, phi=True)
    with pytest.raises(InputError, match=r"table.dat.*Name the columns"):
        read_spectra(save(tmp_path, *columns))


def test_tensor_spectra_are_not_taken_for_plain_c_l(tmp_path):
    tensors = cmb(False) * 0.005 / (1 + (ELL / 100) ** 4)
    with pytest.raises(InputError, match="neither D_l nor C_l"):
        read_spectra(save(tmp_path, tensors))


def test_zeros_at_the_top_are_not_spectra(tmp_path):
    spectra = read_spectra(save(tmp_path, cmb(False) * (ELL <= 500), potential() * (ELL <= 400)))
    assert (spectra.unlensed["ee"].size, spectra.phi.size) == (501, 401)


def test_form_settles_what_the_spectra_cannot(tmp_path):
    short = save(tmp_path, cmb(True) * (ELL <= 200))
    with pytest.raises(InputError, match="`form`"):
        read_spectra(short)
    np.testing.assert_allclose(read_spectra(short, "LENSEDCLS").lensed["bb"], cmb(True, raw=True)[2, :201])
    with pytest.raises(InputError, match="that of D_l"):
        read_spectra(short, "lensed_cl")


@pytest.mark.parametrize("form", [None, "lensedCls"])
def test_spectra_in_other_units_or_with_gaps_are_refused(tmp_path, form):
    with pytest.raises(InputError, match=r"uK\^2"):
        read_spectra(save(tmp_path, cmb(True, unit="K")), form)
    with pytest.raises(InputError, match="no row for l = 2"):
        read_spectra(save(tmp_path, cmb(True), start=30), form)


@pytest.mark.parametrize(
    "text",
    [
        "0 2.0\n1 1.5\n2 0.5",
        "\ufeffell,b\r\n0,2.0\r\n\r\n1, 1.5\r\n2,0.5,\r\n,,\r\n",
        'Beam of PA5\n"l";"b";"error"\n"0";"2.0";9\n1;1.5;9\n2;.5;9\n',
        "# l b\n0.0e0\t0.2D+01 # peak\n% note\n2\t5E-1\n1\t1.5\n",
        ",ell,b\n7,0,2\n8,1,1.5\n9,2,0.5\n",
        "0 2\n1 1.5\n2 0.5\n3 inf\n",
        "b l\n2 0\n1.5 1\n0.5 2\n",
    ],
)
def test_curves_as_they_are_saved(tmp_path, text):
    (tmp_path / "beam.txt").write_bytes(text.encode())
    assert read_curve(tmp_path / "beam.txt").tolist() == [2.0, 1.5, 0.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0;2,0\n1;1,5\n", "Line 1 has '2,0'"),
        ("0 2,0\n1 1,5\n", "Line 1 has '0 2'"),
        ("0,2,1\n1,,1\n", "Line 2 has ''"),
        ("0 2 1\n1 1 1\n2 1", "Line 3 has 2 columns"),
        ("1.0\n0.9\n0.8\n", "l in the first column"),
        ("1.0 1.0\n0.9 0.9\n0.8 0.8\n", "must hold the multipoles"),
        ("0 1\n1e12 1\n", "at most"),
        ("0 1\n1 1\n1 2\n2 1\n", "l = 1 has two rows"),
        ("0 1\n1 nan\n2 1\n", "NaN"),
        ("b l error\n1 0 9\n1 1 9\n", "Put l first"),
        ("", "Expected a row"),
    ],
)
def test_bad_tables_name_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "beam.txt").write_text(text)
    with pytest.raises(InputError, match=f"beam.txt: .*{message}"):
        read_curve(tmp_path / "beam.txt")


def test_sparse_curves_are_interpolated_and_never_extended(tmp_path):
    beam = np.exp(-ELL * (ELL + 1) / 400**2)
    path = tmp_path / "beam.txt"
    np.savetxt(path, np.c_[ELL, 0 * ELL, beam][40::20], header="l zero beam")
    np.testing.assert_allclose(read_curve(path, "Beam")[40:], beam[40:], rtol=1e-4)
    np.testing.assert_allclose(read_curve(path, 2, lmin=40, lmax=LMAX)[:40], beam[40])
    for options, message in [({"lmax": 601}, "ends at l = 600"), ({"lmin": 39}, "starts at l = 40")]:
        with pytest.raises(InputError, match=message):
            read_curve(path, **options)
    with pytest.raises(InputError, match=r"absent.txt.*No such file"):
        read_curve(tmp_path / "absent.txt")
