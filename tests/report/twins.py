"""Small twins with known times."""

import numpy as np

from torchtwin.ops import Call, tensor_spec
from torchtwin.twin import Content, HostTimes, Op, Operand, ProgramBuilder, Rank, Step, Twin, file

LAYERS = [("aten::mm", "Net.first", 40), ("aten::add", "Net.first", 10), ("aten::mm", "Net.second", 50)]


def twin_file(path, ops=LAYERS, *, side=64, timed=True, ranks=1, label=None):
    """`ops` are an operator, a module and milliseconds each, back to back. Rank n starts n × 10 ms late."""
    builder, spec = ProgramBuilder(), tensor_spec("float32", (side, side))
    for number, (name, module, _) in enumerate(ops):
        scope, parts = builder.scope("label", label) if label else -1, module.split(".")
        for depth in range(len(parts)):
            scope = builder.scope("module", ".".join(parts[: depth + 1]), scope)
        taken, given = (Operand(n, n, content=Content(spec.nbytes)) for n in (number, number + 1))
        builder.add(Op(Call(name, None, (spec, spec), (spec,)), (taken, taken), (given,), scope))
    program, times = builder.build(), np.array([ms * 1000.0 for _, _, ms in ops])
    host = HostTimes(np.cumsum(times) - times, times, times * 0)
    steps = [
        Step(program, float(times.sum()) / 1000, host, start_us=n * 1e4) if timed else Step(program)
        for n in range(ranks)
    ]
    held = tuple(Rank(number, (step,)) for number, step in enumerate(steps))
    file.save(Twin(held, "capture" if timed else "execution_trace", ranks), path)
    return path
