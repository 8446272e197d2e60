"""How a served model is split among its GPUs, what limits its batches, and whether the numbers divide."""

from dataclasses import dataclass
from typing import Literal

from torchtwin.models import Attention, DeltaNet, Experts, Mamba, Mlp, Model
from torchtwin.planning.serving.engines import Engine, Kernels

Dtype = Literal["bfloat16", "float16", "fp8", "int8", "int4", "mxfp4", "nvfp4"]
KvDtype = Literal["bfloat16", "float16", "fp8"]
Sampling = Literal["greedy", "top-p"]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Of one replica. Its ranks are numbered by tensor, then data, then pipeline parallelism."""

    engine: Engine
    kernels: Kernels
    tp: int = 1
    pp: int = 1
    ep: int = 1
    """The GPUs that the experts are dealt out to. Beyond `tp`, several data-parallel ranks share them."""
    dtype: Dtype = "bfloat16"
    kv_dtype: KvDtype = "bfloat16"
    max_tokens: int = 8192
    """In a batch."""
    sampling: Sampling = "top-p"
    cuda_graphs: bool = True
    memory_share: float = 0.92
    """Of a GPU's memory, what the engine takes. This is vLLM's default, and the others' commands are set to match."""

    @property
    def dp(self) -> int:
        """The ranks that have requests of their own, but step together."""
        return max(self.ep // self.tp, 1)

    @property
    def expert_tp(self) -> int:
        return max(self.tp // self.ep, 1)

    @property
    def gpus(self) -> int:
        return self.tp * self.dp * self.pp

    def stage_layers(self, layers: int) -> list[range]:
        bounds = [layers * stage // self.pp for stage in range(self.pp + 1)]
        return list(map(range, bounds, bounds[1:]))


def clashes(model: Model, layout: Layout) -> list[str]:
    """Every reason why the layout cannot serve this model."""
    tp, pp, ep, by_tp = layout.tp, layout.pp, layout.ep, f"--tp {layout.tp}"
    divisions = []
    for mixer in model.mixers:
        whole, what = (
            (mixer.width, "channels") if isinstance(mixer, Mamba) else (mixer.heads, "attention heads")
        )
        divisions.append((whole, what, tp, by_tp))
        # With fewer key-value heads than ranks, each is held by several.
        if isinstance(mixer, Attention) and mixer.kv_heads != mixer.heads and tp % mixer.kv_heads:
            divisions.append((mixer.kv_heads, "key-value heads", tp, by_tp))
        if isinstance(mixer, DeltaNet):
            divisions.append((mixer.key_heads, "key heads", tp, by_tp))
    for mlp in dict.fromkeys(layer.mlp for layer in model.layers):
        if isinstance(mlp, Experts):
            divisions.append((mlp.count, "experts", ep, f"the {ep} GPUs that share them"))
            divisions.append((mlp.expert.width, "units of an expert", layout.expert_tp, by_tp))
        if isinstance(dense := mlp.shared if isinstance(mlp, Experts) else mlp, Mlp):
            divisions.append((dense.width, "feed-forward units", tp, by_tp))
    refused = {
        f"{whole} {what} do not divide by {by}": whole % parts > 0 for whole, what, parts, by in divisions
    } | {
        f"{len(model.layers)} layers are too few for --pp {pp}": pp > len(model.layers),
        "--ep needs a model with experts": ep > 1 and not model.experts,
        f"neither of {by_tp} and --ep-size {ep} divides the other": max(tp, ep) % min(tp, ep) > 0,
        f"{layout.engine.name} deals experts out to all of {by_tp}, not to {ep} of them": 1 < ep < tp
        and not layout.engine.splits_experts,
        f"trtllm's data-parallel attention needs --tp 1, not {tp}": 1 < tp < ep
        and layout.engine.name == "trtllm",
        f"experts on more GPUs than {by_tp} cannot be combined with --pp": ep > tp and pp > 1,
    }
    return [reason for reason, applies in refused.items() if applies]
