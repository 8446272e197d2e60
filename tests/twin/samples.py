"""Twins made by hand."""

import math
from pathlib import Path

import numpy as np

from torchtwin.errors import Notice
from torchtwin.ops import Call, Collective, Complex, Symbol, TensorSpec, Unknown, calls, collective_call
from torchtwin.twin import (
    HANDED_ON,
    KEPT,
    Content,
    Environment,
    FloatSummary,
    Group,
    HostTimes,
    IntegerSummary,
    Kernel,
    KernelKind,
    Kernels,
    MaskSummary,
    Op,
    Operand,
    Phase,
    ProgramBuilder,
    Rank,
    SegmentSummary,
    Step,
    Twin,
    UnseenWork,
)

FIXTURES = Path(__file__).parents[1] / "fixtures"
SPEC = TensorSpec("float32", (4, 4))
BLOCK = Content(64)


def operand(number, held=0):
    return Operand(number, number, 0, BLOCK, held)


def layered(layers, batches, ops_in_layer=8):
    builder, fresh = ProgramBuilder(), layers
    for _ in range(batches):
        fresh += 1
        builder.add(Op(Call("aten::randn", "", ((4, 4),), (SPEC,)), (), (operand(fresh),)))
        for layer in range(layers):
            scope = builder.scope("module", f"layer.{layer}")
            for kind in range(ops_in_layer):
                call = Call("aten::add", "Tensor", (SPEC, SPEC, kind), (SPEC,))
                builder.add(Op(call, (operand(fresh), operand(layer)), (operand(fresh + 1),), scope))
                fresh += 1
    return builder.build()


def program_of(*listed):
    """Each call runs once, on tensors of its own."""
    builder, number = ProgramBuilder(), 0
    for call in listed:
        specs, split = call.input_tensors + call.output_tensors, len(call.input_tensors)
        operands = tuple(Operand(number := number + 1, number, 0, Content(spec.nbytes)) for spec in specs)
        builder.add(Op(call, operands[:split], operands[split:]))
    return builder.build()


def twin_of(program, **measured):
    return Twin((Rank(0, (Step(program, **measured),)),), "capture")


def every_field():
    """What fixtures/v1-every-field.twin holds: no field of version 1 is left at its default. Never change it."""
    builder = ProgramBuilder()
    compiled = builder.scope("compiled", "region", builder.scope("label", "épreuve"))
    module = builder.scope("module", "Net.head", compiled, "Linear")
    linear, node = builder.scope("operator", "aten::linear", module), builder.scope("autograd", "MmBackward0")
    line = builder.source("net.py", 17)

    def add(call, inputs=(), outputs=(), **where):
        builder.add(Op(call, tuple(inputs), tuple(outputs), **where))

    def tensor(number, role=None, values=None, held=0, offset=0):
        return Operand(number, number + 100, offset, Content(128, role, values), held)

    x, turned = (TensorSpec("float32", (4, 4), strides, "cuda") for strides in (None, (1, 4)))
    ids, mask = TensorSpec("int64", (4,), device="cuda"), TensorSpec("bool", (4, 4), device="cuda")
    blocks = TensorSpec("float32", (4, 4, 1), None, "cuda", "sparse_bsr", 2, 1, (2, 2), coalesced=True)
    odd = TensorSpec("complex64", (2,), conjugated=True, negated=True, pinned=True)
    weight = tensor(1, "parameter", FloatSummary(0.5, 2.0, True, True, 0.25, 0.125), KEPT, offset=16)
    indices = tensor(3, None, IntegerSummary(1, 3, 2, 0.5, 0.25, True))
    add(Call("aten::mm", "", (x, turned), (x,)), [tensor(0), weight], [tensor(2)], scope=linear, source=line)
    add(Call("aten::index", "Tensor", (x, (None, ids)), (x,)), [tensor(2, held=3), indices], [tensor(4)])
    fill = Call("aten::masked_fill_", "Scalar", (x, mask, -math.inf), (x,), (0,))
    add(fill, [tensor(4), tensor(5, "buffer", MaskSummary(0.625, True))], [tensor(4, held=HANDED_ON)])
    symbols = {"dtype": "half", "device": "cuda", "layout": "strided", "memory_format": "f", "qscheme": "q"}
    arguments = (
        blocks,
        odd,
        ids,
        7,
        7.0,
        True,
        "mean",
        ((1, 2), ()),
        Complex(1.0, -2.0),
        Unknown("Generator"),
    )
    custom = Call("vendor::op", None, (*arguments, *(Symbol(*pair) for pair in symbols.items())))
    add(custom, [tensor(6), tensor(7), tensor(8, None, SegmentSummary(0.25, 0.5))], phase=Phase.LOADING)
    add(Call("aten::relu", arguments_known=False), scope=node, thread=1, phase=Phase.BACKWARD)
    gradient, state, event, work = (
        tensor(9, "gradient"),
        tensor(10, "optimizer_state"),
        Operand(11),
        Operand(12),
    )
    add(calls.RECORD_EVENT, [], [event])
    add(calls.STREAM_WAIT_EVENT, [event], stream=1)
    summed = collective_call(Collective("all_reduce", 1, 64, 64, reduction="avg"), [x], [x])
    add(summed, [gradient, gradient], [work], stream=1)
    add(calls.WAIT, [work])
    uneven = Collective("all_to_all", 0, 64, 64, None, None, (4, 12), (12, 4), True)
    add(collective_call(uneven, [x], [x]), [gradient, state], [Operand(13)])
    add(collective_call(Collective("broadcast", 0, 64, 64, 1), [x], [x]), [state, state], [Operand(14)])
    add(calls.SYNCHRONIZE_EVENT, [event])
    add(calls.SYNCHRONIZE_STREAM, stream=1)
    for _ in range(3):
        add(calls.SYNCHRONIZE_DEVICE)
        for layer in range(33):
            add(Call("aten::neg_", "", (x,), (x,), (0,)), *[[tensor(20 + layer)]] * 2, phase=Phase.OPTIMIZER)
    program = builder.build()

    index = np.arange(len(program), dtype=np.float64)
    host = HostTimes(index * 10, np.where(index == 4, np.nan, 6.0), index % 4, 2.5)
    kernels = Kernels.of(
        [
            Kernel("gemm", KernelKind.COMPUTE, 0, 0, 5.0, 20.5),
            Kernel("Memcpy HtoD", KernelKind.COPY, 3, 0, 40.0, 1.0),
            Kernel("ncclAllReduce", KernelKind.COMMUNICATION, 7, 1, 80.0, 30.0),
            Kernel("Memset", KernelKind.MEMSET, -1, 0, 120.0, 0.5),
        ]
    )
    timed = Step(program, 1.25, host, kernels, (UnseenWork("pin", 2, 3.5),), 4096, 9, 1.7e15)
    groups = (Group((0, 2), "pair", "nccl"), Group((0, 1, 2, 3), "default_pg", "gloo"))
    ranks = (Rank(0, (timed, Step(program)), groups, kernels.take(np.array([3]))), Rank(2, (timed,), groups))
    switches = {"cudnn_tf32": True, "matmul_precision": "high", "threads": 2}
    environment = Environment(
        *("2.13.0+cu130", "3.11.2", "Linux-x86_64", "node1", ("python", "train.py"), "Xeon", 2),
        *("NVIDIA A100-SXM4-80GB", 80 << 30, switches, 0.25, 0.75),
    )
    return Twin(ranks, "linked_traces", 4, environment, True, (Notice("recorded", "A note."),))
