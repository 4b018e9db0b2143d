"""Write the spectra that `Theory.planck2018()` loads: `python scripts/make_spectra.py [FILE]`."""

import sys

import numpy as np

from torchlens.model.theory import BUNDLED, KINDS, PAIRS, PLANCK_2018, Theory

LMAX = 8000


def main(path: str) -> None:
    # The margin keeps the lensed spectra clear of CAMB's extrapolation of the unlensed ones.
    theory = Theory.from_camb({**PLANCK_2018, "lmax": LMAX + 1000, "lens_potential_accuracy": 16})
    tables = {kind: np.stack([getattr(theory, kind)[pair] for pair in PAIRS], axis=1) for kind in KINDS}
    tables["phi"] = theory.phi
    np.savez_compressed(path, **{name: table[: LMAX + 1].astype("<f4") for name, table in tables.items()})


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else str(BUNDLED))
