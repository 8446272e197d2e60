"""From a twin's step to what it costs on a GPU."""

from dataclasses import replace

import numpy as np

from torchtwin.errors import Notice, TorchtwinError
from torchtwin.estimator import host
from torchtwin.estimator.kernels.demand import GAP_US
from torchtwin.estimator.lost_kernels import with_lost_kernels
from torchtwin.estimator.priced_step import PricedStep, unfused_attention
from torchtwin.estimator.recreation import SelfCheck, recreate
from torchtwin.estimator.scaling import modelled_us, scaled_step
from torchtwin.estimator.simulator import Action, Schedule, simulate_alone
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.ops import (
    IDLE_FAMILIES,
    RECORD_EVENT,
    STREAM_WAIT_EVENT,
    SYNCHRONIZE_DEVICE,
    SYNCHRONIZE_EVENT,
    SYNCHRONIZE_STREAM,
    WAIT,
    Call,
    Family,
    makes_host_wait,
)
from torchtwin.ops.sdpa import CUDNN_FIRST, USUAL_ORDER, Backend
from torchtwin.twin import NONE, Ints, Mask, Phase, Program, Rank, Step, Twin, passes
from torchtwin.twin.guessed_memory import why_memory_is_unknown
from torchtwin.twin.passes.rewriting import working_family

_ACTIONS = {
    RECORD_EVENT.name: Action.RECORD_EVENT,
    STREAM_WAIT_EVENT.name: Action.STREAM_WAITS_FOR_EVENT,
    SYNCHRONIZE_EVENT.name: Action.HOST_WAITS_FOR_EVENT,
    SYNCHRONIZE_STREAM.name: Action.HOST_WAITS_FOR_STREAM,
    SYNCHRONIZE_DEVICE.name: Action.HOST_WAITS_FOR_DEVICE,
}
_BEFORE_AMPERE: tuple[Backend, ...] = ("efficient", "math")
_ORDERS = {
    **dict.fromkeys(("gh100", "gb100"), CUDNN_FIRST),
    **dict.fromkeys(("gp100", "gp104", "gv100", "tu10x"), _BEFORE_AMPERE),
}
_WAITED_SHARE = 0.05
"""A step that waits longer for its batches says nothing of how fast its host is."""
_NOTABLY = 1.05
_ANY_GPU = "a100-sxm4-80gb"  # for its host's time, where the recording's GPU is not known
_LAUNCHES_NOTHING = IDLE_FAMILIES | {Family.COMMUNICATION}


def for_cuda(twin: Twin, step: Step) -> Twin:
    """One step as any GPU would run it, as a twin of its own whose notes say what was changed."""
    groups = next((rank.groups for rank in twin.ranks if step in rank.steps), ())
    alone = replace(twin, ranks=(Rank(0, (step,), groups),), notes=())
    if twin.origin == "op_list":
        return passes.restore_unlisted(alone)
    if len(step.kernels):
        return _with_lost_kernels(alone) if step.traced and not step.traced.is_complete else alone
    alone = passes.with_autocast(alone)
    alone = alone.map_steps(lambda each: replace(each, program=passes.with_plain_lookups(each.program)))
    return passes.fuse_compiled(passes.port_to_cuda(alone) if _device(step.program) == "cpu" else alone)


def price(twin: Twin, gpu: Gpu, host_us: float | None = None, networked: bool = False) -> PricedStep:
    """`twin` is what `for_cuda` gave. `host_us` replaces the target's figure and the twin's own host times.

    Collectives do nothing unless it is `networked`.
    """
    program = twin.ranks[0].steps[0].program
    transfers = program.of_each_op(_transfer_action) if networked else np.zeros(len(program), np.int64)
    priced = _issued(twin, gpu, host_us, transfers >= Action.TRANSFER)
    priced = _with_transfers(priced, transfers) if networked else priced
    # A rank that only communicates needs no shapes.
    needs_shapes = bool(priced.on_gpu.any()) or not (transfers >= Action.TRANSFER).any()
    priced = _with_kernels(twin, priced, host_us, needs_shapes)
    if doubt := why_memory_is_unknown(twin, priced.step):
        priced = replace(priced, memory_doubt=doubt, warnings=[*priced.warnings, doubt])
    if any(unfused_attention(call) for call, _ in priced.step.program.counted_calls()):
        priced.warnings.append(
            Notice(
                "math-attention",
                f"On {gpu.name}, PyTorch would run some attention on its math backend, which is slow and stores the "
                "scores. It is priced so. The usual cause is enable_gqa=True with a mask: repeat the heads instead.",
            )
        )
    if networked and priced.unexplained_us.any():
        priced.warnings.append(
            Notice(
                "unexplained-communication",
                "Some communication kernels belong to no collective that the trace describes. They keep their "
                "recorded times, whatever the network.",
            )
        )
    return priced


