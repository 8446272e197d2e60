"""The commands that predict a job on other hardware."""

import re
from functools import partial

import click

from torchtwin.cli.options import (
    CLUSTER,
    INPUTS,
    PAGE,
    SCRIPT,
    Command,
    choice,
    count,
    flag,
    list_of,
    number,
    option,
    pairs,
)
from torchtwin.errors import TorchtwinError
from torchtwin.files.units import parse_count, parse_number, parse_price, parse_ranks


def _rank_list(text: str) -> list[int]:
    listed: list[int] = []
    for item in text.replace(" ", "").split(","):
        span = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", item)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise TorchtwinError(f"{text!r} is not a list of ranks such as 0,1 or 0-3")
        listed += range(int(span[1]), int(span[2] or span[1]) + 1)
    return listed


_WHAT_IF = (
    number("--power-limit", "W", "lower the power limit"),
    number(
        "--host-us",
        "us",
        "the host's time for each operator, in place of the target's and the twin's (0: CUDA graphs)",
    ),
    option("--timeline", "FILE", "write a cluster's predicted timeline for Perfetto"),
)

ESTIMATE = Command(
    "estimate",
    "Estimate time, power and memory on a GPU or a cluster you lack.\n\n"
    "`torchtwin targets` lists the GPUs. Give several to compare them.",
    "job.twin --target h100-sxm --sweep",
    *INPUTS,
    option(
        "--target",
        "NAME|FILE",
        "a GPU, a target file or 'all'; repeat it, or separate names with commas",
        multiple=True,
    ),
    number("--clock", "MHz", "lock the clock"),
    flag("--sweep", "show time against energy over the clocks"),
    number("--within", "%", "sweep, and allow the cheapest clock this slowdown (default: 5)"),
    pairs("--price prices", "NAME=COST", "what an hour of a target costs", value=parse_price),
    count("--rank", "the rank to estimate (default: the first)", least=0),
    option("--cluster", "FILE", "simulate all ranks on this cluster or preset; --target replaces its GPU"),
    pairs(
        "--straggler stragglers",
        "RANK=FACTOR",
        "make a rank's work take this many times as long, such as 3=1.2",
        partial(parse_count, least=0),
        partial(parse_number, unit="x"),
    ),
    count("--batch", "the samples in a step, to show a cluster's throughput"),
    *_WHAT_IF,
    *PAGE,
)
PLAN = Command(
    "plan",
    "Find the best way to split a model's training over a cluster.\n\n"
    "CONFIG is a Hugging Face model config, or its folder. Every choice that you leave out is searched. With --tp, "
    "--pp, --dp and --micro-batch all given, that one layout is priced even if it does not fit: unsharded and 1F1B "
    "unless you say otherwise.",
    "config.json --cluster dgx-h100 --gpus 64 --batch 512 --seq 4096",
    click.Argument(["config"]),
    CLUSTER,
    count("--gpus", "how many GPUs the job has", required=True),
    count("--batch", "the global batch, in sequences", required=True),
    count("--seq", "the tokens in a sequence", required=True),
    option("--dtype", "D", "bfloat16 (the default), float16 or float32"),
    choice("--attention", "flash eager", "default: flash"),
    count("--tp", "tensor-parallel ranks"),
    count("--pp", "pipeline stages"),
    count("--dp", "data-parallel ranks"),
    count("--micro-batch", "sequences in one pass"),
    count("--interleave", "chunks of layers on each stage"),
    choice("--shard", "none optimizer full", "what data-parallel ranks split among them"),
    choice("--schedule", "gpipe 1f1b", "the pipeline's order (default: 1f1b)"),
    choice("--recompute", "none selective full", "what backward computes again: attention, or whole layers"),
    flag("--sequence-parallel/--no-sequence-parallel", "split norms and dropout too"),
    choice("--objective", "time energy", "default: time"),
    count("--top", "layouts to rank (default: 10)"),
    option("--target", "NAME|FILE", "a GPU, in place of the cluster's"),
    *_WHAT_IF,
    *PAGE,
)
EMULATE = Command(
    "emulate",
    "Run a distributed script among ranks that are emulated.\n\n"
    "It runs for real as one rank, or a few. Collectives take the time that the cluster would need, and overlap "
    "with compute as they would there. Losses and weights from such a run mean nothing.",
    "--world-size 64 --cluster dgx-h100 -- python train.py",
    option("--world-size", "N[,N...]", "ranks in all; one run for each", list_of(parse_ranks), required=True),
    CLUSTER,
    option("--real-ranks", "LIST", "such as 0,1 or 0-3 (default: 0)", _rank_list),
    option("--peers", "TWIN", "a capture of the job, for a pipeline's other stages", multiple=True),
    option(
        "--bandwidth",
        "RATE[,RATE...]",
        "each GPU's between nodes (inside one, if the world fits there), such as 100Gbit/s",
        list_of(str),
    ),
    number("--straggler", "x", "one rank computes this many times as long"),
    number("--jitter", "%", "how much each rank's compute varies"),
    count("--steps", "stop the script after timing N steps"),
    number("--seconds", "s", "or after so many seconds of steps (default: 60)"),
    number("--timeout", "s", "how long a real rank waits for another (default: 30)"),
    *SCRIPT,
    *PAGE,
)
