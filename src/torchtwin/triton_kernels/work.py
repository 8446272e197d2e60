"""The work of one launch, and the integers that it leaves."""

import hashlib
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from torchtwin.ops.triton import UNBOUNDED
from torchtwin.triton_kernels.arithmetic import Array, kind
from torchtwin.triton_kernels.flow import Kernel, Knowledge, Runs, behind, is_sum
from torchtwin.triton_kernels.ir import DOTS, Op
from torchtwin.triton_kernels.products import as_attention, as_gemms, dots_of, summed_products
from torchtwin.triton_kernels.programs import Buffer, Launch, Programs, TooLong
from torchtwin.triton_kernels.traffic import Traffic

_LANES, _TRIPS = 2**22, 256
_MOST_REMEMBERED = 4096
_FREE = "constant make_range splat broadcast expand_dims reshape trans bitcast join split cat"
_INSTRUCTIONS = {
    **dict.fromkeys(_FREE.split(), 0),
    **dict.fromkeys(("exp", "exp2", "log2", "divf", "sqrt", "rsqrt", "scan"), 6),
    **dict.fromkeys(("log", "erf", "sin", "cos", "extern_elementwise", "divsi", "remsi"), 16),
    **dict.fromkeys(("atomic_rmw", "atomic_cas"), 10),
}
"""For one element, on the scale of `ops.elementwise`."""


class Work(NamedTuple):
    """`ops.triton` says what these are."""

    read: dict[int, int]
    written: dict[int, int]
    """Both by the number of the buffer."""
    requested: int = 0
    instructions: int = 0
    flops: int = 0
    uncounted_flops: int = 0
    gemms: tuple[int, ...] = ()
    attention: tuple[int, ...] = ()
    is_derived: bool = False
    steering: tuple[int, ...] = ()
    """The buffers whose values it depends on."""


_remembered: dict[object, Work] = {}


def work_of(kernel: Kernel, launch: Launch) -> Work:
    # What a kernel loads from a tensor that it also writes depends on the order of its programs. The order
    # in which they draw tiles from a counter does not change the work.
    written = {launch.buffer(at).number for at in kernel.written - kernel.counters}
    knowledge = kernel.knowing(
        frozenset(at for at in _with_values(launch) if launch.buffer(at).number not in written)
    )
    steering = _steering_parameters(kernel, knowledge)
    key = (
        kernel,
        knowledge,
        launch.grid,
        *(_key(each, at in steering) for at, each in enumerate(launch.arguments)),
    )
    if key not in _remembered:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        buffers = {launch.buffer(at).number for at in steering}
        try:
            _remembered[key] = _derive(kernel, knowledge, launch)._replace(steering=tuple(buffers - {-1}))
        except TooLong:
            _remembered[key] = at_a_guess(kernel, launch)
    return _remembered[key]


def at_a_guess(kernel: Kernel | None, launch: Launch) -> Work:
    """Each tensor is moved once. Without the kernel's IR, any may be written."""

    def sizes(positions: Iterable[int]) -> dict[int, int]:
        return {each.number: each.nbytes for each in map(launch.buffer, positions)}

    if kernel is None:
        return Work({}, sizes(range(len(launch.arguments))), uncounted_flops=UNBOUNDED)
    read = {at for op in kernel.accesses if op.name != "tt.store" for at in kernel.bases[op]}
    multiplies = kernel.dots or summed_products(kernel)
    return Work(sizes(read), sizes(kernel.written), uncounted_flops=UNBOUNDED if multiplies else 0)


def _with_values(launch: Launch) -> list[int]:
    return [at for at in range(len(launch.arguments)) if launch.buffer(at).values is not None]


