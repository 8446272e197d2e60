"""The kernels that Megatron fuses by hand: mask and softmax, bias and activation, bias, dropout and residual.

A compiler would go further, and also fuse norms, softmax and the dropout after it.
"""

from collections import Counter
from collections.abc import Hashable
from itertools import groupby

from torchtwin.planning.blocks import Buffer, Line
from torchtwin.twin.calls import Call, TensorSpec
from torchtwin.twin.operators.arguments import stem
from torchtwin.twin.operators.families import Family, family

_POINTWISE = (Family.ELEMENTWISE, Family.COPY, Family.FILL)


def fuse(*passes: list[Line]) -> list[list[Line]]:
    """The passes of one piece, with each run of pointwise ops as one kernel that stores only what is needed."""
    uses = Counter(_key(buffer) for lines in passes for line in lines for buffer in line.buffers)
    fused: list[list[Line]] = []
    for lines in passes:
        following = [*(family(line.call) for line in lines[1:]), None]
        unmasked = [
            line
            for line, kind in zip(lines, following, strict=False)
            if not (kind is Family.SOFTMAX and line.call.base_name == "masked_fill_")
        ]
        fused.append([])
        for (pointwise, _), group in groupby(unmasked, lambda line: (_is_pointwise(line), line.phase)):
            run = list(group)
            fused[-1] += [_one_kernel(run, uses)] if pointwise and len(run) > 1 else run
    return fused


def _is_pointwise(line: Line) -> bool:
    return family(line.call) in _POINTWISE and all(spec.device != "cpu" for spec in line.call.output_tensors)


def _key(buffer: Buffer) -> Hashable:
    return buffer.name, buffer.depth


def _one_kernel(run: list[Line], uses: Counter[Hashable]) -> Line:
    inside = Counter(_key(buffer) for line in run for buffer in line.buffers)
    read: dict[Hashable, tuple[TensorSpec, Buffer]] = {}
    written: dict[Hashable, tuple[TensorSpec, Buffer]] = {}
    for call, buffers, _ in run:
        inputs = call.input_tensors
        for spec, buffer in zip(inputs, buffers, strict=False):
            if _key(buffer) not in written:
                # Several views of one buffer are each a part of it.
                read[_key(buffer), spec] = spec, buffer
        for spec, buffer in zip(call.output_tensors, buffers[len(inputs) :], strict=True):
            written[_key(buffer)] = spec, buffer
    stored = [
        (spec, buffer)
        for key, (spec, buffer) in written.items()
        if uses[key] > inside[key]
        or inside[key] == 1
        or not (isinstance(buffer.name, tuple) and buffer.name[0] == "local")
    ]
    name = "_".join(dict.fromkeys(stem(line.call).strip("_") for line in run))
    args, outputs = (tuple(spec for spec, _ in side) for side in (read.values(), stored))
    call = Call(f"triton_poi_fused_{name}", "", args, outputs)
    return Line(call, tuple(buffer._replace(held=0) for _, buffer in (*read.values(), *stored)), run[0].phase)