def self_check(twin: Twin) -> SelfCheck:
    """`twin` is what `for_cuda` gave. Its step is laid out as for any target, and run with its own kernel times."""
    step = twin.ranks[0].steps[0]
    step_ms = twin.recorded_ms(step) if twin.origin != "chakra" else None  # whose ops we lay end to end
    if not len(step.kernels) or not step_ms:
        return SelfCheck()
    issued = _as_recorded(twin)
    step_us = simulate_alone(recreate(twin, issued.schedule, keep_pace=True).schedule).step_us
    return SelfCheck.of(step_ms, max(step_us, issued.workers_us) / 1000)


def _as_recorded(twin: Twin) -> PricedStep:
    gpu = catalog.gpu(catalog.board_called(twin.environment.device_name) or _ANY_GPU)
    return _issued(twin, gpu, None, np.zeros(len(twin.ranks[0].steps[0].program), bool))


def _with_lost_kernels(twin: Twin) -> Twin:
    issued = _as_recorded(twin)
    lost = [op for op, _ in issued.step.traced.lost] if issued.step.traced else []
    priceable = np.isin(issued.op, lost) & bool(catalog.board_called(twin.environment.device_name))
    lowered = issued.lowered(issued.gpu, np.where(priceable, issued.item, NONE), as_recorded=True)
    return with_lost_kernels(twin, modelled_us(lowered))


def _issued(twin: Twin, gpu: Gpu, host_us: float | None, transfers: Mask) -> PricedStep:
    """All but its kernels."""
    device = _device(twin.ranks[0].steps[0].program)
    on_cpu = device == "cpu" and not len(twin.ranks[0].steps[0].kernels)
    step = _with_attention_of(twin, gpu, on_cpu).ranks[0].steps[0]
    program, table = step.program, step.program.table
    if on_cpu:
        # Loading would stay on the host, and so would an optimizer's step counters.
        phase = table.column("phase")
        stays = (phase == Phase.LOADING) | ((phase == Phase.OPTIMIZER) & program.of_each_op(_is_scalar))
    else:
        stays = program.of_each_op(lambda call: _device_of(call) == "cpu")
    action = program.of_each_op(_action).astype(np.int64)
    works = program.of_each_op(lambda call: working_family(call) not in _LAUNCHES_NOTHING)
    on_gpu, is_op_list = works & ~stays, twin.origin == "op_list"
    action = np.where(stays, Action.NONE, np.maximum(action, on_gpu))
    # Starting a collective takes the host one plain operator's time, however much Python surrounds its kernels.
    starting = min(gpu.tuning.host_us / host_us, 1.0) if host_us else 1.0
    launches, work_us = (
        host.launch_counts(program, on_gpu) + starting * transfers,
        host.host_work_us(step, works & stays),
    )
    in_graph, launches_graph = host.graph_runs(program)
    launches, work_us = np.where(in_graph, launches_graph, launches), work_us * ~in_graph
    if transfers.any() and not on_gpu.any() and not len(step.kernels) and step.host is None:
        host_us = host_us or 0.0  # It is a benchmark of the network alone.
    stalls = host.stalls_us(step, work_us)
    times = stalls + host.with_recorded_gaps(
        step, launches, work_us, action > Action.LAUNCH, gpu.tuning.host_us, on_cpu
    )
    times = np.where(in_graph & ~launches_graph, stalls, times)
    loading_us = host.loading_us(step, times, stalls)
    if host_us is not None:
        loading_us *= step.loading is not None  # A trace's stalls may be the profiler's.
        times = launches * host_us + np.maximum(work_us, loading_us)
    # An op that records an event or waits for one has it as its only operand.
    event = np.append(table.column("tensor"), NONE)[table.bounds[:-1]]
    return PricedStep(
        step=step,
        gpu=gpu,
        device=device,
        tf32=twin.tf32(step),
        on_gpu=on_gpu,
        op=np.arange(len(table)),
        item=np.where(on_gpu, table.column("call"), NONE),
        scale=np.ones(len(table)),
        schedule=Schedule(
            action, table.column("stream"), event, times, np.zeros(len(table)), drains=is_op_list
        ),
        gap_us=gpu.tuning.op_list_gap_us if is_op_list else GAP_US,
        loading_us=loading_us,
        notes=twin.notes,
    )


