"""One entry for each operator: its FLOPs, bytes, kernels, waits, steering values and equivalent.

Entries are in the module of their family, and `entries.Operator` says what they hold. Never imports torch.

FLOPs are counted so:

- GEMMs, convolutions, attention: as `torch.utils.flop_counter` counts them, so masked scores count. The weight
  gradient of a grouped convolution counts each group once, and a float4 element is two values.
- Bilinear, recurrent and fused encoder layers: those of the GEMMs inside.
- Nested and jagged tensors, variable-length attention: each sequence at its own length, which a capture keeps.
- Sparse products: 2 for each stored entry and column. A 2:4 matrix counts as dense.
- Factorisations and solvers: the textbook's leading terms, such as n³/3 for Cholesky.
- FFTs; distances: 5 N log₂ N, or half for real data; 3 for each coordinate of each pair, unless a GEMM does it.
- A custom operator, captured on a CPU: those of the PyTorch operators that it calls, if they make its results and
  account for its time.
- Triton kernels: derived from their source.
- All other operators of PyTorch: none.
"""

from torchtwin.ops import fused_layers, indexing, quantized, recurrent, reductions, triton, unpriced, views
from torchtwin.ops.attention import Attention, RaggedAttention
from torchtwin.ops.calls import (
    RECORD_EVENT,
    STREAM_WAIT_EVENT,
    SYNCHRONIZE_DEVICE,
    SYNCHRONIZE_EVENT,
    SYNCHRONIZE_STREAM,
    WAIT,
    Argument,
    Atom,
    Call,
    Collective,
    CollectiveKind,
    Complex,
    Handle,
    Instruction,
    Loop,
    Replaced,
    Symbol,
    TensorSpec,
    Unknown,
    collective_call,
    contiguous_strides,
    map_atoms,
    operands_in,
    tensor_spec,
    tensors_in,
)
from torchtwin.ops.convolutions import Convolution
from torchtwin.ops.copies import crosses_host_link
from torchtwin.ops.dtypes import MASKS, dtype_named, is_floating, is_integer, item_bytes
from torchtwin.ops.elementwise import FUSED
from torchtwin.ops.entries import (
    IDLE_FAMILIES,
    MULTIPLYING_FAMILIES,
    Family,
    Wait,
    geometry,
    operator_named,
    operator_of,
)
from torchtwin.ops.gemms import Gemm, Gemms, gemm_kernel
from torchtwin.ops.generated import GENERATED, TEMPLATE, kernel_count, loaded_operands, plain_loops
from torchtwin.ops.kernels import Cuda, Tf32
from torchtwin.ops.libraries import LOOKUP, LOOKUP_BACKWARD, multiplies_nothing
from torchtwin.ops.linalg import Solver, is_modelled
from torchtwin.ops.questions import (
    controls,
    family,
    flops,
    is_opaque,
    is_view,
    kernels_of,
    makes_host_wait,
    moved_bytes,
    multiplies_in,
    traffic,
    uncounted_flops,
)
from torchtwin.ops.serving import PACKED_LINEAR, PAGED_ATTENTION
from torchtwin.ops.steering import Control, ControlKind
