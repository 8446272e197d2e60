"""Where bitsandbytes and torchao reach past PyTorch's operators: managed memory, MSLK, and `out_dtype`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.library import Library

from torchtwin.errors import Notice
from torchtwin.fake_cuda.flex import handle_above_recorder
from torchtwin.fake_cuda.gpus import Gpus
from torchtwin.fake_cuda.placement import Layout
from torchtwin.patches import Patches, returning
from torchtwin.torch_private.flex import out_dtype, out_dtype_dense
from torchtwin.torch_private.modes import no_modes
from torchtwin.torch_private.tensors import raw_stream

_PAGED = Notice(
    "paged-optimizer",
    "A paged optimizer keeps its state in managed memory, which is not among the GPU's allocated bytes. It is "
    "priced as if it stayed on the GPU. Where there is no room for it there, the real step is much slower.",
)
_MSLK = Notice(
    "mslk-assumed", "MSLK, which has torchao's int4 kernels, is not installed here, and was stood in for."
)
_INT4_GEMMS = ("bf16i4bf16_rowwise", "bf16i4bf16_rowwise_batched")


def answer_for_quantizers(patches: Patches, gpus: Gpus) -> None:
    if not hasattr(*raw_stream):  # bitsandbytes looks it up when it is imported
        patches.set(*raw_stream, returning(0))
    handle_above_recorder(patches, out_dtype, out_dtype_dense)
    patches.when_imported("bitsandbytes.functional", partial(_page, patches, gpus))
    patches.when_imported(
        "torchao.quantization.quantize_.workflows.int4.int4_tensor", partial(_int4, patches, gpus)
    )


def _page(patches: Patches, gpus: Gpus, functional: Any) -> None:
    def get_paged(*shape: int, dtype: torch.dtype = torch.float32, device: Any = None) -> Tensor:
        """PyTorch takes the real one for a host tensor too."""
        gpus.notices.note(_PAGED)
        with no_modes():
            state: Any = gpus.memory.unbacked(Layout.of(torch.empty(shape, dtype=dtype, device="meta")), None)
        state.is_paged, state.page_deviceid = True, gpus.index_or_current(device)
        return state  # type: ignore[no-any-return]

    patches.set(functional, "get_paged", get_paged)
    for name in ("fill", "prefetch_tensor"):
        patches.set(functional, name, returning(None))


def _int4(patches: Patches, gpus: Gpus, module: Any) -> None:
    if getattr(module, "int4_row_quantize_zp", True) is not None:
        return

    def quantize(weight: Tensor, group: int) -> tuple[Tensor, ...]:
        gpus.notices.note(_MSLK)
        scales = (
            weight.new_empty(weight.shape[1] // group, len(weight), dtype=torch.float32) for _ in range(2)
        )
        return torch.empty_like(weight, dtype=torch.int8), *scales

    patches.set(module, "int4_row_quantize_zp", quantize)
    patches.set(module, "pack_int4", lambda weight: weight[:, ::2].contiguous())
    library = Library("mslk", "FRAGMENT")
    patches.callback(library._destroy)
    for name in _INT4_GEMMS:
        library.define(f"{name}(Tensor x, Tensor weight, Tensor scales, Tensor zeros) -> Tensor")
        torch.library.register_fake(
            f"mslk::{name}", lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[-2]), lib=library
        )
