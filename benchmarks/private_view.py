"""What the private view adds to a step that reads 1,000 files, and to a script's start.

python -m benchmarks.private_view [--files N]

The same script runs in a view and outside one, on one core, and the two take turns step by step.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import numpy as np
import torch

from torchtwin.agent.job import Job
from torchtwin.agent.script import History, Script

STEP = """
import ctypes, os, sys, time
import numpy as np, torch
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
torch.set_num_threads(1)
with open("train.log", "a") as log:  # a real file is changed, so every path must be checked
    log.write("started")
model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 10))
libc, buffer = ctypes.CDLL(None), ctypes.create_string_buffer(8192)

def raw(path):
    with open(path, "rb") as file:
        return file.read()

def native(path):
    descriptor = libc.open(path.encode(), os.O_RDONLY)
    libc.read(descriptor, buffer, len(buffer))
    libc.close(descriptor)

def train(paths):
    model(torch.from_numpy(np.stack([np.load(path) for path in paths]))).square().mean().backward()

def unpickle(paths):
    model(torch.stack([torch.load(path + ".pt") for path in paths])).square().mean().backward()

KINDS = {"train": train, "unpickle": unpickle}
KINDS |= {"raw": lambda paths: list(map(raw, paths)), "native": lambda paths: list(map(native, paths))}
for line in sys.stdin:
    kind, first = line.split()
    paths = [f"data/{number}.npy" for number in range(int(first), int(first) + 1000)]
    started = time.perf_counter()
    KINDS[kind](paths)
    print(time.perf_counter() - started, flush=True)
"""
ROUNDS = 60
CASES = {
    "a training step on torch.load, the same files again": ("unpickle", False),
    "a training step on np.load, the same files again": ("train", False),
    "a training step on np.load, new files each time": ("train", True),
    "nothing but open and read, the same files again": ("raw", False),
    "nothing but open and read, from C": ("native", False),
}


def start(stack, folder, private, history):
    (their_input, ours), (answers, their_output) = os.pipe(), os.pipe()
    script = Script([sys.executable, "-c", STEP], private=private, cwd=folder, history=history)
    stack.enter_context(Job(script, streams=(their_input, their_output, None)))
    requests, replies = (stack.enter_context(os.fdopen(*each)) for each in ((ours, "w"), (answers, "r")))

    def step(kind, first):
        print(kind, first, file=requests, flush=True)
        return float(replies.readline())

    return step


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--files", type=int, default=1_000_000)
    count = max(parser.parse_args().files, (ROUNDS + 1) * 1000)
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        (folder / "data").mkdir()
        (folder / "train.log").touch()
        for number in range(count):
            if number < (ROUNDS + 1) * 1000:
                np.save(folder / f"data/{number}.npy", np.zeros(1024, np.float32))
            else:
                (folder / f"data/{number}.npy").touch()
        for number in range(1000):
            torch.save(torch.zeros(1024), folder / f"data/{number}.npy.pt")
        os.sync()
        for private in (False, True):
            times = []
            for _ in range(9):
                started = time.perf_counter()
                with Job(Script([sys.executable, "-c", "pass"], private=private, cwd=folder)) as job:
                    job.wait()
                times.append(time.perf_counter() - started)
            view = "in a view" if private else "with no view"
            print(f"an empty script beside {count:,} files, {view}: {median(times):.2f} s")
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", "pass"], check=True)
        print(f"the same without torchtwin: {time.perf_counter() - started:.2f} s")
        # As in any run after the first, the view knows that native code reads many files.
        sides = [start(stack, folder, private, History(busy={"open"})) for private in (False, True)]
        for title, (kind, moves_on) in CASES.items():
            pairs = []
            for number in range(ROUNDS):
                order = sides[:: 1 if number % 2 else -1]
                for index in range(1000 * moves_on):  # or the first to read a file would wait for the disk
                    (folder / f"data/{1000 * (number + 1) + index}.npy").read_bytes()
                taken = {side: side(kind, 1000 * (number + 1) * moves_on) for side in order}
                pairs.append([taken[side] for side in sides])
            plain, added = median(p for p, _ in pairs), median(inside / p - 1 for p, inside in pairs)
            print(f"{title}: {plain * 1000:.1f} ms, {added:+.1%} ({added * plain * 1000:+.2f} µs a file)")


if __name__ == "__main__":
    main()
