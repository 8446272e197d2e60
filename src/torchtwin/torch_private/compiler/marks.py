"""Making the code that Inductor generates say what it runs.

Its Python wrapper allocates and launches out of the dispatcher's sight. Lines of ours in it name the place of
each call, and show allocations and kernels as operators whenever a dispatch mode is there to see them.
"""

import itertools
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from types import FrameType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchtwin.ops import Loop
from torchtwin.patches import Function, Patches, Undo
from torchtwin.torch_private.compiler.loops import buffers_in, loop_of, sizes_in
from torchtwin.torch_private.modes import mode_count

_C: Any = torch._C
_NAME = "torchtwin_marks"
KERNEL_NAME = "torchtwin::generated_kernel"
_library = torch.library.Library("torchtwin", "FRAGMENT")
_library.define("generated_kernel(Tensor[] inputs, Tensor(a!)[] outputs, int launch) -> ()")
_library.impl("generated_kernel", lambda inputs, outputs, launch: None, "CompositeExplicitAutograd")
_library.impl("generated_kernel", torch.library.fallthrough_kernel, "Autograd")
KERNEL = torch.ops.torchtwin.generated_kernel.default
"""It does nothing itself, and follows the kernel that it tells of."""
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_graphs, _allocations = itertools.count(), list[str]()


class Origin(NamedTuple):
    modules: tuple[tuple[str, str], ...] = ()
    """Outermost first: the path from a variable of the compiled frame, and the class."""
    lines: tuple[tuple[str, int], ...] = ()
    """The stack that was traced, innermost last."""


@dataclass(eq=False)
class Kernel:
    bodies: list[tuple[int, Any]]
    buffers: dict[str, int]
    """Operands come first. The others never leave the kernel."""
    symbols: list[Any]
    template: Any = None
    """The node of the graph that it stands for, if it is one."""


@dataclass(eq=False)
class Launch:
    kernel: Kernel
    sizes: tuple[int, ...]

    @cached_property
    def loops(self) -> tuple[Loop, ...]:
        from sympy import sympify

        kernel = self.kernel
        sizes = dict(zip(kernel.symbols, map(sympify, self.sizes), strict=True))
        return tuple(loop_of(body, at, kernel.buffers.__getitem__, sizes) for at, body in kernel.bodies)


LAUNCHES: list[Launch] = []
"""By the last argument of `KERNEL`."""


@dataclass(eq=False)
class Marks:
    """Those of one graph."""

    are_written: ClassVar[bool] = False
    number: int = field(default_factory=lambda: next(_graphs))
    origins: list[Origin] = field(default_factory=lambda: [Origin()])
    at: int = 0
    kernels: list[Kernel] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)
    waiting: list[Any] = field(default_factory=list)
    """While code is generated, the scheduler's nodes that are in no kernel yet."""
    _launches: dict[tuple[int, tuple[int, ...]], int] = field(default_factory=dict)
    _event: Any = None

    def begin(self) -> None:
        if _C._autograd._profiler_enabled():
            self._event = _C._profiler._RecordFunctionFast(KERNEL_NAME)
            self._event.__enter__()

    def end(self, kernel: int, inputs: list[Tensor], outputs: list[Tensor], sizes: tuple[int, ...]) -> None:
        if self._event is not None:
            self._event.__exit__(None, None, None)
            self._event = None
        if mode_count():
            if (kernel, sizes) not in self._launches:
                self._launches[kernel, sizes] = len(LAUNCHES)
                LAUNCHES.append(Launch(self.kernels[kernel], sizes))
            KERNEL(inputs, outputs, self._launches[kernel, sizes])


def marks_in(frame: FrameType) -> Marks | None:
    """If the frame is of a wrapper."""
    return frame.f_globals.get(_NAME)


def in_cuda_graph(frame: FrameType) -> bool:
    return frame.f_code is _graphed.__code__


def mark_compiled_code() -> Undo:
    patches = Patches()
    if not Marks.are_written:
        patches.set(Marks, "are_written", True)
        if "torch._inductor.compile_fx" in sys.modules:
            torch._dynamo.reset_code_caches()  # What is compiled already has none.
        patches.when_imported("torch._inductor.compile_fx", partial(_mark, patches))
    return patches.close


