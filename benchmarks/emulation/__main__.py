"""Emulated steps against real two-rank gloo steps, on a cluster file calibrated on collectives alone.

    python -m benchmarks.emulation [--links ...] [--workloads ...] [--compute ...] [--keep DIR]

It needs root, and about 10 minutes. Each link is calibrated for 30 s with `calibrate network`, which sees no
workload. The limited links join two network namespaces by veth, under `tc tbf` with a 256 KiB burst. Rounds of
4 real and 4 emulated steps alternate. Noise is the real odd rounds against the real even ones. A pipeline's
peer comes from a capture on loopback. The emulation was developed against these same workloads.

On a machine with few cores, gloo's network thread preempts the thread that holds its lock, and spins until the
scheduler's next tick. That stalls about half of all collectives for up to 4 ms, by luck. So each rank gets a core
of its own under SCHED_BATCH, unless --stalls is given.

For a gloo cluster, the emulation holds the rank to its share of the cores, spends the transport's calibrated
CPU time on another thread, and delays each collective by how far busy ranks were measured to drift apart.

With --keep, slices add up: the folder holds each link's calibration and every result so far.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.emulation.links import RATES, End, link
from torchtwin.twin.timings import trimmed_mean

HERE = Path(__file__).parent
WORKLOADS = ("ddp", "fsdp", "tensor_parallel", "pipeline")
TARGETS = {"wait": "1% and 6%", "cpu": "2% and 6%"}
# Wider on the faster links, so that communication is a good part of every step.
WIDTHS = {"loopback": 384, "5gbit": 384, "2gbit": 384, "500mbit": 256}
STEPS = 4
BATCH = ("chrt", "--batch", "0")


@contextmanager
def worker(end, core=None):
    """With a `core`, it keeps to that, and none of its threads preempts another as it wakes."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", **end.variables}
    own = [] if core is None else [*BATCH, "taskset", "--cpu-list", str(core)]
    command = [*own, *end.prefix, sys.executable, HERE / "worker.py"]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def ask(workers, *request):
    return ask_all(workers, *request)[0]


def ask_all(workers, *request):
    for process in workers:
        print(json.dumps(request), file=process.stdin, flush=True)
    answers = [process.stdout.readline() for process in workers]
    if not all(answers):
        sys.exit(f"a worker failed at {request}")
    return list(map(json.loads, answers))


def capture_pipeline(folder, compute, width, stalls):
    """Always on loopback: a twin gives only the stages' compute, and the link is the cluster file's."""
    twin = folder / f"pipeline-{compute}-{width}.twin"
    if not twin.exists():
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
        script = [HERE / "pipeline.py", "--compute", compute, "--width", str(width), "--steps", "25"]
        command = [sys.executable, "-m", "torchtwin", "capture", "-o", twin, "--", *launcher, *script]
        subprocess.run(command if stalls else [*BATCH, *command], check=True, capture_output=True)
    return str(twin)


def compare(real, emulated, rounds):
    real_rounds, emulated_steps = [ask(real, "time", STEPS)], []
    for _ in range(rounds):
        emulated_steps += ask(emulated, "time", STEPS)
        real_rounds.append(ask(real, "time", STEPS))

    def mean(chosen):
        return trimmed_mean(step for steps in chosen for step in steps)

    return {
        "real_ms": mean(real_rounds),
        "emulated_ms": mean([emulated_steps]),
        "error": 100 * (mean([emulated_steps]) / mean(real_rounds) - 1),
        "noise": 100 * abs(mean(real_rounds[::2]) / mean(real_rounds[1::2]) - 1),
    }


def parts(real, emulated, steps=12):
    """For each side, in milliseconds a step: the collectives from the last rank's arrival, rank 0's waits for
    that arrival, and the CPU time that the transport took."""
    own, other = ask_all(real, "parts", steps)
    found = {"cpu": own["cpu"], "cost": 0.0, "waits": 0.0}
    for name in {name for name, *_ in own["spans"]}:
        opposite = {"gloo:send": "gloo:recv", "gloo:recv": "gloo:send"}.get(name, name)
        theirs = [span for span in other["spans"] if span[0] == opposite]
        for (_, start, end), (_, arrival, _) in zip(
            (s for s in own["spans"] if s[0] == name), theirs, strict=False
        ):
            found["cost"] += max(end - max(start, arrival), 0) / 1e3 / steps
            found["waits"] += max(min(arrival, end) - start, 0) / 1e3 / steps
    return found, ask(emulated, "parts", steps)


def run_link(name, options, folder, emulated):
    with ExitStack() as stack:
        ends = stack.enter_context(link(name, options.congestion))
        real = [stack.enter_context(worker(end, None if options.stalls else n)) for n, end in enumerate(ends)]
        cluster = folder / f"{name}.toml"
        if not cluster.exists():
            ask(real, "calibrate", str(cluster), options.calibration_seconds)
        ask(real, "join")
        for compute in options.compute:
            for workload in options.workloads:
                peers = None
                if workload == "pipeline":
                    peers = capture_pipeline(folder, compute, WIDTHS[name], options.stalls)
                ask(emulated, "emulate", str(cluster), peers)
                for workers in (real, emulated):
                    ask(workers, "build", workload, compute, WIDTHS[name])
                row = compare(real, emulated, options.rounds)
                (folder / f"{compute}-{name}-{workload}.json").write_text(json.dumps(row))
                print(
                    f"{compute:5}{name:9}{workload:16} real {row['real_ms']:6.1f} ms  emulated "
                    f"{row['emulated_ms']:6.1f} ms  error {row['error']:+5.1f}%  noise {row['noise']:4.1f}%",
                    flush=True,
                )
                if options.parts:
                    ours, theirs = parts(real, emulated)
                    print(
                        " " * 14 + "  ".join(f"{key} {ours[key]:.1f} and {theirs[key]:.1f}" for key in ours)
                    )


def summarise(folder):
    for compute, target in TARGETS.items():
        if rows := [json.loads(path.read_text()) for path in folder.glob(f"{compute}-*.json")]:
            errors, noise = [abs(row["error"]) for row in rows], [row["noise"] for row in rows]
            print(
                f"{compute}, {len(rows)} cases: error {statistics.median(errors):.1f}% at the median and "
                f"{max(errors):.1f}% at worst (target: {target}); real against real "
                f"{statistics.median(noise):.1f}% and {max(noise):.1f}%"
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--links", nargs="+", choices=RATES, default=["5gbit", "2gbit", "500mbit"])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--compute", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--congestion", metavar="NAME", help="such as cubic (default: the system's)")
    parser.add_argument("--stalls", action="store_true", help="leave the ranks to the default scheduler")
    parser.add_argument("--parts", action="store_true", help="also split each side's communication")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--calibration-seconds", type=int, default=30)
    parser.add_argument("--keep", type=Path, metavar="DIR")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        worker(End([], {}), None if options.stalls else 0) as emulated,
    ):
        folder = options.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        for name in options.links:
            run_link(name, options, folder.resolve(), [emulated])
        summarise(folder)


if __name__ == "__main__":
    main()
