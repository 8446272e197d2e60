"""One rank's step as a GPU would run it: what each op launches, where, and what it costs the host."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from torchtwin.estimator.attention_backends import AttentionChoice, attention_choice
from torchtwin.estimator.kernels.lowering import Tf32
from torchtwin.estimator.rewrites.draft import Draft
from torchtwin.estimator.rewrites.from_cpu import port_to_cuda
from torchtwin.estimator.rewrites.fusion import fuse_compiled
from torchtwin.estimator.rewrites.unlisted import restore_unlisted
from torchtwin.estimator.timeline import Action, Schedule
from torchtwin.estimator.waits import makes_host_wait
from torchtwin.twin import calls
from torchtwin.twin.calls import Call, tensors_in
from torchtwin.twin.columns import Floats, Ints
from torchtwin.twin.model import Step, Twin
from torchtwin.twin.operators.arguments import symbol
from torchtwin.twin.operators.families import IDLE_FAMILIES, Family
from torchtwin.twin.operators.work import moved_bytes
from torchtwin.twin.program import NONE, Phase

MULTIPLYING_FAMILIES = (Family.GEMM, Family.CONVOLUTION, Family.ATTENTION)

# As shares of the host's time for an operator: where only the launch is added to the script's recorded
# time, and where autograd calls it with no Python.
LAUNCH_SHARE = 0.35
_BACKWARD_SHARE = 0.6
_LISTED_SHARE = 0.05  # For each tensor of a foreach operator, which is gathered in Python and checked.
_HOST_BYTES_PER_US = 8000.0
_COLD_CACHES_US = 200.0

_ACTIONS = {
    calls.RECORD_EVENT.name: Action.RECORD_EVENT,
    calls.STREAM_WAIT_EVENT.name: Action.STREAM_WAITS_FOR_EVENT,
    calls.SYNCHRONIZE_EVENT.name: Action.HOST_WAITS_FOR_EVENT,
    calls.SYNCHRONIZE_STREAM.name: Action.HOST_WAITS_FOR_STREAM,
    calls.SYNCHRONIZE_DEVICE.name: Action.HOST_WAITS_FOR_DEVICE,
}
_TF32_PRODUCT = re.compile(r"tensorop_s1688gemm|xmma_gemm\w*tf32|gemm_tf32")


@dataclass(frozen=True, eq=False)
class Workload:
    """It does not depend on the target. Arrays have an entry for each op of the program."""

    step: Step
    draft: Draft
    device: str
    """The device whose tensors would be on the GPU."""
    is_op_list: bool
    tf32: Tf32
    attention: AttentionChoice
    item: Ints
    """What it launches, as an index into `draft.items`; or NONE."""
    schedule: Schedule
    launches: Floats
    """How many operators' worth of the host's time it takes."""
    host_work_us: Floats
    """Its own time, if it computes on the host."""

    def products(self) -> Iterator[tuple[Call, int]]:
        """Each product, convolution and attention that it launches, and how often."""
        counts = np.bincount(self.item[self.item != NONE]).tolist()
        for calls_made, kind, count in zip(self.draft.items, self.draft.families, counts, strict=False):
            if count and kind in MULTIPLYING_FAMILIES:
                yield calls_made[0], count

    def host_us(self, per_operator_us: float, use_recorded: bool = True) -> Floats:
        host = self.step.host
        if host is None or not use_recorded or not len(self.item):
            return self.launches * per_operator_us + self.host_work_us
        launch, gaps = self.launches * per_operator_us * LAUNCH_SHARE, np.nan_to_num(host.gap_us)
        if self.device == "cpu" and not len(self.step.kernels):
            # An op that computes on the CPU empties its caches, and Python crawls after it. A GPU's would not.
            moved_us = np.append(0, np.nan_to_num(host.duration_us * (self.host_work_us == 0))[:-1])
            warm = np.minimum(gaps, per_operator_us * (1 - LAUNCH_SHARE))
            gaps = np.maximum(gaps - np.minimum(moved_us, _COLD_CACHES_US), warm)
        elif len(self.step.kernels):
            timed = (self.schedule.action <= Action.LAUNCH) & ~np.isnan(host.duration_us)
            # A launch that took longer was being profiled, or was waiting for the device.
            launch = np.where(timed, np.minimum(host.duration_us, per_operator_us), launch)
        times = gaps * (self.draft.item != NONE) + np.maximum(launch, self.host_work_us)
        times[-1] += host.tail_us
        return np.asarray(np.maximum(times, 0))


def workload_of(twin: Twin, step: Step) -> Workload:
    program, draft = step.program, Draft(step.program)
    devices = [_device_of(call) for call in program.calls]
    device = next((name for name in devices if name not in ("cpu", "meta", "")), "cpu")
    on_cpu = device == "cpu" and not len(step.kernels)
    if twin.origin == "op_list":
        restore_unlisted(draft)
    elif not len(step.kernels):
        if on_cpu:
            port_to_cuda(draft)
        fuse_compiled(draft)
    # An index of NONE takes the last entry, which stands for an op that does nothing.
    devices += [device] * (len(draft.items) - len(devices) + 1)
    stays = np.array([name == "cpu" for name in devices])[draft.item]
    phase = program.table.column("phase")
    if on_cpu:
        # Loading would stay on the host, and so would an optimizer's step counters.
        scalar = np.array([_is_scalar(item[0]) for item in draft.items] + [False])[draft.item]
        stays = (phase == Phase.LOADING) | ((phase == Phase.OPTIMIZER) & scalar)
    works = ~draft.in_families([*IDLE_FAMILIES, Family.COMMUNICATION])
    item = np.where(works & ~stays, draft.item, NONE)
    actions = np.array([_action(item[0]) for item in draft.items] + [Action.NONE], np.int64)[draft.item]
    actions = np.where(stays, Action.NONE, np.maximum(actions, item != NONE))
    counts = np.array([*map(_host_share, draft.items, draft.families), 0])[item]
    return Workload(
        step=step,
        draft=draft,
        device=device,
        is_op_list=twin.origin == "op_list",
        tf32=tf32_of(twin, step),
        attention=attention_choice(twin, draft, on_cpu),
        item=item,
        schedule=Schedule(actions, program.table.column("stream"), _events(draft), twin.origin == "op_list"),
        launches=counts * np.where(phase == Phase.BACKWARD, _BACKWARD_SHARE, 1),
        host_work_us=_host_work_us(step, draft, np.flatnonzero(works & stays)),
    )


def tf32_of(twin: Twin, step: Step) -> Tf32:
    switches = twin.environment.switches
    products = switches.get("matmul_precision") in ("high", "medium")
    products |= switches.get("matmul_fp32_precision") == "tf32"
    if not switches and len(step.kernels):  # A trace shows it only in the names of its kernels.
        products = any(map(_TF32_PRODUCT.search, step.kernels.names))
    convolutions = bool(switches.get("cudnn_tf32", True)) and switches.get("conv_fp32_precision") != "ieee"
    return Tf32(products, convolutions)


def _device_of(call: Call) -> str:
    """Empty where the call does not say."""
    found = (symbol(call, "device") or "") if call.name.endswith(("copy", "::to")) else ""
    if found not in ("", "cpu"):
        return found
    for spec in tensors_in(call.outputs + call.args):
        found = spec.device
        if found != "cpu":
            break
    return found


def _is_scalar(call: Call) -> bool:
    return not any(spec.shape for spec in tensors_in(call.args + call.outputs))


def _action(call: Call) -> Action:
    return Action.HOST_WAITS_FOR_STREAM if makes_host_wait(call) else _ACTIONS.get(call.name, Action.NONE)


def _host_share(made: tuple[Call, ...], kind: Family) -> float:
    if kind in (Family.FOREACH, Family.FUSED_OPTIMIZER):
        return 1 + _LISTED_SHARE * len(made[0].input_tensors)
    return len(made)


def _events(draft: Draft) -> Ints:
    """An op that records an event or waits for one has it as its only operand."""
    table = draft.program.table
    return np.append(table.column("tensor"), NONE)[table.bounds[:-1]]


def _host_work_us(step: Step, draft: Draft, ops: Ints) -> Floats:
    times = np.zeros(len(draft.item))
    items, which = np.unique(draft.item[ops], return_inverse=True)
    times[ops] = (
        np.array([moved_bytes(draft.items[item][0]) for item in items])[which] / _HOST_BYTES_PER_US + 1
    )
    if step.host is not None:
        recorded = step.host.duration_us[ops]
        times[ops] = np.where(np.isnan(recorded), times[ops], recorded)
    return times
