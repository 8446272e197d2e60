"""The commands that make a job faster."""

import click

from torchtwin.cli.options import (
    AGAINST,
    ALLOW_WRITES,
    PAGE,
    SALVAGE,
    SCRIPT,
    Command,
    count,
    flag,
    number,
    option,
    output,
    words,
)

_TARGET = option("--target", "NAME", "the GPU on which to price transfers")

DIAGNOSE = Command(
    "diagnose",
    "Find what slows a step, and the lines to blame.\n\n"
    "Give a command, to run it for a few steps; or Python files, for what the source alone shows; or traces, "
    "with the Python files whose lines they name.",
    "-- python train.py",
    words("inputs", "[INPUT...]"),
    AGAINST,
    number("--fail-over", "ms", "exit with status 1 if a finding costs more; 0 allows none"),
    _TARGET,
    SALVAGE,
    count("--rank", "the rank of a trace to look at (default: the first)", least=0),
    *SCRIPT[1:],
    *PAGE,
)
FIX = Command(
    "fix",
    "Rewrite slow patterns, and prove that the results stay the same.\n\n"
    "It prints a diff. Your files change only with --write.",
    "--write -- python train.py",
    flag("--write", "change the files: all of them, or none"),
    number("--seconds", "s", "time for the timing (default: 4)"),
    _TARGET,
    *SCRIPT,
    *PAGE,
)
COMPARE = Command(
    "compare",
    "Score parallel strategies on speed, memory, energy and code.\n\n"
    "Each strategy's script is checked against the baseline's loss and gradient norm. It runs for real where this "
    "machine allows, and is emulated or estimated beyond that. `torchtwin compare reference` needs no code.",
    "suite.toml -o scores.csv -o scores.md",
    click.Argument(["suite"], metavar="SUITE.toml"),
    output("FILE", "also write a .json, .csv or .md file", required=False, multiple=True),
    option("--cluster", "FILE", "a cluster file or preset, in place of the suite's"),
    count("--devices", "ranks to run for real (default: the GPUs, or the cores)"),
    flag("--fresh", "do not resume an unfinished compare"),
    flag("--strict", "exit with 1 unless every strategy passes the gate"),
    ALLOW_WRITES,
    *PAGE,
)
