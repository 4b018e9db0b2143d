from functools import cache

import camb
import healpy as hp
import numpy as np
import pytest
from astropy.io import fits

from torchlens.errors import InputError
from torchlens.io import read_curve, read_noise_curve, read_spectra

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


@pytest.mark.parametrize("header", ["L TT TE EE", "TT EE TE BB", "L TT BB PP TP"])
def test_a_header_that_does_not_fit_is_not_passed_over(tmp_path, header):
    with pytest.raises(InputError, match=f"header names {header}"):
        read_spectra(save(tmp_path, cmb(True), header=header))


@pytest.mark.parametrize("lensed", [False, True])
def test_class_files(tmp_path, lensed):
    columns = [*cmb(lensed, unit=None)[[0, 1, 3, 2]], potential()[0] / np.maximum(ELL * (ELL + 1), 1)]
    header = "dimensionless total [l(l+1)/2pi] C_l's\n\n1:l 2:TT 3:EE 4:TE 5:BB 6:phiphi 7:TPhi 8:Ephi"
    assert_holds(read_spectra(save(tmp_path, *columns, ELL, ELL, header=header)), lensed, phi=True)
    assert_holds(read_spectra(save(tmp_path, *columns, ELL, ELL), "CLASS"), lensed, phi=True)
    header = "dimensionless total [l(l+1)/2pi] C_l's\n1:l 2:TT 3:EE 4:BB 5:TE 6:dd 7:dT 8:dE"  # format = camb
    assert_holds(read_spectra(save(tmp_path, cmb(lensed), potential(), header=header)), lensed, phi=True)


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
        "# l b\n0.0e0\t0.2E+01 # peak\n# note\n2\t5E-1\n1\t1.5\n",
        ",ell,b\n7,0,2\n8,1,1.5\n9,2,0.5\n",
        "0 2\n1 1.5\n2 0.5\n3 inf\n",
        "b l\n2 0\n1.5 1\n0.5 2\n",
        "b l error\n2 0 9\n1.5 1 9\n0.5 2 9\n",
        "2.0\n1.5\n0.5\n",
        "beam\n2.0\n1.5\n0.5\n",
        "ell,150\n-,-\n0,2\n1,1.5\n2,0.5\n",
        "0 2 0 0\n1 1.5 0.01 -0.01\n2 0.5 0.02 0.01\n",  # ACT's error modes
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
        ("n/a,2\n1,1\n2,1\n", "Line 1 has 'n/a'"),
        ("about 0,2,2\n1,1,1\n2,1,1\n", "Line 1 has 'about 0'"),
        ("0,2\n#N/A,1\n2,1\n", "Line 2 has '#N/A'"),
        ("l,TT,EE\n0,2,\n1,1,\n", "header names l, TT, EE"),
        ('"l" "b"\n"1" 0 2\n"2" 1 1\n', "header names l, b"),
        (",0,1\n0,0,2\n1,1,1\n", "is an index"),
        ("0 1 1\n1 1 1\n2 0.9 0.8\n", "there are: 1, 2"),
        ("1.0 1.0\n0.9 0.9\n0.8 0.8\n", "must hold the multipoles"),
        ("0 1\n1e12 1\n", "at most"),
        ("0 1\n1 1\n1 2\n2 1\n", "l = 1 has two rows"),
        ("0 1\n1 nan\n2 1\n", "NaN or infinite at l = 1"),
        ("", "no rows of numbers"),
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
            read_curve(path, 2, **options)
    with pytest.raises(InputError, match=r"absent.txt.*No such file"):
        read_curve(tmp_path / "absent.txt")


@pytest.mark.parametrize(
    "header",
    [
        "# EE noise\n# columns: [ell] [Deproj-0] [Deproj-1]",
        "# ell, Deproj-0, Deproj-1",
        "l Deproj-0 (uK^2) Deproj-1 (uK^2)",
        '"l" "Deproj-0" "Deproj-1"',
    ],
)
def test_several_curves_are_listed_and_one_is_chosen(tmp_path, header):
    path = tmp_path / "n.txt"
    path.write_text(f"{header}\n10 1e-5 2e-5\n100 1e-5 2e-5\n")
    for read in (read_curve, lambda path, **options: read_noise_curve(path, "T", **options)):
        with pytest.raises(InputError, match=r"n.txt: .*there are: Deproj-0, Deproj-1.*`column`"):
            read(path)
        np.testing.assert_allclose(read(path, column="deproj-1"), np.full(101, 2e-5))
        np.testing.assert_allclose(read(path, column=1), np.full(101, 1e-5))


def test_curves_in_fits_and_npy(tmp_path):
    beam, path = hp.gauss_beam(np.radians(0.5), 100, pol=True).T, tmp_path / "b.fits"
    np.save(tmp_path / "b.npy", beam[0])
    hp.write_cl(path, beam[:3])
    for file in (path, tmp_path / "b.npy"):
        np.testing.assert_array_equal(read_curve(file), beam[0])
    hp.write_cl(path, np.outer([1, 2, 3, 4], np.ones(50)), overwrite=True)
    assert [read_noise_curve(path, field)[9] for field in "TP"] == [1, 2]

    def table(name, power):
        columns = np.rec.fromarrays([np.arange(2, 101), beam[0, 2:] ** power], names="ELL,BL")
        return fits.BinTableHDU(columns, name=name)

    fits.HDUList([fits.PrimaryHDU(), table("F090", 2), table("F150", 1)]).writeto(path, overwrite=True)
    with pytest.raises(InputError, match="there are: F090/BL, F150/BL"):
        read_curve(path)
    np.testing.assert_array_equal(read_curve(path, "f150/bl")[2:], beam[0, 2:])
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(InputError, match=r"b\.fits: cannot be read"):
        read_curve(path)


def test_a_curve_is_judged_only_where_it_is_used(tmp_path):
    noise = np.exp(ELL / 100)
    flawed = np.where(np.isin(ELL, [20, 500]), np.nan, noise) * np.where(ELL > 440, -1, 1)
    path = tmp_path / "n.txt"
    np.savetxt(path, np.c_[ELL, flawed, ELL * np.nan][::20], header="l TT EE")
    np.testing.assert_allclose(read_noise_curve(path, "T", 40, 440)[40:441], noise[40:441])
    with pytest.raises(InputError, match=r"n\.txt: .*NaN or infinite at l = 500"):
        read_noise_curve(path, "T", 40, 550)
