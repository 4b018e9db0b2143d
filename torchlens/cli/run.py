"""`torchlens run`."""

from typing import TYPE_CHECKING

from torchlens.cli.commands import ConfigFile, Device, app, plain_errors
from torchlens.cli.tasks import Scheduler, Shard, Workers, parse_shard
from torchlens.progress import progress_bars

if TYPE_CHECKING:
    from torchlens.bandpowers.result import Measurement


@app.command()
@plain_errors()
def run(
    config: ConfigFile,
    workers: Workers = None,
    scheduler: Scheduler = None,
    shard: Shard = None,
    device: Device = None,
) -> None:
    """From splits to debiased band powers, with a covariance. A rerun resumes."""
    from torchlens.analysis.config import load_config
    from torchlens.analysis.outputs import BANDPOWERS, MAPS, REPORT
    from torchlens.analysis.run import Run
    from torchlens.cli import show

    share, settings = parse_shard(shard), load_config(config, device=device)
    with progress_bars():
        work = Run(settings)
        show.inputs(work.work)
        show.plan(work)
        result = work.execute(workers, scheduler, share)
    if result is None:
        show.say("This shard is done. Once all are, run again without --shard to collect the results.")
        return
    _show_result(result)
    show.written(
        settings.output / name
        for name in (BANDPOWERS, MAPS, *("bandpowers_*.txt", REPORT) * settings.run.report)
    )


def _show_result(result: "Measurement") -> None:
    from torchlens.cli.show import say, table

    def row(name: str) -> list[str]:
        (amplitude, error), curl = result[name].amplitude(), result.curls.get(name)
        ptes = [f"{bands.pte:.3f}" if bands else "" for bands in (result[name], curl)]
        return [name, f"{amplitude:.4f} +- {error:.4f}", *ptes]

    kind = f"{'BLINDED ' * result.blinded}band powers{' of SIMULATED data' * result.simulated}"
    say(f"{len(result.multipoles)} {kind} against the fiducial spectrum")
    table(["estimator", "amplitude", "PTE", "curl PTE"], map(row, result.estimators))
