"""Digests of all that results depend on: the code, the settings and the contents of files.

Nothing computed enters them, since its rounding would differ between the nodes of a cluster.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torchlens import ESTIMATORS
from torchlens.analysis.config import Conventions
from torchlens.analysis.digests import digest, file_digest
from torchlens.source import running_code

if TYPE_CHECKING:
    from torchlens.analysis.reconstruction import Reconstruction

# Keys of [reconstruction] that only some results depend on. Any other belongs to the model.
MEAN_FIELD = ("mean_field", "mean_field_column", "mean_field_sims")
ITERATION = ("recipe", "tolerance", "steps", "curl", "curl_prior", "lmax_unlensed")
APART = ("delens", "map_mean_field_sims", "partitions")


@dataclass(frozen=True)
class Keys:
    model: str  # what all estimators and simulations share
    data: str
    spectra: dict[str, str]  # by estimator: how a run measures any sky
    maps: dict[str, str]  # by estimator: what `reconstruct` makes of these data

    @classmethod
    def of(cls, work: "Reconstruction") -> "Keys":
        config, noise = work.config, work.data.noise
        tables = config.model_dump(exclude={"output", "estimators", "pairs", "device", "simulation", "run"})
        section = tables["reconstruction"]
        mean_field, iteration, apart = (
            _contents({key: section.pop(key) for key in keys}) for keys in (MEAN_FIELD, ITERATION, APART)
        )
        channels = list((tables.pop("channels", None) or {}).values())
        sources = [table for table in (tables.pop("data"), tables["cleaned"], *channels) if table]
        files = [table.pop("splits") for table in sources]
        # The conventions also say how the weights and the user's simulations are read.
        reading = [[table.pop(key) for key in Conventions.model_fields] for table in sources]
        # The data's files settle these: bad pixels have no weight.
        seen = None if noise.coverage is None else noise.coverage.mask > 0
        pixels = repr(noise.pixels), noise.experiment.pixel_window, seen, config.n_splits
        layout = work.channels.layout if work.channels else None
        # The QE's analytic curves reach this far.
        reach = max(noise.experiment.lmax_sky, work.reconstructor.settings.lmax_unlensed)

        data = digest(_contents(files) if any(files) else config.simulation.seed)
        measured = data if work.agreement.foregrounds else None
        model = digest(
            running_code(), _contents([tables, channels]), reading, pixels, layout, reach, measured
        )
        spectra, maps = {}, {}
        for name in ESTIMATORS:
            iterative, cross = name.startswith("map"), name.endswith("cross")
            own = digest(model, name, mean_field, iteration if iterative else None)
            spectra[name] = digest(own, apart["partitions"] if cross else None)
            maps[name] = digest(own, data, apart["map_mean_field_sims"] if iterative else None)
        return cls(model, data, spectra, maps)


def _contents(settings: Any) -> Any:
    """With the digest of each file in place of its name."""
    if isinstance(settings, dict):
        return {key: _contents(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return [_contents(value) for value in settings]
    if isinstance(settings, Path):  # one that another setting overrides need not exist
        return file_digest(settings) if settings.exists() else None
    return settings
