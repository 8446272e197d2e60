"""The commands that make a twin, and look at it."""

from torchtwin.cli.options import (
    AGAINST,
    ANONYMIZE,
    FORCE,
    INPUTS,
    PAGE,
    PART,
    SCRIPT,
    Command,
    choice,
    count,
    flag,
    number,
    option,
    output,
    words,
)
from torchtwin.files.units import parse_ranks

_RANK = count("--rank", "the rank to break down (default: the first)", least=0)

DEMO = Command(
    "demo",
    "Capture a small GPT as it trains, replay it, and show how close it came.",
    "",
    number("--seconds", "s", "time to take (default: 8)"),
    *PAGE,
)
DOCTOR = Command(
    "doctor",
    "Try what this machine can capture, replay and measure.\n\n"
    "Each thing that does not work comes with its reason and a remedy. It takes up to a minute.",
    "gpu-capture energy",
    words("checks", "[CHECK...]"),
    number("--timeout", "s", "for each check (default: 120)"),
)
CAPTURE = Command(
    "capture",
    "Record a step of an unchanged script as a twin.",
    "-o job.twin -- python train.py --batch 32",
    output("FILE", "the twin to write"),
    FORCE,
    count("--steps", "steps to record (default: 1)"),
    flag("--fake", "run a CUDA script with no GPU and no memory for its tensors"),
    option("--target", "NAME|FILE", "the GPU that the script sees (implies --fake)"),
    option("--world-size", "N", "record a job of N ranks (implies --fake)", parse_ranks),
    flag("--keep-running", "let the script run to its end, and write for real"),
    *SCRIPT,
)
SHOW = Command(
    "show",
    "Show where a step's time, FLOPs, bytes and memory go, or what changed between two runs.",
    "after.twin --against before.twin --max-slowdown 5",
    *INPUTS,
    _RANK,
    AGAINST,
    number("--max-slowdown", "%", "exit with status 1 if the step grew by more"),
    number("--max-memory-growth", "%", "the same for peak memory"),
    *PAGE,
)
REPORT = Command(
    "report",
    "Write a twin or a trace as one HTML page, which works offline.\n\n"
    "It has a timeline of every rank, time by operator and module, a roofline, and memory over the step.",
    "job.twin -o job.html",
    *INPUTS,
    output("FILE.html", "the page to write"),
    FORCE,
    _RANK,
)
CONVERT = Command(
    "convert",
    "Write any input as a twin, as Chakra files or as a Perfetto timeline.",
    "et.json kineto.json -o job.twin --anonymize",
    *INPUTS,
    output("OUT", "the file to write; for Chakra, a folder or a name that ends in .et"),
    FORCE,
    choice("--to", "twin chakra perfetto", "default: by OUT's suffix, or twin"),
    ANONYMIZE,
    *PART,
    count("--rank", "keep this one rank", least=0),
)
