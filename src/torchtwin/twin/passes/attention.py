"""Giving each attention the backend that PyTorch would choose on a GPU, which need not be the recorded one."""

import numpy as np

from torchtwin.ops import Attention, Call, geometry
from torchtwin.ops.sdpa import Backend, BackendSetting, backend_for, release_of
from torchtwin.twin.model import Step, Twin
from torchtwin.twin.passes.rewriting import Editor


def choose_attention(twin: Twin, order: tuple[Backend, ...]) -> Twin:
    """`order` has the backends that the GPU can run, as PyTorch ranks them. One that none takes stays as it is."""
    release = release_of(twin.environment.torch_version)

    def chosen(step: Step) -> Step:
        program, editor = step.program, Editor(step)
        shapes = [_shape_of(call) for call in program.calls]
        numbers, scopes = program.table.column("call"), program.table.column("scope")
        ops = np.flatnonzero(
            np.isin(numbers, [number for number, shape in enumerate(shapes) if shape])
        ).tolist()
        sites = {op: shape for op in ops if (shape := shapes[numbers[op]])}
        # Only the forward op has the label. The backward one follows it, and is known by its shape.
        settings = {
            shape: setting
            for op, shape in sites.items()
            for scope in program.scope_chain(int(scopes[op]))
            if (setting := BackendSetting.from_label(scope.name))
        }
        for op, shape in sites.items():
            allowed = settings.get(shape._replace(backward=False), BackendSetting()).order(order)
            if backend := backend_for(shape, allowed, release):
                editor.replace(op, *editor.call(op).runs_as, backend=backend)
        return editor.step()

    return twin.map_steps(chosen)


def _shape_of(call: Call) -> Attention | None:
    for made in call.runs_as[:1]:
        if "scaled_dot_product" in made.name and not made.name.endswith("_math"):
            return shape if isinstance(shape := geometry(made), Attention) else None
    return None
