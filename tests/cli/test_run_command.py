from pathlib import Path

import torchlens as tl


def test_a_job_array_and_then_a_run_that_collects(run, configure, monkeypatch):
    monkeypatch.setattr("torchlens.estimators.n1.MULTIPOLES", 4)
    configure("estimators = 'qe'", tables="[run]\nsimulations = 4\nn1_simulations = 0\nblind = 'a phrase'")
    first = run("run c.toml --shard 1/2")
    assert "Disk         about" in first and "without --shard" in first
    assert not Path("out/bandpowers.h5").exists()
    assert "0/4" in run("run c.toml --shard 2/2", fails=True)

    printed = run("run c.toml")
    amplitude, error = tl.read_bandpowers("out/bandpowers.h5")["qe"].amplitude()
    assert "BLINDED" in printed and f"{amplitude:.4f} +- {error:.4f}" in printed
    assert "a phrase" not in printed + Path("out/report.html").read_text()
