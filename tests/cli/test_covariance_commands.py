from pathlib import Path

import numpy as np
import pytest

import torchlens as tl
from surveys import CENTRES, NAMES, draw
from torchlens.analysis import study
from torchlens.bandpowers.cosmology import Cosmology

OPTIONS = f"--bins 300:900:50 --spectra {NAMES}"


def test_every_format_gives_the_same_covariance(run):
    cross, simulations = draw(np.random.default_rng(0))
    np.savez_compressed("all.npz", cross=cross, sims=simulations)
    np.savetxt("cross.txt.gz", cross.reshape(144, -1), header="pairs")
    header = ",".join(map(str, range(36)))
    np.savetxt("s.csv", simulations.reshape(200, -1), "%.12g", ",", "\r\n", header, "", "", "utf-8-sig")
    np.savetxt("l.txt", CENTRES)
    measured = tl.bandpowers.measure(cross, simulations, CENTRES, NAMES)
    for inputs in (f"all.npz all.npz:sims {OPTIONS}", f"cross.txt.gz s.csv --bins l.txt --spectra {NAMES}"):
        assert "deep-auto: 12 band powers, 0 negative" in run(
            f"covariance estimate {inputs} --keep TE --overwrite"
        )
        with np.load("covariance.npz") as saved:
            np.testing.assert_allclose(saved["covariance"], measured.covariance().matrix[12:24, 12:24], 1e-6)
            np.testing.assert_allclose(saved["band_powers"], measured.band_powers[1])
    assert "exists already" in run(f"covariance estimate all.npz {OPTIONS}", fails=True)
    assert "no weight" in run(f"covariance estimate all.npz {OPTIONS} -o noise.npz")
    run(f"covariance condition covariance.npz:raw {OPTIONS} --scheme moderate -o moderate.npz")
    with np.load("moderate.npz") as saved:
        np.testing.assert_allclose(saved["covariance"], measured.covariance("moderate").matrix, 1e-6)
    run("covariance analytic l.txt l.txt l.txt -o analytic.npz")
    with np.load("analytic.npz") as saved:
        np.testing.assert_allclose(saved["covariance"], np.diag(8 * CENTRES))


def test_condition_keeps_a_sound_matrix_and_takes_the_bins_of_each_spectrum(run):
    np.savetxt("shared.txt", np.eye(12) + 0.5)
    assert "kept as it is" in run("covariance condition shared.txt --bins 600:1200:50")
    with np.load("covariance.npz") as saved:
        assert saved["inverse"].sum() ** -0.5 == pytest.approx(0.764, abs=1e-3)
    np.savetxt("unequal.txt", np.diag(np.arange(1, 12)))
    np.savetxt("all.txt", np.r_[CENTRES[1:4], CENTRES[:4], CENTRES[:4]])
    line = f"covariance condition unequal.txt --spectra {NAMES} --keep EE,TT --overwrite"
    for bins in ("--bins 350:500:50 --bins 300:500:50 --bins 300:500:50", "--bins all.txt"):
        run(f"{line} {bins}")
        with np.load("covariance.npz") as saved:
            assert saved["covariance"].diagonal().tolist() == [8, 9, 10, 11, 1, 2, 3]
            assert saved["multipoles"].tolist() == [325, 375, 425, 475, 375, 425, 475]
            assert saved["bins"].tolist() == [4, 3]
    assert "give those of each" in run(f"{line} --bins 300:500:50", fails=True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("estimate three.npy --bins 2,4", "four splits"),
        ("condition missing.npy --bins 2,4", "No such file"),
        ("condition ragged.txt --bins 2,4", "ragged.txt"),
        ("condition two.npz --bins 2,4", "two.npz:NAME"),
        ("condition two.npz:a --bins 2,4,6", "not symmetric"),
        ("condition two.npz:b --bins 2,4", "bins do not match"),
        ("condition two.npz:b --bins 2:9:3", "whole number of bins"),
        ("advise --splits 8 --bins 2,4 --sky-fraction 1", "either --noise"),
        ("study out --splits 3", "at least 4"),
    ],
)
def test_bad_input_gets_one_line(run, line, message):
    np.save("three.npy", np.ones((3, 3, 1)))
    np.savez("two.npz", a=np.tri(2), b=np.eye(2))
    Path("ragged.txt").write_text("1 0\n0\n")
    assert message in run(f"covariance {line}", fails=True)


def test_advice_is_the_same_for_a_depth_and_for_its_curves(run):
    np.savetxt(
        "n.txt", np.c_[np.arange(8001), *tl.bandpowers.noise_spectra(10, 2).values()], header="l TT EE"
    )
    line = "covariance advise --splits 8 --bins 2000:2200:50 --sky-fraction 0.1 --trials 10"
    advice = run(f"{line} --noise 10 --beam 2")
    assert "deep-auto: multiply" in advice
    np.savetxt("bins.txt", [[low, low + 49, low + 24.5] for low in range(2000, 2200, 50)])
    assert advice == run(f"{line} --noise-curves n.txt --bins bins.txt")


def test_the_study_runs_in_shards_and_resumes(run, monkeypatch):
    def without_camb(self, parameters):
        """Each parameter moves the peaks or bends the spectra."""
        theta, *others = (
            (self.settings | parameters)[name] / self.settings[name] for name in study.PARAMETERS
        )
        ell = np.arange(8001.0)
        bend = np.exp(np.polyval(np.log(others), np.minimum(ell / 600, 2)))
        return self._binned(
            {key: bend * np.interp(ell * theta**9, ell, cl) for key, cl in self.anchor.items()}
        )

    monkeypatch.setattr(Cosmology, "_run", without_camb)
    line = "covariance study out --surveys 4 --splits 8 --noise 10 --simulations 30 --lmax 600"
    assert "shard is done" in run(f"{line} --shard 0/2")
    before = {path: path.stat().st_mtime_ns for path in Path("out/tasks").glob("*.h5")}
    assert "| 8 | 10 | TT TE EE | 100 |" in run(line)
    assert len(before) == 6
    assert all(path.stat().st_mtime_ns == time for path, time in before.items())
    assert len(list(Path("out").glob("figure?.png"))) == 4