@cache
def _steering_parameters(kernel: Kernel, knowledge: Knowledge) -> set[int]:
    """The scalars, and the tensors' values, that decide the work. A seed or a learning rate does not."""
    addresses = [op.operands[0] for op in kernel.accesses if op.operands[0] not in knowledge.unknown]
    masks = [factor for op in kernel.accesses for factor in knowledge.factors(op.mask)]
    needed = behind([*addresses, *masks, *knowledge.conditions])
    loaded = {at for op in kernel.accesses if not needed.isdisjoint(op.results) for at in kernel.bases[op]}
    return loaded | {
        at for at, each in enumerate(kernel.parameters) if each in needed and not each.is_pointer
    }


def _key(argument: Buffer | float, steers: bool) -> object:
    if not isinstance(argument, Buffer):
        return argument if steers else None
    digest = hashlib.sha1(argument.values.data).digest() if steers and argument.values is not None else None
    return argument.number, argument.nbytes, digest


def _derive(kernel: Kernel, knowledge: Knowledge, launch: Launch) -> Work:
    programs = Programs(kernel, knowledge, launch, lanes=_LANES, most_trips=_TRIPS)
    programs.run()
    executions = programs.executions
    traffic = Traffic(kernel, knowledge, launch, executions)
    dots = dots_of(kernel, executions, traffic)
    flops = dict.fromkeys(Runs, 0.0)
    for dot in dots:
        flops[knowledge.runs[dot.op.block]] += dot.flops
    for op in summed_products(kernel):
        flops[knowledge.runs[op.block]] += 2 * executions[op.block] * op.results[0].numel
    sure = [dot for dot in dots if knowledge.runs[dot.op.block] is Runs.EXACTLY]
    attention = as_attention(kernel, sure, executions)
    addressing = behind([each for op in kernel.accesses for each in (op.operands[0], op.mask) if each])
    instructions = sum(
        executions[op.block]
        * _INSTRUCTIONS.get(kind(op), 1)
        * max(each.numel for each in op.operands + op.results)
        for op in kernel.ops
        if op.results and op.results[0].op and op.results[0] not in addressing and op.name not in DOTS
    )
    return Work(
        traffic.read,
        traffic.written,
        round(sum(map(traffic.requested, kernel.accesses))),
        round(instructions),
        round(flops[Runs.EXACTLY]),
        UNBOUNDED if flops[Runs.UNKNOWN] else round(flops[Runs.AT_MOST]),
        () if attention else tuple(as_gemms(sure)),
        tuple(attention),
        not any(runs is Runs.UNKNOWN and executions[block] for block, runs in knowledge.runs.items()),
    )


def write_integers(kernel: Kernel, launch: Launch) -> set[int]:
    """Really write the integer tensors that follow from known values, such as the offsets of each expert's tokens.

    Returns the numbers of those buffers.
    """
    known = {
        at for at in _with_values(launch) if at not in kernel.written or kernel.parameters[at].dtype[0] == "i"
    }
    while True:
        knowledge = kernel.knowing(frozenset(known))
        stores = {op for op in kernel.accesses if op.name != "tt.load"}
        lost = {
            op for op in stores if not _can_write(kernel, knowledge, op) or kernel.bases[op][0] not in known
        }
        spoilt = {launch.buffer(at).number for op in lost for at in kernel.bases[op]}
        if (kept := {at for at in known if launch.buffer(at).number not in spoilt}) == known:
            break
        known = kept
    if not (stores := stores - lost):
        return set()
    operands = [each for op in stores for each in op.operands]
    programs = Programs(kernel, knowledge, launch, wholes=operands, lanes=_LANES * 4, writing=True)

    def observe(op: Op, weights: Array) -> None:
        if op in stores and not programs.needs(op):
            programs.write(op, weights)

    try:
        programs.run(observe)
    except Exception:  # too long, or nothing that we can compute
        return set()
    return {launch.buffer(kernel.bases[op][0]).number for op in stores}


def _can_write(kernel: Kernel, knowledge: Knowledge, op: Op) -> bool:
    is_plain = (op.name == "tt.store" or is_sum(op)) and len(kernel.bases[op]) == 1
    return is_plain and knowledge.runs[op.block] is Runs.EXACTLY and knowledge.unknown.isdisjoint(op.operands)
