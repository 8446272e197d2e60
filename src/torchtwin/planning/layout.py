"""How a job is split among its ranks and shrunk to fit them, and whether the numbers divide."""

from dataclasses import dataclass, fields, replace
from itertools import accumulate
from typing import Any, Literal, get_args, get_origin

from torchtwin.errors import TorchtwinError
from torchtwin.models import Attention, DeltaNet, Experts, LatentAttention, Mamba, Mlp, Model
from torchtwin.planning.trainers import TRAINERS, Trainer

Shard = Literal["none", "optimizer", "gradients", "full", "hybrid"]
Schedule = Literal["gpipe", "1f1b", "zero-bubble"]
CpMode = Literal["ring", "all-to-all"]
Overlap = Literal["none", "dp", "all"]
Dispatcher = Literal["all-to-all", "deepep"]
Recompute = Literal["none", "selective", "full"]
Offload = Literal["none", "optimizer", "parameters", "activations"]
Dtype = Literal["bfloat16", "float16", "float32", "fp8", "mxfp8", "nvfp4"]
Quantize = Literal["none", "nf4", "int4", "int8", "fp8", "mxfp4", "nvfp4"]
AttentionKernel = Literal["flash", "eager"]

NARROW_DTYPES = {"fp8": "float8_e4m3fn", "mxfp8": "float8_e4m3fn", "nvfp4": "float4_e2m1fn_x2"}
_ZERO_OR_MORE = ("lora", "mtp", "shard_size")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Ranks are numbered as Megatron does: tensor, context, data and then pipeline parallelism, from the nearest.
    Experts number a stage's ranks again: their own tensor parallelism, then expert, then data parallelism."""

    batch: int
    seq: int
    micro_batch: int = 1
    tp: int = 1
    pp: int = 1
    dp: int = 1
    cp: int = 1
    ep: int = 1
    expert_tp: int = 1
    shard: Shard = "none"
    shard_size: int = 0
    """The ranks that share one copy under hybrid sharding."""
    schedule: Schedule = "1f1b"
    interleave: int = 1
    stage_layers: tuple[int, ...] = ()
    """For each chunk, in the model's order."""
    sequence_parallel: bool = False
    cp_mode: CpMode = "ring"
    dispatcher: Dispatcher = "all-to-all"
    overlap: Overlap = "dp"
    recompute: Recompute = "none"
    offload: Offload = "none"
    dtype: Dtype = "bfloat16"
    grad_dtype: Literal["float32", "bfloat16"] = "float32"
    attention: AttentionKernel = "flash"
    lora: int = 0
    quantize: Quantize = "none"
    mtp: int = 0
    cuda_graphs: bool = False
    trainer: Trainer = TRAINERS["megatron"]

    @property
    def world_size(self) -> int:
        return self.stage_size * self.pp

    @property
    def stage_size(self) -> int:
        return self.tp * self.cp * self.dp

    @property
    def micro_batches(self) -> int:
        """In one step of one pipeline."""
        return self.batch // (self.dp * self.micro_batch)

    @property
    def splits_sequence(self) -> bool:
        return self.sequence_parallel and self.tp > 1

    @property
    def overlaps_replicas(self) -> bool:
        return self.overlap != "none" and not (self.trainer.coalesces and self.shard == "optimizer")

    @property
    def wide_dtype(self) -> str:
        """Of all but the operands of the layers' GEMMs."""
        return "bfloat16" if self.dtype in NARROW_DTYPES else self.dtype

    def layers_of(self, stage: int, chunk: int) -> range:
        bounds, at = [0, *accumulate(self.stage_layers)], chunk * self.pp + stage
        return range(bounds[at], bounds[at + 1])

    def of_one_pass(self) -> "Layout":
        """Without what changes no piece's pass."""
        kept = {name: getattr(self, name) for name in _OF_A_PASS}
        return Layout(
            batch=self.micro_batch,
            sequence_parallel=self.splits_sequence,
            schedule=self.schedule if self.schedule == "zero-bubble" else "1f1b",
            offload=self.offload if self.offload == "activations" else "none",
            **kept,
        )

    def flags(self) -> list[str]:
        """Those of `plan` that differ from the defaults."""
        words = []
        for each in fields(self):
            value = getattr(self, each.name)
            if value != each.default and each.name not in ("stage_layers", "trainer"):
                words += [flag(each.name)] if value is True else [flag(each.name), str(value)]
        return words

    def beyond_trainer(self) -> list[str]:
        """The flags that its trainer cannot run."""
        usual = replace(self, expert_tp=1) if self.ep == 1 else self
        found = ((name, getattr(usual, name), values) for name, values in self.trainer.lacks.items())
        return [
            flag(name) if value is True else f"{flag(name)} {value}"
            for name, value, values in found
            if (value in values if values else value != getattr(Layout, name))
        ]


