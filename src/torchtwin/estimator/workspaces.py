"""The GPU memory that the driver and CUDA's libraries take, which no operator shows.

- The driver's reserve: 200 MiB and 0.6% of the GPU's memory, up to 750 MiB; what public traces show CUDA being
  offered.
- The context: 64 MiB, and 4 MiB for each SM; assumed.
- CuBLAS: 8.125 MiB, or 32 MiB from Hopper on, for each stream of each pass; PyTorch's defaults.
- CuDNN: a convolution's weights; and its input and output, unless they are channels last; assumed.
- Fused attention's backward pass: the query's gradient in float32, and those of shared keys and values for each
  head; FlashAttention's design.
- NCCL over NVLink: 688 MiB for each process group, and 384 MiB for each peer of an all-to-all, up to seven; users'
  reports.
- NCCL on cards: 400 MiB and 48 MiB; assumed.
"""

import numpy as np

from torchtwin.estimator.allocator import MIB
from torchtwin.estimator.priced_step import PricedStep, unfused_attention
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.spec import Spec
from torchtwin.ops import Attention, Call, Convolution, Family, Replaced, family, geometry, operator_of
from torchtwin.ops.attention import RaggedAttention
from torchtwin.ops.dtypes import item_bytes
from torchtwin.twin import Ints, Phase, Program

_CUBLAS_BYTES, _CUBLAS_BYTES_FROM_HOPPER = 8 * MIB + 128 * 1024, 32 * MIB


def context_bytes(spec: Spec) -> int:
    """A context holds code, and a stack for each thread that can be resident."""
    return driver_bytes(spec) + (64 + 4 * spec.sms) * MIB


def driver_bytes(spec: Spec) -> int:
    """What CUDA is never offered. Public traces show 245 MiB of 11 GiB, about 690 of 80, and 730 of 179."""
    return round(min(200 + 0.006 * spec.memory_mib, 750)) * MIB


def cublas_workspaces(priced: PricedStep) -> tuple[Ints, int]:
    """The ops that make one, and its size. PyTorch keeps one for each thread and stream, and autograd has a thread."""
    program = priced.step.program
    gemms = np.flatnonzero(
        priced.on_gpu & program.of_each_op(lambda call: any(family(c) is Family.GEMM for c in call.runs_as))
    )
    users = 2 * program.table.column("stream")[gemms] + (
        program.table.column("phase")[gemms] == Phase.BACKWARD
    )
    chip = catalog.chips().get(priced.gpu.spec.chip)
    is_large = chip and chip.architectures[0].startswith(("9.", "10.", "12.", "gfx"))
    return gemms[
        np.unique(users, return_index=True)[1]
    ], _CUBLAS_BYTES_FROM_HOPPER if is_large else _CUBLAS_BYTES


def replaced_workspaces(program: Program) -> Ints:
    """For each op, what the calls that run in its place hold among themselves."""
    nbytes = program.of_each_op(lambda call: call.workspace_bytes if type(call) is Replaced else 0)
    return nbytes.astype(np.int64)


def scratch_bytes(call: Call) -> int:
    """What a library asks the allocator for while one call runs."""
    if call.runs_as and (rule := operator_of(call.runs_as[0]).scratch_bytes):
        return rule(call.runs_as[0])
    if not call.runs_as or family(made := call.runs_as[0]) not in (Family.CONVOLUTION, Family.ATTENTION):
        return 0
    shape = geometry(made)
    if isinstance(shape, Convolution):
        # cuDNN's fast kernels are for channels last, so it converts its tensors. Depthwise ones are PyTorch's own.
        converts = not shape.channels_last and shape.groups < shape.in_channels
        elements = shape.weight_elements + converts * (shape.input_elements + shape.output_elements)
        return elements * item_bytes(shape.dtype)
    if isinstance(shape, RaggedAttention):
        shape = shape.typical._replace(batch=1, queries=shape.queries, keys=shape.queries)
    if not isinstance(shape, Attention) or not shape.backward or unfused_attention(call):
        return 0
    # The query's gradient is added up in float32, and shared keys and values get a gradient for each query head.
    repeated = shape.keys * (shape.head_size + shape.value_size) * (shape.kv_heads < shape.heads)
    return (
        shape.batch * shape.heads * (4 * shape.queries * shape.head_size + repeated * item_bytes(shape.dtype))
    )
