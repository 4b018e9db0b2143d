"""`torchlens run` on a Dask cluster of Slurm jobs, with one worker and one GPU to a job.

    python scripts/dask_slurm.py config.toml --jobs 16 --account cmb --partition gpu --interface ib0

Run it where the compute nodes can reach it, and keep it running: the jobs end when it does.
Options that it does not know go to `torchlens run`.
"""

import argparse
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import dask
from dask_jobqueue import SLURMCluster
from dask_jobqueue.slurm import SLURMJob
from distributed.core import Status

from torchlens.analysis.cluster import SETTINGS, THREADS


class Job(SLURMJob):
    """Keeps what sbatch refuses for later: a cluster cannot be closed if a job has failed to start."""

    refusal: Exception | None = None

    async def start(self) -> None:
        try:
            await super().start()
        except (OSError, RuntimeError) as error:
            self.refusal, self.status = error, Status.running

    async def close(self) -> None:
        await super().close()
        self.status = Status.closed  # which the cluster insists on


def parse() -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("config")
    parser.add_argument("--jobs", type=int, default=4, help="how many workers (4)")
    parser.add_argument("--account")
    parser.add_argument("--partition")
    parser.add_argument("--time", default="04:00:00", help="of each job (04:00:00)")
    parser.add_argument("--cpus", type=int, default=8, help="of each job (8)")
    parser.add_argument("--memory", default="48GiB", help="of each job (48GiB)")
    parser.add_argument("--sbatch", action="append", default=[], help="as in --sbatch=--constraint=a100")
    parser.add_argument("--interface", help="the network that all nodes share, such as ib0")
    parser.add_argument("--keys", default="~", help="a shared folder for the cluster's temporary keys (~)")
    parser.add_argument("--patience", default="6h", help="give up after this long with no worker (6h)")
    parser.add_argument("--print", action="store_true", help="print the job script, and submit nothing")
    options, rest = parser.parse_known_args()
    if min(options.jobs, options.cpus) < 1:
        parser.error("--jobs and --cpus must be 1 or more")
    if not os.access(options.config, os.R_OK):
        parser.error(f"{options.config} cannot be read")
    return options, rest


def variables(settings: dict[str, object]) -> dict[str, str]:
    """Dask settings, as the environment gives them to another process."""
    return {f"DASK_{k.upper().replace('.', '__').replace('-', '_')}": str(v) for k, v in settings.items()}


def make_cluster(options: argparse.Namespace) -> SLURMCluster:
    exports = variables({key: value for key, value in SETTINGS.items() if ".scheduler." not in key})
    exports |= dict.fromkeys(THREADS, str(options.cpus))
    place = {} if options.interface else {"host": socket.gethostname()}
    return SLURMCluster(
        job_cls=Job,
        job_name="torchlens",
        account=options.account,
        queue=options.partition,
        walltime=options.time,
        cores=1,  # Dask's threads: one task at a time, which has all the job's CPUs
        processes=1,
        job_cpu=options.cpus,
        memory=options.memory,
        job_extra_directives=["--gpus-per-node=1", *options.sbatch],
        job_script_prologue=[f"export {name}={shlex.quote(value)}" for name, value in exports.items()],
        worker_extra_args=["--memory-limit", "0", "--no-dashboard"],  # the limit is Slurm's to enforce
        python=shlex.quote(sys.executable),
        interface=options.interface,
        security=True,  # or anyone on the network could run code as this user
        shared_temp_directory=str(Path(options.keys).expanduser().absolute()),
        scheduler_options=place | {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )


async def submit(cluster: SLURMCluster, jobs: int) -> None:
    cluster.scale(jobs=jobs)
    await cluster
    for job in cluster.workers.values():
        if job.refusal:
            raise job.refusal


def main() -> int:
    options, rest = parse()
    for stop in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # leave by the way that cancels the jobs
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, lambda number, _: sys.exit(128 + number))
    dask.config.set(SETTINGS | {"distributed.scheduler.no-workers-timeout": options.patience})
    with make_cluster(options) as cluster:
        if options.print:
            print(cluster.job_script())
            return 0
        cluster.sync(submit, cluster, options.jobs)
        keys = cluster.security.get_tls_config_for_role("client")
        names = {"ca-file": "ca_file", "client.cert": "cert", "client.key": "key"}
        secrets = variables({f"distributed.comm.tls.{name}": keys[key] for name, key in names.items()})
        command = ["torchlens", "run", options.config, "--scheduler", cluster.scheduler_address, *rest]
        return subprocess.call([sys.executable, "-m", *command], env=os.environ | secrets)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (OSError, RuntimeError, ValueError) as error:
        sys.exit(f"Error: {error}")