_OF_A_PASS = """seq micro_batch tp cp ep expert_tp cp_mode dispatcher recompute dtype grad_dtype attention lora quantize
    mtp cuda_graphs overlap trainer""".split()  # noqa: SIM905
_CHOICES = {each.name: get_args(each.type) for each in fields(Layout) if get_origin(each.type) is Literal}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_values(given: dict[str, Any]) -> None:
    for name, value in given.items():
        if name in _CHOICES and value not in _CHOICES[name]:
            raise TorchtwinError(f"{flag(name)} is {value!r}. Choose from {', '.join(_CHOICES[name])}.")
        least = int(name not in _ZERO_OR_MORE)
        if Layout.__annotations__[name] is int and (not isinstance(value, int) or value < least):
            raise TorchtwinError(f"{flag(name)} is {value}. Give a whole number of {least} or more.")


def clashes(model: Model, layout: Layout) -> list[str]:
    """Every reason why the layout cannot run this model."""
    found = [
        f"{whole} {what} not divide by {by}"
        for whole, what, parts, by in dict.fromkeys(_divisions(model, layout))
        if whole % parts
    ]
    pp, chunks, layers = layout.pp, layout.interleave, len(model.layers)
    stages = f"--pp {pp}" + f" × --interleave {chunks}" * (chunks > 1)
    given = layout.stage_layers
    refused = {
        f"--interleave {chunks} needs a --pp of 2 or more, and another --schedule than gpipe": chunks > 1
        and (pp == 1 or layout.schedule == "gpipe"),
        f"{layers} layers are too few for {stages}": pp * chunks > layers + 2,
        f"--stage-layers needs {pp * chunks} counts for {stages}, which add up to {layers} layers": bool(
            given
        )
        and (len(given), sum(given)) != (pp * chunks, layers),
        f"--ep {layout.ep} needs a model with experts": layout.ep > 1 and not model.experts,
        f"--ep {layout.ep} with --tp {layout.tp} needs --sequence-parallel": layout.ep > 1
        and layout.tp > 1
        and not layout.sequence_parallel,
        "--offload parameters needs --shard full or hybrid": layout.offload == "parameters"
        and layout.shard not in ("full", "hybrid"),
        f"--quantize {layout.quantize} is for frozen weights, and needs --lora": layout.quantize != "none"
        and not layout.lora,
    }
    return found + [reason for reason, applies in refused.items() if applies]


def _divisions(model: Model, layout: Layout) -> list[tuple[int, str, int, str]]:
    tp, cp, ep, dp = layout.tp, layout.cp, layout.ep, layout.dp
    by_tp, by_both = f"--tp {tp}", f"--tp {tp}" + f" × --cp {cp}" * (cp > 1)
    found = []
    for mixer in model.mixers:
        is_ring = layout.cp_mode == "ring" and isinstance(mixer, Attention | LatentAttention)
        if isinstance(mixer, Mamba):
            found.append((mixer.width, "channels do", tp * cp, by_both))
        else:
            found.append(
                (mixer.heads, "attention heads do", *((tp, by_tp) if is_ring else (tp * cp, by_both)))
            )
        if isinstance(mixer, Attention) and mixer.kv_heads != mixer.heads:
            found.append((mixer.kv_heads, "key-value heads do", tp, by_tp))
        if isinstance(mixer, DeltaNet):
            found.append((mixer.key_heads, "key heads do", tp, by_tp))
    for mlp in {layer.mlp for layer in model.layers}:
        if isinstance(mlp, Experts):
            etp = layout.expert_tp
            found += [
                (mlp.count, "experts do", ep, f"--ep {ep}"),
                (mlp.expert.width, "units of an expert do", etp, f"--expert-tp {etp}"),
                (layout.stage_size, "ranks of a stage do", ep * etp, f"--ep {ep} × --expert-tp {etp}"),
            ]
        if isinstance(dense := mlp.shared if isinstance(mlp, Experts) else mlp, Mlp):
            found.append((dense.width, "feed-forward units do", tp, by_tp))
    by_batch = f"--dp {dp} × --micro-batch {layout.micro_batch}"
    found.append((layout.batch, "samples in the batch do", dp * layout.micro_batch, by_batch))
    if cp > 1:
        found.append((layout.seq, "tokens in a sequence do", 2 * cp, f"twice --cp {cp}"))
    if layout.sequence_parallel:
        found.append(
            (layout.seq, "tokens in a sequence do", tp * cp, f"{by_both}, as --sequence-parallel needs")
        )
    if layout.interleave > 1:
        found.append(
            (layout.micro_batches, "micro-batches do", layout.pp, f"--pp {layout.pp}, as --interleave needs")
        )
    if layout.shard_size:
        found.append(
            (dp * cp, "data-parallel ranks do", layout.shard_size, f"--shard-size {layout.shard_size}")
        )
    return found
