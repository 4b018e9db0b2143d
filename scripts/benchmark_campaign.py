"""The cost of the paper's campaign on this device, from a few skies of each preset through `torchlens run`.

    python scripts/benchmark_campaign.py [--seconds 300] [--shrink 20]

Tasks are timed by when their files appear, so writing them counts. The hours scale those times to 200 skies,
200 draws of RDN0 and 32 of N1, and leave out the collection, which needs no card. A run that outlasts its
share of the time is stopped, and gives what it has.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from measure import hardware, header, row

CONFIG = """
shrink = {shrink}
[experiment]
preset = "{preset}"
[run]
simulations = 4
rdn0_simulations = 2
n1_simulations = 2
"""
CAMPAIGN = {"setup": 1, "data": 1, "sky": 200, "rdn0": 200, "n1": 32}
# Roughly their costs. The time that a preset does not use goes to the later ones.
SHARES = {"act-t": 1, "so-t": 1, "s4-p": 2, "so-tp": 2}


def timed_run(preset, shrink, limit):
    """The median seconds of each kind of task, with start-up in `setup`; those of all else; and the end."""
    with tempfile.TemporaryDirectory() as folder:
        config, last = Path(folder, "config.toml"), time.time()
        config.write_text(CONFIG.format(preset=preset, shrink=shrink))
        try:
            done = subprocess.run(
                [sys.executable, "-m", "torchlens", "run", config], capture_output=True, timeout=limit
            )
            end = "failed" if done.returncode else "finished"
            sys.stderr.write(done.stderr.decode()[-3000:] * bool(done.returncode))
        except subprocess.TimeoutExpired:
            end = "stopped"
        seconds, files = defaultdict(list), Path(folder).glob("out/tasks/[a-z]*.h5")
        for written, name in sorted((path.stat().st_mtime, path.name) for path in files):
            seconds[name.split("-")[0]].append(written - last)
            last = written
        return {kind: median(times) for kind, times in seconds.items()}, time.time() - last, end


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--presets", nargs="+", choices=SHARES, default=list(SHARES))
    parser.add_argument("--shrink", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=86400, help="for all presets together")
    args = parser.parse_args()
    print(hardware())
    header("Preset", *(f"{kind}, s" for kind in CAMPAIGN), "Collection and report, s", "Run", "Hours")
    deadline, hours = time.time() + args.seconds, []
    for index, preset in enumerate(args.presets):
        share = SHARES[preset] / sum(SHARES[later] for later in args.presets[index:])
        seconds, rest, end = timed_run(preset, args.shrink, share * (deadline - time.time()))
        whole = seconds.keys() == CAMPAIGN.keys()
        hours.append(sum(CAMPAIGN[kind] * seconds[kind] for kind in seconds) / 3600 if whole else "")
        row(
            preset,
            *(seconds.get(kind, "") for kind in CAMPAIGN),
            rest if end == "finished" else "",
            end,
            hours[-1],
        )
    if "" not in hours:
        row("All", *[""] * (len(CAMPAIGN) + 2), sum(hours))


if __name__ == "__main__":
    main()