def _mark(patches: Patches, compile_fx: Any) -> None:
    from torch._functorch import config as autograd_config
    from torch._inductor import config
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.graph import GraphLowering
    from torch._inductor.scheduler import Scheduler

    # A cached graph has no marks, and a marked one is of no use to the user's own runs. Kernels stay cached.
    for owner, names in (
        (config, ("fx_graph_cache", "fx_graph_remote_cache")),
        (autograd_config, ("enable_autograd_cache", "enable_remote_autograd_cache")),
    ):
        for name in names:
            patches.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, False)
    patches.wrap(Scheduler, "enter_context", _noting_nodes)
    patches.wrap(Scheduler, "codegen_extern_call", _marking_extern)
    patches.wrap(PythonWrapperCodegen, "generate_kernel_call", _marking_kernel)
    patches.wrap(GraphLowering, "compile_to_module", _binding)
    patches.wrap(compile_fx, "cudagraphify", _opening_graphs)


def _marks() -> Marks | None:
    """Of the graph that is being compiled, unless its wrapper is C++."""
    from torch._inductor.virtualized import V

    graph: Any = V.graph
    if graph.cpp_wrapper or graph.aot_mode or getattr(graph, "fx_wrapper", False):
        return None
    while getattr(graph, "parent", None):
        graph = graph.parent
    if _NAME not in vars(graph):
        vars(graph)[_NAME] = Marks()
    marks: Marks = vars(graph)[_NAME]
    return marks


def _write(line: str) -> None:
    from torch._inductor.virtualized import V

    V.graph.wrapper_code.writeline(line)


def write_call(function: Function, arguments: Sequence[str]) -> None:
    """Have the wrapper call a function of ours."""
    marks = _marks()
    assert marks is not None
    _write(f"{_NAME}.functions[{len(marks.functions)}]({', '.join(arguments)})")
    marks.functions.append(function)


def _noting_nodes(enter: Function) -> Function:
    def entered(scheduler: Any, node: Any) -> None:
        if (marks := _marks()) and not node.is_extern():
            marks.waiting += [(node, each) for each in node.get_nodes() if hasattr(each, "_body")]
        enter(scheduler, node)

    return entered


def _marking_extern(generate: Function) -> Function:
    def generated(scheduler: Any, node: Any) -> None:
        if marks := _marks():
            _mark_origin(marks, node.get_nodes())
        generate(scheduler, node)

    return generated


def _marking_kernel(generate: Function) -> Function:
    def generated(wrapper: Any, name: str, call_args: Sequence[Any], **options: Any) -> None:
        mark_kernel(call_args, partial(generate, wrapper, name, call_args, **options))

    return generated


def mark_kernel(call_args: Sequence[Any], write_launch: Callable[[], None]) -> None:
    """Write a kernel's call between marks. It holds the nodes that have been generated since the last."""
    from torch._inductor.virtualized import V

    graph: Any = V.graph
    scheduler, wrapper, marks = graph.scheduler, graph.wrapper_code, _marks()
    argument_for = _arguments(call_args, wrapper.reuses, scheduler.mutation_real_name)

    def is_inside(fused: Any, node: Any) -> bool:
        if fused.is_foreach():  # It is cut into as many kernels as its arguments need.
            return any(map(argument_for, fused_with(fused, node).get_buffer_names()))
        return fused is scheduler.current_node or node.get_name() in scheduler.completed_operations

    def fused_with(foreach: Any, node: Any) -> Any:
        return next(each for each in foreach.snodes if node in each.get_nodes())

    nodes = [pair for pair in marks.waiting if is_inside(*pair)] if marks else []
    if not marks or not nodes:
        return write_launch()
    marks.waiting = [pair for pair in marks.waiting if pair not in nodes]
    kernel, inputs, outputs = _kernel_of(nodes, argument_for, call_args)
    precomputed = graph.sizevars.inv_precomputed_replacements
    sizes = "".join(f"{wrapper.codegen_python_sizevar(precomputed.get(s, s))}, " for s in kernel.symbols)
    _mark_origin(marks, [node for _, node in nodes])
    _write(f"{_NAME}.begin()")
    write_launch()
    _write(f"{_NAME}.end({len(marks.kernels)}, [{', '.join(inputs)}], [{', '.join(outputs)}], ({sizes}))")
    return marks.kernels.append(kernel)


