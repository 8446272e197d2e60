"""One stage on one twin, in a process of its own. Prints the seconds that it took, imports aside."""

import cProfile
import os
import pstats
import resource
import sys
import time
from pathlib import Path


def capture(twin, kind, ops):
    from torchtwin import capture

    script = Path(__file__).with_name("train.py")
    return lambda: capture([sys.executable, str(script), kind, ops], twin, skip=2, force=True)


def load(twin, *_):
    """All that `show` does: the file is read, its repeats are spelled out, and the step is summed up."""
    from torchtwin import show

    return lambda: show(twin)


def replay(twin, *_):
    """Set-up only: from the file to a step that is ready to be timed."""
    from torchtwin.replayer.options import ReplayOptions
    from torchtwin.replayer.single import prepared
    from torchtwin.twin import file

    def set_up():
        loaded = file.load(twin)
        with prepared(loaded.rank().typical_step, loaded.environment, ReplayOptions(device="cpu")) as replica:
            replica.benchmark()

    return set_up


def estimate(twin, *_):
    from torchtwin import estimate

    return lambda: estimate(twin, "h100-sxm")


def report(twin, *_):
    from torchtwin import report

    return lambda: report(twin, twin.with_suffix(".html"), force=True)


STAGES = {stage.__name__: stage for stage in (capture, load, replay, estimate, report)}


def cpu_seconds():
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


if __name__ == "__main__":
    stage, twin, kind, ops = sys.argv[1:]
    work = STAGES[stage](Path(twin), kind, ops)
    started, cpu_started = time.perf_counter(), cpu_seconds()
    if os.environ.get("PROFILE"):
        profile = cProfile.Profile()
        profile.runcall(work)
        pstats.Stats(profile, stream=sys.stderr).strip_dirs().sort_stats("cumulative").print_stats(40)
    else:
        work()
    print(time.perf_counter() - started, cpu_seconds() - cpu_started)
