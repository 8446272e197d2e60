"""The data model of a workload, its file, and the passes from one twin to another. Never imports torch."""

from torchtwin.twin.autocast import Autocast, Cache, Cast
from torchtwin.twin.builder import Interned, ProgramBuilder
from torchtwin.twin.columns import OP_COLUMNS, OPERAND_COLUMNS, Floats, Ints, Mask, OpTable, Repeat, bounds_of
from torchtwin.twin.job_memory import JobMemory
from torchtwin.twin.kernel_names import kernel_kind
from torchtwin.twin.liveness import lifetimes, main_device
from torchtwin.twin.model import Environment, FakeGpu, GpuAnswer, Group, Origin, Rank, Step, Twin, join_ranks
from torchtwin.twin.program import (
    HANDED_ON,
    KEPT,
    NONE,
    Content,
    Op,
    Operand,
    Phase,
    Program,
    Role,
    Scope,
    ScopeKind,
    Source,
)
from torchtwin.twin.summaries import FloatSummary, IntegerSummary, MaskSummary, SegmentSummary, Summary
from torchtwin.twin.timings import (
    NO_KERNELS,
    HostTimes,
    Kernel,
    KernelKind,
    Kernels,
    Loading,
    Traced,
    UnseenWork,
)
