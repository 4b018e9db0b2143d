"""The config that `torchlens init` prints. Nothing here imports torch."""

from torchlens.errors import choose

PRESET_NAMES = ("act-t", "so-t", "so-tp", "s4-p")
# A setting that is commented out shows an example, and has no space after its "#".
TEMPLATE = """\
# Paths are relative to this file. docs/commands.md lists every key.
output = "out"
estimators = ["qe", "qe-cross", "map", "map-cross"]
pairs = false                # true adds the map of every pair of splits, and their raw spectrum
shrink = {shrink:<19} # 1 is the real sky; 16 is a small simulated one that takes seconds
#device = "cuda"             # by default a GPU if there is one, else "cpu"
#precision = "double"

[experiment]
preset = {preset:<19} # any Experiment field may follow and override it
#lmax = 2500                 # multipoles, noise and beam are those of the real sky, whatever the shrink
#noise_t = 5.0               # of the co-add, in uK arcmin; noise_p is sqrt(2) times this by default
#beam_fwhm = 1.4             # arcmin
#beam = "beam.txt"           # or a list, one for each split
#beam_column = "f150"        # if the file holds several curves; noise_curve_t_column and so on do the same
#pixel_window = true         # maps need it: true for real maps, false for maps from alm2map
#ivar = "ivar.fits"          # in uK^-2 per pixel; or a list, one for each split
#mask = "mask.fits"
#foreground_t = "sources.txt"  # C_l in uK^2 sr; by default it is measured from the splits

# HEALPix maps, CAR maps or alm. Without [data], the data are one simulation.
#[data]
#splits = ["split0.fits", "split1.fits", "split2.fits", "split3.fits"]

# Several frequencies or arrays take the place of [data]: a table for each, such as [channels.f090],
# with its splits and the keys in which it differs from [experiment]. See docs/channels.md.

# Foreground-cleaned twins of the splits, for the gradient leg. See docs/foregrounds.md.
#[cleaned]
#splits = ["clean0.fits", "clean1.fits", "clean2.fits", "clean3.fits"]
#noise_t = 20.0              # of their co-add; by default the data's, as is their beam

[simulation]
seed = 0
#nside = 2048                # `torchlens simulate` writes HEALPix maps, not alm

# Without [theory], the spectra are those of Planck 2018.
#[theory]
#file = "lenspotentialCls.dat"

[reconstruction]
recipe = "fast"              # "paper" takes the five half steps of Legrand et al. (2025)
#lmax_phi = 2000
#mean_field = false          # by default it is simulated and subtracted, if the sky is masked or uneven
#field_pair = "EB"           # the QE also takes TT, TE, EE and TB
#gradient_lmax = 2000        # a lower lmax in the gradient leg
#harden = ["sources", "mask"]  # for the QE alone
#curl = true                 # the MAP reconstructs the curl too
#delens = true               # also write delensed T and E, and the B-mode template

# For `torchlens run`. docs/bandpowers.md lists every key.
[run]
simulations = 100            # raise it later, and the run is extended
#bins = [8, 100, 300, 600, 1000, 2000]  # or a file of edges, or of rows of low, high, centre
#blind = "a secret phrase"
#keep_kappa = true           # also write each simulation's kappa, for cross-correlations
"""


def template(preset: str, shrink: int = 1) -> str:
    return TEMPLATE.format(preset=f'"{choose("preset", preset, PRESET_NAMES)}"', shrink=shrink)
