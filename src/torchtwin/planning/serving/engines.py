"""What sets one serving engine apart from another, as of vLLM 0.36, SGLang 1.0 and TensorRT-LLM 1.3."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from torchtwin.hardware.gpus.spec import Spec

FITTED_PATH = Path(__file__).with_name("fitted.json")
LARGEST_GRAPH, LARGEST_BLACKWELL_GRAPH = 512, 2048
"""In tokens. A larger batch is launched kernel by kernel, as in the releases that were measured."""


class Host(Struct, frozen=True, forbid_unknown_fields=True):
    """What an engine's Python costs. Each default is where a fit starts from."""

    gap_us: float = 300.0
    """The GPU stands still for this long between two batches, and for the next with each request in them."""
    request_gap_us: float = 3.0
    batch_us: float = 3000.0
    """The same two for the work on a batch that runs beside the GPU's on the one before."""
    request_us: float = 50.0
    launch_us: float = 45.0
    """For a kernel that no CUDA graph holds."""
    experts_us: float = 500.0
    """For a layer of experts there, beyond its launches."""
    piecewise_share: float = 0.3
    """What is left of those two where graphs hold all of a batch but its attention."""
    front_us: float = 15_000.0
    """What the HTTP server adds to a request's first token."""
    accept_us: float = 1500.0
    tokenize_us: float = 1.5
    """These two are its time for a request, and for each token of its prompt. Requests take turns."""
    late_batches: float = 2.0
    """The decoding batches by which a first token is late, since requests are fetched and tokens sent in bursts."""


class Kernels(Struct, frozen=True, forbid_unknown_fields=True):
    """How an engine's kernels differ from the GPU's own model. Each default is where a fit starts from."""

    mixer_kernels: float = 1.5
    """Small kernels beyond those that are written out: in each attention or recurrent layer."""
    router_kernels: float = 1.5
    """The same in each layer of experts."""
    fp8_slowdown: float = 1.1
    """This and the next three are for a GEMM's arithmetic, against cuBLAS's."""
    block_slowdown: float = 1.25
    fp4_slowdown: float = 1.15
    widening_slowdown: float = 1.2
    expert_slowdown: float = 1.4
    """On top of those, for the experts' tiles, which are partly empty."""
    expert_activity: float = 1.4
    """What that does to their energy."""
    wide_reading: float = 1.1
    """This and the next two are how much longer it takes to read experts of 16, 8 and 4 bits than to stream them."""
    fp8_reading: float = 1.1
    fp4_reading: float = 1.1
    routing_skew: float = 0.8
    """The standard deviation of the experts' shares of the tokens, over their mean."""
    imbalance: float = 0.7
    """The busiest GPU's lead under expert parallelism, over what it would be if experts were dealt out at random."""
    decode_activity: float = 1.4
    """Scales the energy of attention to the KV cache."""
    top_p_passes: float = 10.0
    """Over a request's logits, to find its likeliest tokens."""
    all_reduce_us: float = 5.0
    all_reduce_efficiency: float = 0.7


class Tuning(Struct, frozen=True, forbid_unknown_fields=True):
    host: Host = Host()
    kernels: Kernels = Kernels()


@dataclass(frozen=True, kw_only=True, eq=False)
class Engine:
    name: str
    mixes: bool = True
    """Prefill chunks share a batch with decode tokens. Otherwise they come first, and decoding waits."""
    reserves: float = 0.0
    """The share of its output that a request must have room for in the KV cache before it starts."""
    graphs_prefill: bool = False
    """A small batch with prefill chunks runs from piecewise CUDA graphs."""
    splits_experts: bool = True
    """It can split experts by number and each of them by width, both at once."""
    balance_rounds: int = 0
    """For up to so many rounds, ranks that step together hold new prompts back until each of them has one."""
    hopper_rows: int = 64
    """The fewest queries in a tile of its attention there. FlashAttention 3 fills a whole instruction."""
    page: int
    """The tokens in a page of the KV cache."""
    limits: tuple[tuple[float, int, int], ...]
    """From so many GiB of memory on: the most requests and the most tokens in a batch."""

    def usual_limits(self, spec: Spec) -> tuple[int, int]:
        return max(each for each in self.limits if spec.memory_mib >= each[0] * 1024)[1:]


ENGINES = {
    engine.name: engine
    for engine in (
        Engine(
            name="vllm",
            graphs_prefill=True,
            splits_experts=False,
            page=64,
            limits=((0, 256, 2048), (70, 1024, 8192), (160, 1024, 16384)),
        ),
        # What it reserves begins at 0.7 of the output, and falls to this within a few hundred batches.
        Engine(
            name="sglang",
            mixes=False,
            reserves=0.1,
            page=1,
            limits=((0, 2048, 2048), (20, 2048, 4096), (60, 2048, 8192), (160, 2048, 16384)),
        ),
        Engine(
            name="trtllm", reserves=1.0, balance_rounds=50, hopper_rows=16, page=32, limits=((0, 2048, 8192),)
        ),
    )
}


class Fitted(Struct):
    """Everything that comes from measurements of engines. `python -m benchmarks.serving --fit` writes it."""

    tunings: dict[str, Tuning]
    bands: dict[str, dict[str, tuple[float, float]]] = {}
    """For each kind of model and figure, the factors within which the truth lay in 80% of the held-out runs."""


@cache
def shipped() -> Fitted:
    return msgspec.json.decode(FITTED_PATH.read_bytes(), type=Fitted)
