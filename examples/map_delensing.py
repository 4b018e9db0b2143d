"""The MAP, and the B-mode template that it gives, beside the QE's.

In delensalot these are `iterator_splitlik_cstmf` and `get_template_blm`.
"""

import torchlens as tl

SHRINK = 40  # a small sky, on which this takes seconds; 1 is the real one
theory = tl.Theory.planck2018().shrunk(SHRINK)
# The B modes that are to be delensed must take no part in the reconstruction.
experiment = tl.Experiment.preset("s4-p", lmin_b=600).shrunk(SHRINK)
splits = tl.simulate(theory, experiment, n_splits=2).splits  # yours: E and B alm, (n_splits, 2, n_alm)

rec, forecast = tl.Reconstructor(theory, experiment), tl.Forecast(theory, experiment)
b_modes = rec.large_scale_b(splits)
lensed = theory.lensed["bb"][: experiment.lmin_b].sum()

for name, estimate in (("qe", rec.quadratic(splits)), ("map", rec.iterative(splits))):
    template = estimate.b_template()  # beam-free alm
    left, predicted = b_modes.power(template).sum() / lensed, forecast.residual_b(name).sum() / lensed
    print(f"{name}: the template leaves {left:.3f} of the lensing B power; predicted {predicted:.3f}")
