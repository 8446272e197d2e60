"""The replay error of twins that were read from traces, on the fidelity scripts that train.

python -m benchmarks.loading_fidelity [--seconds S] [NAME...]
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPTS = Path(__file__).with_name("fidelity") / "scripts"


def record(script, folder):
    """One step as a pair, and a later one under the profiler alone."""
    from torch.optim.optimizer import register_optimizer_step_post_hook
    from torch.profiler import ExecutionTraceObserver, profile, schedule

    def profiler(name, observer=None):
        return profile(
            record_shapes=True,
            schedule=schedule(wait=1, warmup=2, active=1, repeat=1),
            execution_trace_observer=observer,
            on_trace_ready=lambda done: done.export_chrome_trace(str(folder / name)),
        )

    def at_each_step():
        observer = ExecutionTraceObserver().register_callback(str(folder / "et.json"))
        for running in (profiler("kineto.json", observer), profiler("alone.json")):
            with running:
                for _ in range(4):
                    yield
                    running.step()
        os._exit(0)

    steps = at_each_step()
    register_optimizer_step_post_hook(lambda *_: next(steps))
    sys.argv = [str(script)]
    runpy.run_path(str(script), run_name="__main__")


def measure(name, seconds):
    from torchtwin.api.verify import verify
    from torchtwin.formats.inputs import read_inputs
    from torchtwin.twin.file import save

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        subprocess.run(
            [sys.executable, "-m", __spec__.name, name, "--record", folder], check=True, capture_output=True
        )
        for files in (["et.json", "kineto.json"], ["alone.json"]):
            save(read_inputs([folder / file for file in files]), folder / "job.twin", force=True)
            result = verify(
                [sys.executable, str(SCRIPTS / f"{name}.py")], twin=folder / "job.twin", seconds=seconds
            )
            print(
                f"{name:12} {'pair' if len(files) > 1 else 'profiler trace':15} {result.original_ms:7.1f} ms "
                f"{result.error_percent:+6.1f}% (noise {result.noise_percent:.1f}%), "
                f"{result.ops_replayed:,} of {result.ops_total:,} ops, "
                f"{result.replay.page_faults} page faults against {result.original.page_faults}",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["mlp", "dlrm", "host_bound"])
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--record", type=Path, help="only record the first script into this folder")
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    if options.record:
        record(SCRIPTS / f"{options.names[0]}.py", options.record)
    else:
        for name in options.names:
            measure(name, options.seconds)