def _arguments(
    call_args: Sequence[Any], reuses: dict[str, str], mutated: dict[str, str]
) -> Callable[[str], str | None]:
    """For a buffer's name, the variable that holds it. One that is updated in place takes its successor's."""
    found: dict[str, str] = {}
    for argument in (each.removesuffix(".item()") for each in call_args if isinstance(each, str)):
        name: str | None = argument
        while name is not None:
            found.setdefault(name, argument)
            name = reuses.get(name)
    return lambda name: found.get(mutated.get(name, name)) or found.get(name)


def _kernel_of(
    nodes: list[tuple[Any, Any]], argument_for: Callable[[str], str | None], call_args: Sequence[Any]
) -> tuple[Kernel, list[str], list[str]]:
    from torch._inductor.virtualized import V

    order = {fused: at for at, fused in enumerate(dict.fromkeys(fused for fused, _ in nodes))}
    bodies = [(order[fused], node._body) for fused, node in nodes if not node.is_template()]
    touched = [pair for _, body in bodies for pair in buffers_in(body)]
    template = next((node for _, node in nodes if node.is_template()), None)
    if template is not None:
        touched += [(name, True) for name in template.get_buffer_names()]
        touched += [(name, False) for name in call_args if V.graph.try_get_buffer(str(name)) is not None]
    outputs = list(dict.fromkeys(filter(None, (argument_for(name) for name, writes in touched if writes))))
    used = dict.fromkeys(filter(None, (argument_for(name) for name, _ in touched)))
    inputs = [name for name in used if name not in outputs]
    numbers = {name: at for at, name in enumerate(inputs + outputs)}
    buffers = {name: numbers.setdefault(argument_for(name) or name, len(numbers)) for name, _ in touched}
    symbols = sorted({symbol for _, body in bodies for symbol in sizes_in(body)}, key=str)
    return Kernel(bodies, buffers, symbols, template and _graph_node(template)), inputs, outputs


def _graph_node(node: Any) -> Any:
    return node.node.get_origin_node() or max(node.node.origins, default=None)


def _mark_origin(marks: Marks, nodes: Iterable[Any]) -> None:
    """A fused kernel is put where its last reduction comes from, or else its last result."""
    ordered = sorted(nodes, key=lambda node: node.is_reduction())
    candidates = (
        each for node in reversed(ordered) for each in (_graph_node(node), *node.node.origins) if each
    )
    meta: Any = next((each.meta for each in candidates if each.meta.get("stack_trace")), {})
    stack = meta.get("nn_module_stack") or meta.get("fwd_nn_module_stack") or {}
    origin = Origin(
        tuple((str(path), getattr(kind, "__name__", str(kind))) for path, kind in stack.values()),
        tuple((file, int(line)) for file, line in _FRAME.findall(meta.get("stack_trace", ""))),
    )
    # The comment keeps graphs that differ only in their kernels from sharing one module.
    _write(f"{_NAME}.at = {len(marks.origins)}  # {marks.number}")
    marks.origins.append(origin)


_ALLOCATORS: dict[str, dict[str, Any]] = {
    "empty_strided_cpu": {"device": "cpu"},
    "empty_strided_cpu_pinned": {"device": "cpu", "pin_memory": True},
    "empty_strided_cuda": {"device": "cuda"},
}


def _binding(compile_to_module: Function) -> Function:
    def compiled(graph: Any) -> Any:
        module = compile_to_module(graph)
        if (marks := vars(graph).get(_NAME)) is not None:
            names = module.__dict__
            names[_NAME] = marks
            for name, place in _ALLOCATORS.items():
                names[name] = partial(_allocate, names.get(name), place)
        return module

    return compiled


def is_allocating() -> bool:
    """Whether the operator that is running stands for a wrapper's allocation, which no profile shows."""
    return bool(_allocations)


def _allocate(
    unseen: Any, place: dict[str, Any], size: Sequence[int], stride: Sequence[int], dtype: Any
) -> Any:
    if not mode_count():
        return unseen(size, stride, dtype)
    _allocations.append(place["device"])
    try:
        return torch.empty_strided(size, stride, dtype=dtype, **place)
    finally:
        _allocations.pop()


def _opening_graphs(cudagraphify: Function) -> Function:
    return lambda run, *args, **kwargs: as_cuda_graph(run, cudagraphify(run, *args, **kwargs))


def as_cuda_graph(run: Function, replay: Function) -> Function:
    """A replay shows nothing, so the graph's code runs in its place while it is watched."""
    return partial(_graphed, run, replay)


def _graphed(run: Function, replay: Function, inputs: list[Any]) -> Any:
    return (run if mode_count() else replay)(inputs)
