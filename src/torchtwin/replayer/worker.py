"""A process that replays one rank for the torchtwin that started it."""

from torchtwin.errors import TorchtwinError
from torchtwin.launch.link import Link
from torchtwin.probes.memory import live_tensor_bytes
from torchtwin.probes.pacer import Pacer
from torchtwin.replayer import coverage
from torchtwin.replayer.cohort import WorkerSettings, step_index
from torchtwin.replayer.ranks import own_rank, replay_own_rank
from torchtwin.replayer.single import prepared
from torchtwin.results.verify import Covered
from torchtwin.twin import file
from torchtwin.twin.model import Twin


def main() -> None:
    link = Link.of_this_job()
    settings = link.settings(WorkerSettings)
    twin = file.decode(settings.twin, "the twin")
    try:
        if settings.paced:
            _run_when_asked(link, twin, settings)
        link.send_last("result", replay_own_rank(twin, settings.options))
    except TorchtwinError as error:
        link.send_last("failed", str(error))


def _run_when_asked(link: Link, twin: Twin, settings: WorkerSettings) -> None:
    with own_rank(twin, settings.options) as (rank, options, connect):
        step = rank.steps[step_index(twin, rank, options.step)]
        with prepared(step, twin.environment, options, communicate=connect is not None) as replica:
            others_bytes = live_tensor_bytes(replica.device)
            benchmark = replica.benchmark(connect and connect(replica.device))
            benchmark.warm_up()
            script = replica.script
            share, _ = coverage.time_coverage(step, script)
            covered = Covered(rank.rank, len(step.program), len(script.replayed), share, replica.host_ms())
            pacer = Pacer(link, replica.device, covered, others_bytes)
            while True:
                benchmark.prepare()
                pacer.before_step()
                benchmark.workspace.set_host_work(pacer.request.action != "time_without_host")
                benchmark.step()
                pacer.after_step()


if __name__ == "__main__":
    main()
