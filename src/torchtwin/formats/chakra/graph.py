"""One step as Chakra nodes: a host node for each op, and a device node for each kernel.

`data_deps` are the tensors' true dependencies and a kernel's launch. `ctrl_deps` are the order of the host
and of each stream, and what they were made to wait for.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from torchtwin.formats.chakra import messages
from torchtwin.formats.chakra.dependencies import DataDependencies
from torchtwin.formats.chakra.messages import NodeType, set_attributes
from torchtwin.formats.schemas import chakra_pb2
from torchtwin.formats.traces.names import CPP_TYPES
from torchtwin.ops import (
    Argument,
    Collective,
    Handle,
    Symbol,
    TensorSpec,
    calls,
    flops,
    is_view,
    item_bytes,
    moved_bytes,
)
from torchtwin.twin import NONE, Kernel, KernelKind, Op, Operand, Rank
from torchtwin.twin.builder import as_text

_HOST_WAITS = (calls.SYNCHRONIZE_EVENT.name, calls.SYNCHRONIZE_STREAM.name, calls.SYNCHRONIZE_DEVICE.name)
_STREAM_WAITS = (calls.WAIT.name, calls.STREAM_WAIT_EVENT.name)
_PLAIN_TYPES = {bool: "Bool", int: "Int", float: "Double", str: "String"}


class Graph:
    def __init__(self, rank: Rank, group_names: list[str]) -> None:
        self._rank, self._step, self._group_names = rank, rank.typical_step, group_names
        self._data = DataDependencies()
        self._on_device: list[bool] = [False]
        self._host_tail: set[int] = set()
        self._stream_tails: defaultdict[int, set[int]] = defaultdict(set)
        self._busy_streams: set[int] = set()
        """Those that were given a kernel since the host last waited for the whole device."""

    def nodes(self) -> Iterator[Any]:
        step, kernels = self._step, defaultdict(list)
        for index in np.argsort(step.kernels.start_us, kind="stable").tolist():
            kernels[step.kernels[index].op].append(step.kernels[index])
        if self._rank.groups:
            yield self._groups_node()
        times = np.zeros((3, len(step.program)))
        if step.host is not None:
            times = np.nan_to_num([step.host.start_us, step.host.gap_us, step.host.duration_us])
        loose = kernels.pop(NONE, [])[::-1]
        for index, (op, (start, gap, duration)) in enumerate(
            zip(step.program, times.T.tolist(), strict=True)
        ):
            while loose and loose[-1].start_us < start:
                yield self._kernel_node(loose.pop(), [])
            waits = op.call.name in _HOST_WAITS + _STREAM_WAITS
            yield from self._op_nodes(
                op, kernels.get(index, []), start - gap, gap + (0 if waits else duration)
            )
        yield from (self._kernel_node(kernel, []) for kernel in reversed(loose))

    def _op_nodes(self, op: Op, kernels: list[Kernel], start: float, duration: float) -> list[Any]:
        call, needs = op.call, self._data.needs(op)
        on_device = {number for number in needs.work if self._on_device[number]}
        view, waits_for = is_view(call), set(self._host_tail)
        if call.name in _STREAM_WAITS:
            self._stream_tails[op.stream] |= on_device
        elif call.name == calls.SYNCHRONIZE_DEVICE.name:
            waits_for = waits_for.union(*(self._stream_tails[stream] for stream in self._busy_streams))
            self._busy_streams.clear()
        elif call.name == calls.SYNCHRONIZE_STREAM.name:
            waits_for |= self._stream_tails[op.stream]
        runs_ahead = (
            kernels
            or view
            or call.name in _STREAM_WAITS
            or any(spec.device != "cpu" for spec in call.input_tensors)
        )
        host = self._node(
            call.name,
            start,
            duration,
            needs.makers | (needs.work - on_device if runs_ahead else needs.work),
            waits_for,
        )
        nodes = [host]
        for kernel in kernels:
            if call.collective and len(nodes) == 1:
                self._stream_tails[kernel.stream] |= self._stream_tails[op.stream]
            nodes.append(
                self._kernel_node(
                    kernel, [host.id, *sorted(on_device if len(nodes) == 1 else {nodes[-1].id})]
                )
            )
        transfers = [
            node
            for node, kernel in zip(nodes[1:], kernels, strict=True)
            if kernel.kind is KernelKind.COMMUNICATION
        ]
        worker = (transfers or nodes)[-1]
        set_attributes(host, is_cpu_op=not (call.collective and worker is host), tid=op.thread)
        if call.collective:
            self._make_collective(worker, call.collective)
            if call.collective.blocking and kernels:
                self._stream_tails[op.stream].add(nodes[-1].id)
        elif not view:
            set_attributes(worker, num_ops=int(flops(call) or 0), tensor_size=int(moved_bytes(call) or 0))
        if not (call.collective and worker is host and not call.collective.blocking):
            self._host_tail = {host.id}
        _describe(host.inputs, call.args, op.inputs)
        _describe(host.outputs, call.outputs, op.outputs)
        handle = {nodes[-1].id} if call.collective else set(self._stream_tails[op.stream])
        self._data.record(op, host.id, nodes[-1].id, reads=not view, handle=handle)
        return nodes

    def _kernel_node(self, kernel: Kernel, needs: list[int]) -> Any:
        node = self._node(
            kernel.name, kernel.start_us, kernel.duration_us, (), self._stream_tails[kernel.stream]
        )
        node.data_deps.extend(needs)
        set_attributes(node, is_cpu_op=False, stream=kernel.stream)
        self._busy_streams.add(kernel.stream)
        self._on_device[node.id], self._stream_tails[kernel.stream] = True, {node.id}
        return node

    def _node(
        self, name: str, start: float, duration: float, needs: Iterable[int], after: Iterable[int]
    ) -> Any:
        self._on_device.append(False)
        return chakra_pb2.Node(
            id=len(self._on_device) - 1,
            name=as_text(name),
            type=NodeType.COMPUTE,
            data_deps=sorted(needs),
            ctrl_deps=sorted(after),
            start_time_micros=_micros(start),
            duration_micros=_micros(duration),
        )

    def _make_collective(self, node: Any, collective: Collective) -> None:
        members, peer = self._rank.groups[collective.group].ranks, collective.peer
        if peer is not None and 0 <= peer < len(members):
            peer = members[peer]
        size = collective.output_bytes if collective.kind == "recv" else collective.input_bytes
        set_attributes(node, comm_size=size, pg_name=self._group_names[collective.group])
        if collective.kind in ("send", "recv"):
            node.type = NodeType.SEND if collective.kind == "send" else NodeType.RECV
            ends = (self._rank.rank, peer) if collective.kind == "send" else (peer, self._rank.rank)
            known = {
                name: end for name, end in zip(("comm_src", "comm_dst"), ends, strict=True) if end is not None
            }
            set_attributes(node, comm_tag=0, **known)
        else:
            node.type = NodeType.COLLECTIVE
            set_attributes(node, comm_type=messages.COLLECTIVE_TYPES.index(collective.kind))

    def _groups_node(self) -> Any:
        groups = dict(zip(self._group_names, self._rank.groups, strict=True))
        entries = [
            {"pg_name": name, "ranks": group.ranks, "group_size": len(group.ranks)}
            for name, group in groups.items()
        ]
        node = self._node("## process_group:init ##", 0, 0, (), ())
        node.type, node.inputs.values = NodeType.METADATA, str([json.dumps(entries)])
        set_attributes(node, is_cpu_op=True)
        return node


def _micros(time_us: float) -> int:
    return round(min(time_us, 2.0**62)) if time_us > 0 else 0


def _describe(values: Any, arguments: tuple[Argument, ...], operands: tuple[Operand, ...]) -> None:
    """As an execution trace spells arguments."""
    remaining = iter(operands)

    def spelled(argument: Argument) -> tuple[object, object, str]:
        if isinstance(argument, tuple):
            items = [spelled(item) for item in argument]
            return (
                [item[0] for item in items],
                [item[1] for item in items],
                f"GenericList[{','.join(item[2] for item in items)}]",
            )
        if isinstance(argument, TensorSpec):
            operand, dtype = next(remaining), argument.dtype
            identity = [
                operand.tensor,
                operand.storage,
                operand.offset,
                argument.numel,
                item_bytes(dtype),
                argument.device,
            ]
            return identity, list(argument.shape), f"Tensor({CPP_TYPES.get(dtype, (dtype,))[0]})"
        if isinstance(argument, Symbol):
            return argument.name, [], "Device" if argument.kind == "device" else "String"
        if isinstance(argument, Handle):
            next(remaining)
        if type(argument) in _PLAIN_TYPES:
            return argument, [], _PLAIN_TYPES[type(argument)]
        return ("<None>", [], "None") if argument is None else ("<Object>", [], "Object")

    items = [spelled(argument) for argument in arguments]
    values.values, values.shapes, values.types = (str([item[at] for item in items]) for at in range(3))
