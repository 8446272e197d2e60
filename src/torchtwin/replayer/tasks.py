"""What a replay's process can be asked to do."""

from typing import NoReturn

from torchtwin.agent.link import Link
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.replayer import coverage
from torchtwin.replayer.benchmark_folder import BenchmarkSource
from torchtwin.replayer.benchmark_source import benchmark_source
from torchtwin.replayer.cohort import step_index
from torchtwin.replayer.options import ReplayOptions, Task
from torchtwin.replayer.probes.memory import live_tensor_bytes
from torchtwin.replayer.probes.pacer import Pacer
from torchtwin.replayer.ranks import own_rank, replay_own_rank
from torchtwin.replayer.single import prepared, replay_step
from torchtwin.results import ReplayResult
from torchtwin.results.replay import Covered
from torchtwin.twin import Twin


def perform(twin: Twin, task: Task) -> ReplayResult | BenchmarkSource:
    if task.kind == "hand_out":
        return benchmark_source(twin, task.options)
    if task.kind == "together":
        return replay_own_rank(twin, task.options)
    if task.cluster is not None:
        # Importing emulation registers a backend with torch.distributed.
        from torchtwin.replayer.scaled_down import replay_among_emulated

        return replay_among_emulated(twin, twin.rank(task.rank), load_cluster(task.cluster), task.options)
    return replay_step(twin.ranks[0].steps[0], twin.environment, task.options)


def run_when_asked(link: Link, twin: Twin, options: ReplayOptions) -> NoReturn:
    """The replay's side of `verify`."""
    with own_rank(twin, options) as (rank, options, connect):
        step = rank.steps[step_index(twin, rank, options.step)]
        with prepared(step, twin.environment, options, communicate=connect is not None) as replica:
            others_bytes = live_tensor_bytes(replica.device)
            benchmark = replica.benchmark(connect and connect(replica.device))
            benchmark.warm_up()
            script = replica.script
            share, _ = coverage.time_coverage(step, script)
            covered = Covered(
                rank.rank,
                len(step.program),
                len(script.replayed),
                share,
                replica.host_ms(),
                replica.device,
                *coverage.notes(step, script),
                script.warnings,
            )
            pacer = Pacer(link, replica.device, covered, others_bytes, before_round=benchmark.restore_if_due)
            while True:
                benchmark.workspace.next_batch()
                pacer.before_step()
                benchmark.workspace.set_host_work(pacer.request.action != "time_without_host")
                benchmark.step()
                pacer.after_step()
