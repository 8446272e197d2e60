"""A process that serves many cases: it reads a request from each line of its input, and prints an answer."""

import gc
import importlib
import json
import os
import sys
import time
from contextlib import ExitStack

import torch
import torch.distributed as dist
from common import timed

from torchtwin.api.calibrate_network import calibrate_network
from torchtwin.emulation.peer_scripts import pipeline_scripts
from torchtwin.emulation.settings import World
from torchtwin.emulation.world import emulated
from torchtwin.formats.inputs import read_inputs
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.torch_private.profiler import Profiler, now_us


class Worker:
    def __init__(self):
        self.stack, self.emulation, self.step = ExitStack(), None, None

    def calibrate(self, output, seconds):
        calibrate_network(output=output, force=True, seconds=seconds)

    def join(self):
        os.environ["MASTER_PORT"] = str(int(os.environ["MASTER_PORT"]) + 1)
        dist.init_process_group("gloo")

    def emulate(self, cluster, peers):
        self.step = None
        self.stack.close()
        scripts = pipeline_scripts(read_inputs(peers), 0, 2, peers) if peers else {}
        self.emulation = self.stack.enter_context(
            emulated(World(cluster=load_cluster(cluster), size=2, peers=scripts))
        )

    def build(self, workload, compute, width):
        self.step = importlib.import_module(workload).build(compute, width)
        timed(self.step, 2)
        gc.collect()

    def time(self, steps):
        def step():
            if self.emulation:
                self.emulation.play_peers()
            self.step()

        # The first step after a pause finds cold caches and a rested link.
        return timed(step, steps + 1)[1:]

    def parts(self, steps):
        """The CPU time of other threads than the step's, and each collective: its kind, when it began and ended."""
        self.time(1)
        log = self.emulation and self.emulation.clock.take_step_log(time.perf_counter())
        profiler, cpu_s = Profiler(cuda=False), time.thread_time() - time.process_time()
        self.time(steps - 1)
        cpu_s += time.process_time() - time.thread_time()
        events = profiler.stop().events()
        if self.emulation:
            log = self.emulation.clock.take_step_log(time.perf_counter())
            cost_s, waits_s = (
                sum(stop - start for start, stop in each) for each in (log.transfers, log.absences)
            )
            return {"cpu": 1e3 * cpu_s / steps, "cost": 1e3 * cost_s / steps, "waits": 1e3 * waits_s / steps}
        epoch_us = time.time() * 1e6 - now_us()
        gloo = [each for each in events.host if each.name.startswith("gloo:")]
        spans = [(each.name, epoch_us + each.start_us, epoch_us + each.end_us) for each in gloo]
        return {"cpu": 1e3 * cpu_s / steps, "spans": spans}


if __name__ == "__main__":
    torch.set_num_threads(1)
    worker = Worker()
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, name)(*arguments)), flush=True)
    os._exit(0)
