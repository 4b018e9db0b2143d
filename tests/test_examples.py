import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def printed(capsys):
    """Runs an example, and returns the decimal numbers that it prints."""

    def run(name):
        runpy.run_path(str(EXAMPLES / f"{name}.py"))
        return [float(number) for number in re.findall(r"-?\d+\.\d+", capsys.readouterr().out)]

    return run


def test_the_hardened_spectrum_has_the_forecast_bias(printed):
    ratio, cost = printed("hardened_qe")
    assert ratio == pytest.approx(1, abs=0.1)
    assert 1.02 < cost < 1.3


def test_the_map_delenses_better_than_the_qe(printed):
    qe, qe_predicted, iterative, predicted = printed("map_delensing")
    assert iterative < 0.8 * qe and predicted < 0.8 * qe_predicted
    assert (qe, iterative) == pytest.approx((qe_predicted, predicted), rel=0.3)


def test_the_layer_finds_the_potential(printed):
    first_loss, *_, loss, error = printed("lensing_layer")
    assert loss < 0.01 * first_loss and error < 0.2
