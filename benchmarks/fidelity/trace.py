"""Run a script, and write PyTorch's own execution trace and profiler trace of one of its steps.

python trace.py FOLDER SCRIPT [ARGUMENT...]
"""

import os
import runpy
import sys

from torch.profiler import ExecutionTraceObserver, profile, schedule

from torchtwin.agent.steps import StepFinder


class Tracer:
    def __init__(self, folder):
        def save(profiler):
            profiler.export_chrome_trace(f"{folder}/kineto.json")
            profiler.execution_trace_observer.unregister_callback()
            os._exit(0)

        self.profiler = profile(
            schedule=schedule(wait=3, warmup=1, active=1),
            on_trace_ready=save,
            record_shapes=True,
            execution_trace_observer=ExecutionTraceObserver().register_callback(f"{folder}/et.json"),
        )
        self.profiler.start()

    def boundary(self, step):
        self.profiler.step()

    def restart(self, change):
        pass


if __name__ == "__main__":
    StepFinder(Tracer(sys.argv[1]))
    del sys.argv[:2]
    runpy.run_path(sys.argv[0], run_name="__main__")
