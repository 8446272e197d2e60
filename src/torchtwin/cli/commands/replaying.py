"""The commands that run a twin again."""

import click

from torchtwin.cli.options import (
    ANONYMIZE,
    FORCE,
    INPUTS,
    PAGE,
    PART,
    SALVAGE,
    SCRIPT,
    Command,
    choice,
    count,
    flag,
    number,
    option,
    output,
    pairs,
)

_WITHOUT = option("--without", "GLOB", "leave out the operators that match")
_IMPORT = option(
    "--import imports",
    "MODULE",
    "load custom operators from a module, a .py file or a shared library",
    multiple=True,
)
_STEP = (
    *INPUTS,
    *PART,
    _WITHOUT,
    count("--step", "which recorded step, from 1 (default: a typical one)"),
    count("--rank", "take this one rank", least=0),
    pairs("--dtype dtypes", "OLD=NEW", "swap a type that is slow or missing here, such as float16=float32"),
)

REPLAY = Command(
    "replay",
    "Run a twin or a trace on this machine, and time it.",
    "job.twin --threads 4",
    *_STEP,
    option("--device", "D", "cpu, cuda or cuda:N (default: as recorded, if present)"),
    count("--threads", "CPU threads (default: as recorded)"),
    count("--iterations", "steps to time (default: about 3 seconds of them)"),
    option("--cluster", "FILE", "emulate the other ranks on this cluster or preset"),
    flag("--no-host host", "leave out the script's work between operators", flag_value=False),
    flag("--compile", "run the operators through torch.compile"),
    flag("--each-op", "also time each distinct call by itself"),
    _IMPORT,
    *PAGE,
)
VERIFY = Command(
    "verify",
    "Run a script and its replay in turns, and show how close they are.",
    "--max-error 5 -- python train.py",
    number("--max-error", "%", "exit with status 1 above this error"),
    option("--twin", "INPUT", "check this twin, instead of capturing a new one"),
    number("--seconds", "s", "time to take (default: 10)"),
    count("--runs", "fresh runs of the script (default: 1, or 4 where page faults make runs differ)"),
    count("--threads", "CPU threads for both sides"),
    flag("--compile", "leave torch.compile on, and compile the replay"),
    _IMPORT,
    _WITHOUT,
    *SCRIPT,
    *PAGE,
)
GENERATE = Command(
    "generate",
    "Write a twin or a trace out as a benchmark that needs only torch.",
    "job.twin -o for-the-vendor --anonymize",
    output("DIR", "the folder to write"),
    FORCE,
    ANONYMIZE,
    number("--seconds", "s", "for timing it against the replay; 0 for none (default: 3)"),
    *_STEP,
)
FLEET = Command(
    "fleet",
    "Find where a fleet's time goes, and pick the jobs that represent it.\n\n"
    "Reads every trace and twin under a folder, side by side, and goes on where an earlier run stopped.",
    "traces/ --pick 8 -o suite/",
    click.Argument(["folder"], metavar="DIR"),
    count("--pick", "jobs to pick (default: 5)"),
    output("SUITE_DIR", "write the picked jobs as a suite for `replay`", required=False),
    ANONYMIZE,
    choice(
        "--weight-by",
        "time devices jobs",
        "what a job counts for: the operator time of its step (default), its world size, or one",
    ),
    count("--workers", "processes (default: one for each core)"),
    option("--cache", "DIR", "where to keep progress (default: ~/.cache/torchtwin/fleet)"),
    SALVAGE,
    *PAGE,
)
