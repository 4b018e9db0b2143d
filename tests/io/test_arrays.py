"""The text files of band powers and of bins."""

import numpy as np
import pytest

from torchlens.analysis.config import parse_config
from torchlens.bandpowers.binning import bin_edges
from torchlens.bandpowers.files import read_array
from torchlens.errors import InputError

CENTRES = np.arange(325, 600, 50)
ROWS = np.random.default_rng(0).normal(2000, 20, (16, 6)).round(2)
SHAPES = {"simulations": 16, "cross": 16, "covariance": 6, "signal": 1}


def saved(folder, rows, header="", fmt="%.2f"):
    np.savetxt(folder / "a.csv", rows, fmt, ",", header=",".join(map(str, header)), comments="")
    return str(folder / "a.csv")


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("header", ["", CENTRES, [*CENTRES[:3] - 0.5] * 2, range(6), "abcdef"])
@pytest.mark.parametrize("fmt", ["%.2f", '"%.2f"'])
def test_a_header_is_never_read_as_data(tmp_path, name, header, fmt):
    rows = ROWS[: SHAPES[name]]
    np.testing.assert_array_equal(read_array(saved(tmp_path, rows, header, fmt), name), rows)


@pytest.mark.parametrize("name", SHAPES)
def test_whole_and_rising_data_are_never_read_as_a_header(tmp_path, name):
    rows = np.round(ROWS + 300 * np.arange(6))[: SHAPES[name]]
    np.testing.assert_array_equal(read_array(saved(tmp_path, rows), name), rows)


@pytest.mark.parametrize("rows", [ROWS, (30 * ROWS - 59500).round(2)], ids=["precise", "scattered"])
def test_a_first_row_that_may_be_either_is_refused(tmp_path, rows):
    np.testing.assert_array_equal(read_array(saved(tmp_path, rows, CENTRES), "simulations"), rows)
    with pytest.raises(InputError, match=r"a\.csv: .*325\.3.*begin it with #"):
        read_array(saved(tmp_path, rows, CENTRES + 0.3), "simulations")


@pytest.mark.parametrize(
    ("text", "centres"),
    [
        ("100 149 124.5\n150 199 174.5\n200 249 224.5\n", [124.5, 174.5, 224.5]),
        ("lo,mid,hi\n100,120,150\n150,173,200\n200,224,250\n", [120, 173, 224]),
        ("100 150\n150 200\n200 250\n", [125, 175, 225]),
        ("100\n150\n200\n250\n", [100, 150, 200, 250]),
        ("100,150,200,250\n", [100, 150, 200, 250]),
    ],
)
def test_bins_in_a_file(tmp_path, text, centres):
    (tmp_path / "bins.txt").write_text(text)
    config = parse_config({"experiment": {"preset": "so-t"}, "run": {"bins": "bins.txt"}}, tmp_path)
    assert bin_edges(config.run.bins, 3000).tolist() == [100, 150, 200, 250]
    assert read_array(str(config.run.bins), "multipoles").ravel().tolist() == centres


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("100 149\n160 199\n", "ends at 149 and the next begins at 160"),
        ("100 149\n150 4000\n", "past lmax_phi"),
        ("1 2 3 4\n5 6 7 8\n", "low, high, centre"),
        ("100\nnan\n", "finite"),
    ],
)
def test_bad_bins_name_the_file(tmp_path, text, words):
    (tmp_path / "bins.txt").write_text(text)
    with pytest.raises(InputError, match=rf"bins\.txt: .*{words}"):
        bin_edges(tmp_path / "bins.txt", 3000)