def _with_attention_of(twin: Twin, gpu: Gpu, on_cpu: bool) -> Twin:
    """A trace may be of an older PyTorch, and a twin that no PyTorch made names the kernels that it means."""
    order, environment = _ORDERS.get(gpu.spec.chip, USUAL_ORDER), twin.environment
    if not on_cpu and (twin.origin not in ("capture", "fake") or environment.torch_version is None):
        return twin
    board = catalog.board_called(environment.device_name) if twin.origin == "capture" and not on_cpu else None
    if board and _ORDERS.get(catalog.boards()[board].chip, USUAL_ORDER) == order:
        return twin
    return passes.choose_attention(twin, order)


def _with_kernels(twin: Twin, priced: PricedStep, host_us: float | None, needs_shapes: bool) -> PricedStep:
    step, gpu, recorded_on = priced.step, priced.gpu, twin.environment.device_name
    shapeless = not any(call.input_tensors for call in step.program.calls)
    if not len(step.kernels):
        if shapeless and needs_shapes:
            raise TorchtwinError(
                "the input has neither tensor shapes nor kernel times, so there is nothing to estimate from. "
                "Record it with `torchtwin capture`, or profile with record_shapes=True."
            )
        return priced.lowered(gpu, priced.item)
    recreation = recreate(twin, priced.schedule, keep_pace=host_us is None)
    untraced_ms = float(priced.schedule.host_us.sum()) / 1000
    paced_ms = float(recreation.schedule.host_us.sum()) / 1000
    if step.traced and paced_ms > untraced_ms:
        priced = replace(priced, unprofiled_share=untraced_ms / paced_ms)
    if step.traced and paced_ms > max(untraced_ms, step.kernels.busy_us / 1000) * _NOTABLY:
        priced.warnings.append(
            Notice(
                "recorded-host-pace",
                f"The host keeps its recorded pace of {paced_ms:,.1f} ms a step. Without the profiler's overhead and "
                f"stalls inside operators, it may need only {untraced_ms:,.1f} ms. --host-us sets its pace.",
            )
        )
    if source := catalog.board_called(recorded_on):
        # A trace's step was slowed by the profiler, and that of one rank among several includes its waits.
        is_plain = twin.origin == "capture" and twin.world_size == 1 and host_us is None
        is_plain &= not step.loading or step.loading.waited_us < _WAITED_SHARE * 1000 * (step.step_ms or 0)
        return scaled_step(
            priced, recreation, catalog.gpu(source), source, step.step_ms if is_plain else None
        )
    how = (
        ", and there are no shapes. Their times are kept"
        if shapeless
        else ". Operators with a model were priced from their shapes, and other kernels keep their times"
    )
    priced.warnings.append(
        Notice(
            "unknown-source-gpu",
            f"The kernels were timed on {recorded_on or 'a GPU that is not named'}, which is not a known "
            f"target{how} as if they had run on {gpu.name}.",
        )
    )
    return scaled_step(priced, recreation, None, recorded_on or "unknown")


def _with_transfers(priced: PricedStep, transfers: Ints) -> PricedStep:
    old, table = priced.schedule, priced.step.program.table
    handle = np.append(table.column("tensor"), NONE)[table.bounds[1:] - 1]
    action = np.where(transfers, transfers, old.action)
    event = np.where(transfers >= Action.TRANSFER, handle, old.event)
    return replace(priced, schedule=replace(old, action=action, event=event), gap_us=GAP_US)


def _device(program: Program) -> str:
    return next((name for name in map(_device_of, program.calls) if name not in ("cpu", "meta", "")), "cpu")


def _device_of(call: Call) -> str:
    """Empty where the call does not say."""
    found = (call.symbol("device") or "") if call.name.endswith(("copy", "::to")) else ""
    if found not in ("", "cpu"):
        return found
    for spec in call.output_tensors + call.input_tensors:
        found = spec.device
        if found != "cpu":
            break
    return found


def _is_scalar(call: Call) -> bool:
    return not any(
        spec.shape for each in call.runs_as or (call,) for spec in each.input_tensors + each.output_tensors
    )


def _action(call: Call) -> Action:
    for made in call.runs_as[:1]:
        return Action.HOST_WAITS_FOR_STREAM if makes_host_wait(made) else _ACTIONS.get(made.name, Action.NONE)
    return Action.NONE


def _transfer_action(call: Call) -> Action:
    if (collective := call.collective) is None:
        return Action.STREAM_WAITS_FOR_EVENT if call.name == WAIT.name else Action.NONE
    if collective.kind == "barrier":
        return Action.HOST_WAITS_FOR_TRANSFER
    return Action.STREAM_WAITS_FOR_TRANSFER if collective.blocking else Action.TRANSFER
