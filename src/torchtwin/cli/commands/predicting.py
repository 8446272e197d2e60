"""The commands that predict a job on other hardware."""

import re
from functools import partial

from torchtwin.cli.options import (
    CLUSTER,
    INPUTS,
    MODEL,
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
from torchtwin.files.units import (
    parse_count,
    parse_number,
    parse_price,
    parse_ranks,
    parse_rate,
    parse_share,
    parse_tokens,
    split_list,
)


def _rank_list(text: str) -> list[int]:
    listed: list[int] = []
    for item in text.replace(" ", "").split(","):
        span = re.fullmatch(r"(\d{1,7})(?:-(\d{1,7}))?", item)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise TorchtwinError(f"{text!r} is not a list of ranks such as 0,1 or 0-3")
        listed += range(int(span[1]), int(span[2] or span[1]) + 1)
    return listed


def _counts(text: str) -> list[int]:
    """Commas separate counts, as in 8,16 or 8,128, unless they mark the thousands of one, as in 1,024 or 8,192."""
    is_one = re.fullmatch(r"[12]?\d,(?!128|256|512)\d{3}", text.strip())
    return list(map(parse_count, [text] if is_one else split_list(text)))


_TOKENS = option(
    "--tokens", "N", "the tokens of the whole run, such as 15T, for its days, cost and kWh", parse_tokens
)
_POWER_LIMIT = number("--power-limit", "W", "lower the power limit")
_WHAT_IF = (
    _POWER_LIMIT,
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
    pairs("--price prices", "[NAME=]COST", "what an hour of a target costs", value=parse_price, bare=True),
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
    count("--seq", "the tokens in a sample, where the twin does not show them"),
    _TOKENS,
    *_WHAT_IF,
    *PAGE,
)
PLAN = Command(
    "plan",
    "Find the best way to split a model's training over a cluster, and its cost.\n\n"
    "MODEL is a Hugging Face config, its folder, or a name on the hub. Splits, sharding and recomputation that you "
    "leave out are searched. With --tp, --pp, --dp and --micro-batch all given, that one layout is priced even if it "
    "does not fit: unsharded and 1F1B unless you say otherwise.",
    "Qwen/Qwen3-8B --cluster dgx-h100 --gpus 64 --batch 512 --seq 4096 --tokens 1T --price 2.5",
    MODEL,
    option(
        "--cluster",
        "FILE",
        "a cluster file or a preset; repeat it to compare several",
        multiple=True,
        required=True,
    ),
    option(
        "--gpus",
        "N[,N...]",
        "how many GPUs the job has; give several to compare them",
        _counts,
        multiple=True,
        required=True,
        callback=lambda _, __, given: [count for each in given for count in each],
    ),
    count("--batch", "the global batch, in sequences", required=True),
    count("--seq", "the tokens in a sequence", required=True),
    _TOKENS,
    pairs(
        "--price",
        "[NAME=]COST",
        "what an hour of a GPU costs: of all, or of one target or cluster",
        value=parse_price,
        bare=True,
    ),
    choice(
        "--trainer",
        "megatron torchtitan transformers nanotron",
        "whose kernels and settings (default: megatron)",
    ),
    option("--dtype", "D", "bf16 (the default), fp8, mxfp8, nvfp4, fp16 or fp32"),
    option("--grad-dtype", "D", "fp32 or bf16, to sum gradients in (default: the trainer's)"),
    choice("--attention", "flash eager", "default: flash"),
    count("--tp", "tensor-parallel ranks"),
    flag("--sequence-parallel/--no-sequence-parallel", "split norms and dropout too"),
    count("--pp", "pipeline stages"),
    count("--interleave", "chunks of layers on each stage"),
    option(
        "--stage-layers",
        "N,N...",
        "the layers of each chunk, in order",
        list_of(partial(parse_count, least=0)),
    ),
    choice("--schedule", "gpipe 1f1b zero-bubble", "the pipeline's order (default: 1f1b)"),
    count("--cp", "context-parallel ranks"),
    choice("--cp-mode", "ring all-to-all", "default: ring"),
    count("--ep", "expert-parallel ranks, among those of a stage"),
    count("--expert-tp", "tensor-parallel ranks of an expert"),
    choice("--dispatcher", "all-to-all deepep", "how tokens reach their experts (default: all-to-all)"),
    count("--dp", "data-parallel ranks"),
    count("--micro-batch", "sequences in one pass"),
    choice("--shard", "none optimizer gradients full hybrid", "ZeRO's stages 0 to 3, or HSDP"),
    count("--shard-size", "the ranks that share a copy under HSDP (default: a node's)"),
    choice("--overlap", "none dp all", "the collectives that run beside compute (default: dp)"),
    choice("--recompute", "none selective full", "what backward computes again"),
    choice("--offload", "none optimizer parameters activations", "what the host holds"),
    count("--lora", "freeze the model, and train adapters of this rank"),
    choice(
        "--quantize", "none nf4 int4 int8 fp8 mxfp4 nvfp4", "the frozen weights' format: nf4 makes it QLoRA"
    ),
    count("--mtp", "multi-token heads to train (default: the config's, under Megatron)", least=0),
    flag("--cuda-graphs/--no-cuda-graphs", "launch each pass at once (default: the trainer's)"),
    choice("--objective", "time energy", "default: time"),
    count("--top", "layouts to rank (default: 10)"),
    option("--target", "NAME|FILE", "a GPU, in place of the cluster's"),
    *_WHAT_IF,
    *PAGE,
)
SERVING = Command(
    "serving",
    "Find the best way to serve a model, and its latency, power and cost.\n\n"
    "MODEL is a Hugging Face config, its folder, or a name on the hub. The load is --concurrency, --rate or "
    "--arrivals. With none, each layout gets the most requests in flight that keep within the limits. With --tp and a "
    "load, that one layout is priced.",
    "Qwen/Qwen3-32B --target h100-sxm --input-len 2000 --output-len 500 --rate 40 --max-tpot 30",
    MODEL,
    option(
        "--target",
        "NAME|FILE",
        "a GPU or a target file; repeat it, or separate names with commas",
        multiple=True,
    ),
    count("--gpus", "how many serve the model (default: one replica's, or as many as a rate needs)"),
    option("--input-len", "N", "the mean tokens of a prompt", parse_tokens),
    option("--output-len", "N", "the mean tokens of an answer", parse_tokens),
    count("--input-sd", "the standard deviation of prompts' tokens (default: 6.5% of the mean)", least=0),
    count("--output-sd", "the same for answers", least=0),
    option(
        "--prefix-hit-rate",
        "SHARE",
        "how much of a prompt is already cached, such as 0.6 or 60%",
        parse_share,
    ),
    count("--concurrency", "requests in flight, in a closed loop"),
    count("--requests", "how many that loop sends in all (default: 10 for each in flight)"),
    option("--rate", "N", "requests a second, which come at random; or as in 600/min", parse_rate),
    option("--arrivals", "FILE", "a CSV file with the columns arrival_s, input_len and output_len"),
    number("--max-ttft", "ms", "the limit on the time to the first token"),
    number("--max-tpot", "ms", "the limit on the time for each output token"),
    choice("--limits-on", "mean median p99", "default: mean"),
    choice(
        "--objective",
        "gpu cost energy",
        "serve most for each (default: gpu; cost for several priced targets)",
    ),
    pairs(
        "--price",
        "[NAME=]COST",
        "what an hour of a GPU costs: of all, or of one target",
        value=parse_price,
        bare=True,
    ),
    option("--engine", "NAME", "vllm (the default), sglang or trtllm"),
    option(
        "--dtype",
        "D",
        "of the weights: bf16, fp16, fp8, int8, int4, mxfp4 or nvfp4 (default: the checkpoint's)",
    ),
    option("--kv-dtype", "D", "bf16 or fp8 (default: fp8 beside fp8 or nvfp4 weights)"),
    count("--tp", "tensor-parallel ranks"),
    count("--pp", "pipeline stages"),
    count("--dp", "data-parallel ranks"),
    flag("--ep/--no-ep", "deal the experts out to the GPUs"),
    count("--ep-size", "or to so many of them"),
    count("--max-batch", "the most requests that a data-parallel rank runs at once"),
    count("--max-batch-tokens", "the most tokens in a batch (default: the engine's)"),
    option(
        "--memory-share", "SHARE", "of a GPU's memory, what the engine takes (default: 0.92)", parse_share
    ),
    choice("--sampling", "top-p greedy", "default: top-p; a temperature alone costs what greedy does"),
    flag("--cuda-graphs/--no-cuda-graphs", "default: with"),
    option("--cluster", "FILE", "a cluster file or a preset (default: the GPU's usual node)"),
    number("--clock", "MHz", "lock the clock (default: searched under --objective energy)"),
    _POWER_LIMIT,
    count("--top", "layouts to rank (default: 5)"),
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
