"""The statements that order work: streams, events, collectives and waits.

They are not run in the rehearsal, which therefore needs no peers and can be done for any rank.
"""

from typing import Any

from torchtwin.ops import Collective, calls
from torchtwin.replayer.binding import CannotReplay
from torchtwin.replayer.script import WORKSPACE, Expression, Statement, Variable
from torchtwin.replayer.stage import Stage
from torchtwin.replayer.tensors import Tensors
from torchtwin.twin import Op

_EVENT_CALLS = (calls.RECORD_EVENT, calls.STREAM_WAIT_EVENT, calls.SYNCHRONIZE_EVENT)
_STREAM_CALLS = {call.name for call in (*_EVENT_CALLS, calls.SYNCHRONIZE_STREAM, calls.SYNCHRONIZE_DEVICE)}
_OPTIONS = {
    "all_reduce": ("reduction",),
    "reduce": ("peer", "reduction"),
    "reduce_scatter": ("reduction",),
    "all_to_all": ("input_splits", "output_splits"),
    "all_gather": (),
    "barrier": (),
}
ALONE = "one rank replays alone here, without its peers"


class Coordination:
    def __init__(self, stage: Stage, tensors: Tensors, communicate: bool, *, has_one_stream: bool) -> None:
        self._has_one_stream = has_one_stream
        self._stage, self._tensors, self._communicate = stage, tensors, communicate
        self._stream = 0
        self._streams_used = {0}
        self._last_write: dict[int, tuple[int, int]] = {}
        self._allocated_on: dict[int, int] = {}
        self._events: dict[Variable, tuple[int, int]] = {}
        self._ordered_until: dict[tuple[int, int], int] = {}
        self._unfinished: dict[Variable, None] = {}
        self._exchange: tuple[int, int, Variable, list[Any]] | None = None

    def add(self, index: int, op: Op) -> bool:
        """Returns whether the op is one of ours."""
        if op.call.collective:
            self._add_collective(index, op, op.call.collective)
        elif op.call.name == calls.WAIT.name:
            if not self._communicate:
                raise CannotReplay(ALONE)
            self._use_stream(index, op.stream)
            for works in filter(None, map(self._tensors.known, op.inputs)):
                self._wait(index, works)
        elif op.call.name in _STREAM_CALLS:
            self._add_stream_call(index, op)
        else:
            return False
        return True

    def before(self, index: int, op: Op, variables: list[Variable], written: list[int]) -> None:
        """Put an op on its stream, after what it reads. Autograd orders streams without our seeing it."""
        if self._has_one_stream:
            return
        self._use_stream(index, op.stream)
        for operand, variable in zip(op.inputs, variables, strict=True):
            stream, when = self._last_write.get(operand.storage, (op.stream, 0))
            if stream != op.stream and when > self._ordered_until.get((stream, op.stream), -1):
                self._emit(index, "streams.wait_for", stream)
                self._ordered_until[stream, op.stream] = index
            if self._allocated_on.get(operand.storage, op.stream) != op.stream and not variable.is_input:
                self._emit(index, "streams.protect", variable)
        read = {operand.storage for operand in op.inputs}
        for operand in op.outputs:
            if operand.storage not in read:
                self._allocated_on[operand.storage] = op.stream
                self._last_write[operand.storage] = (op.stream, index)
        for at in written:
            self._last_write[op.inputs[at].storage] = (op.stream, index)

    def finish(self, index: int) -> None:
        self._use_stream(index, 0)
        for works in list(self._unfinished):
            self._wait(index, works)
        for stream in sorted(self._streams_used - {0}):
            self._emit(index, "streams.wait_for", stream)

    def _add_stream_call(self, index: int, op: Op) -> None:
        self._use_stream(index, op.stream)
        method = f"streams.{op.call.base_name}"
        if op.call.name == calls.RECORD_EVENT.name:
            for operand in op.outputs:
                event = self._tensors.bind(operand, None, "event")
                self._events[event] = (op.stream, index)
                self._emit(index, method, targets=event)
        elif all(op.call.name != call.name for call in _EVENT_CALLS):
            self._emit(index, method)
        elif op.inputs and (awaited := self._tensors.known(op.inputs[0])) in self._events and awaited:
            stream, when = self._events[awaited]
            self._ordered_until[stream, op.stream] = max(
                when, self._ordered_until.get((stream, op.stream), -1)
            )
            self._emit(index, method, awaited)

    def _add_collective(self, index: int, op: Op, collective: Collective) -> None:
        call = op.call
        if len(call.input_tensors) != len(op.inputs) or len(call.args) != 2:
            raise CannotReplay("its tensors are not in the twin")
        variables = [
            self._tensors.read(index, *pair) for pair in zip(op.inputs, call.input_tensors, strict=True)
        ]
        inputs, outputs = ([variables[at] for at in call.operand_range(side)] for side in (0, 1))
        self.before(index, op, variables, [])
        for at in call.operand_range(1):
            self._tensors.note_write(op.inputs[at], variables[at])
        filling = Expression("placeholder", tuple(v for v in outputs if v not in inputs and not v.is_input))
        self._stage.evaluate(filling)
        if not self._communicate:
            if filling.args:
                self._stage.script.statements.append(Statement(index, filling))
            raise CannotReplay(ALONE)
        if not variables and collective.kind != "barrier":
            raise CannotReplay("its tensors are not in the twin")
        if collective.kind in ("send", "recv") and collective.peer is not None:
            works = self._add_transfer(index, op, collective, inputs + outputs)
        else:
            works = self._tensors.bind(op.outputs[0], None, "work")
            options = {name: getattr(collective, name) for name in _OPTIONS.get(collective.kind, ("peer",))}
            options = {name: value for name, value in options.items() if value not in (None, ())}
            if "peer" in _OPTIONS.get(collective.kind, ("peer",)) and collective.kind != "recv":
                options.setdefault("peer", 0)
            expression = Expression(
                f"{WORKSPACE}.network.{collective.kind}", (collective.group, inputs, outputs), options
            )
            self._stage.script.statements.append(Statement(index, expression, works))
        self._unfinished[works] = None
        if collective.blocking:
            self._wait(index, works)

    def _add_transfer(self, index: int, op: Op, collective: Collective, tensors: list[Variable]) -> Variable:
        """Transfers with nothing between them go out as one batch, as `batch_isend_irecv` sent them."""
        transfer = (collective.kind, collective.group, tensors, collective.peer)
        statements = self._stage.script.statements
        if self._exchange and self._exchange[:2] == (len(statements), collective.group):
            _, _, works, transfers = self._exchange
            transfers.append(transfer)
            self._tensors.share(op.outputs[0], works)
            statements[-1] = statements[-1]._replace(op=index)
            return works
        works, transfers = self._tensors.bind(op.outputs[0], None, "work"), [transfer]
        self._emit(index, "network.exchange", transfers, targets=works)
        self._exchange = (len(statements), collective.group, works, transfers)
        return works

    def _wait(self, index: int, works: Variable) -> None:
        if works in self._unfinished:
            del self._unfinished[works]
            self._emit(index, "network.wait", works)

    def _use_stream(self, index: int, stream: int) -> None:
        if stream != self._stream:
            self._emit(index, "streams.use", stream)
            self._stream = stream
        if stream not in self._streams_used:
            self._streams_used.add(stream)
            self._emit(index, "streams.wait_for", 0)  # or it would run ahead into the step before

    def _emit(self, index: int, method: str, *args: Any, targets: Variable | None = None) -> None:
        self._stage.script.statements.append(
            Statement(index, Expression(f"{WORKSPACE}.{method}", args), targets)
        )
