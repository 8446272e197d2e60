"""What a replay's process can be asked to do."""

import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from torchtwin.agent.link import Link
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.replayer import coverage
from torchtwin.replayer.benchmark_folder import RUNTIME_PACKAGE, BenchmarkSource
from torchtwin.replayer.benchmark_source import benchmark_source
from torchtwin.replayer.cohort import step_index
from torchtwin.replayer.machine import choose_device
from torchtwin.replayer.options import ReplayOptions, Task
from torchtwin.replayer.probes.memory import live_tensor_bytes
from torchtwin.replayer.probes.pacer import Pacer
from torchtwin.replayer.ranks import own_rank, replay_own_rank
from torchtwin.replayer.runtime.timing import Benchmark
from torchtwin.replayer.single import prepared, replay_step
from torchtwin.results import ReplayResult
from torchtwin.results.replay import Covered
from torchtwin.twin import Twin, main_device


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
            _serve(benchmark, Pacer(link, replica.device, covered, others_bytes, benchmark.restore_if_due))


def run_benchmark_when_asked(link: Link, twin: Twin, folder: str) -> NoReturn:
    """The files that `generate` has just written, with their own copy of the runtime."""
    sys.path.insert(0, folder)
    sys.dont_write_bytecode = True
    names = runpy.run_path(str(Path(folder, "benchmark.py")))
    device = choose_device(None, main_device(twin.ranks[0].typical_step.program)).partition(":")[0]
    set_up = import_module(f"{RUNTIME_PACKAGE}.command").set_up
    with set_up(names["RANKS"], device, names["SETTINGS"], names["GROUPS"]) as benchmark:
        benchmark.warm_up()
        _serve(benchmark, Pacer(link, str(benchmark.workspace.device), before_round=benchmark.restore_if_due))
    raise AssertionError


def _serve(benchmark: Benchmark, pacer: Pacer) -> NoReturn:
    while True:
        benchmark.workspace.next_batch()
        pacer.before_step()
        benchmark.workspace.set_host_work(pacer.request.action != "time_without_host")
        # A profile would show the faults that are still due as operators that the script never called.
        benchmark.step(tops_up_faults=pacer.request.action != "operators")
        pacer.after_step()
