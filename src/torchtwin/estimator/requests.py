"""What a step asks of the caching allocator: its tensors and its libraries' workspaces, on their streams."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from torchtwin.errors import TorchtwinError
from torchtwin.estimator.priced_step import PricedStep, unfused_attention
from torchtwin.estimator.reservation import EMPTY_CACHE, NEVER, Requests
from torchtwin.estimator.simulator import Timeline
from torchtwin.estimator.workspaces import cublas_workspaces, replaced_workspaces, scratch_bytes
from torchtwin.ops import WAIT, Attention, Call, calls
from torchtwin.ops.math_attention import math_bytes
from torchtwin.twin import NONE, Ints, Mask, Phase, Program, lifetimes
from torchtwin.twin.limits import MAX_TENSOR_BYTES

_GRAPHS_POOL = -1
_SENDS = ("send", "recv")


class StepRequests:
    """`requests` begins with the storages that are `on_gpu`."""

    def __init__(self, priced: PricedStep, timeline: Timeline | None = None) -> None:
        """With no timeline, a block that another stream uses is taken to be reusable as soon as it is freed."""
        self.priced, self.program, self._timeline = priced, priced.step.program, timeline
        self.lives = lifetimes(self.program)
        self.on_gpu = (self.lives.device == priced.device) & (self.lives.nbytes > 0)

    @cached_property
    def live_bytes(self) -> Ints:
        """Of the tensors on the GPU during each op."""
        return self.lives.live_bytes(self.priced.device) + self._unrecorded.live_bytes()

    @cached_property
    def requests(self) -> Requests:
        emptying = np.flatnonzero(self.program.of_each_op(lambda call: call == calls.EMPTY_CACHE))
        parts = (self._storages(), self._unrecorded, self.workspaces, self._made_by(emptying, EMPTY_CACHE))
        columns = (np.concatenate(column) for column in zip(*(part[:5] for part in parts), strict=True))
        phases = self.program.table.column("phase")
        passes = np.flatnonzero((phases[:-1] == Phase.BACKWARD) & (phases[1:] != Phase.BACKWARD)) + 1
        return Requests._make((*columns, self.lives.ops, tuple(passes.tolist())))

    @cached_property
    def workspaces(self) -> Requests:
        scratch = self.program.of_each_op(scratch_bytes) * self.priced.on_gpu
        users, (gemms, nbytes) = np.flatnonzero(scratch), cublas_workspaces(self.priced)
        sizes = np.append(np.minimum(scratch[users], MAX_TENSOR_BYTES), np.full(len(gemms), nbytes))
        return self._made_by(np.append(users, gemms), sizes, np.append(users, np.full(len(gemms), NEVER)))

    @cached_property
    def _unrecorded(self) -> Requests:
        """Tensors that the target would make, and the recording did not."""
        own = replaced_workspaces(self.program)
        spans = [(op, op, int(own[op])) for op in np.flatnonzero(own).tolist()]
        born, freed, nbytes = np.array([*spans, *self._scores()], np.int64).reshape(-1, 3).T
        return self._made_by(born, nbytes, freed).only(nbytes > 0)

    def _scores(self) -> Iterator[tuple[int, int, int]]:
        """What the math backend holds beyond a fused kernel's tensors: its first op, last op and size."""
        unfused = {
            n: shape for n, call in enumerate(self.program.calls) if (shape := unfused_attention(call))
        }
        numbers, waiting = self.program.table.column("call"), defaultdict[Attention, list[int]](list)
        for op in np.flatnonzero(self.priced.on_gpu & np.isin(numbers, list(unfused))).tolist():
            saved, scratch = math_bytes(shape := unfused[int(numbers[op])])
            if saved + scratch > MAX_TENSOR_BYTES:
                raise TorchtwinError(
                    "an attention's scores come to over 1 PiB, which no job has. Record it again."
                )
            yield op, op, scratch
            if shape.backward:
                forwards = waiting[shape._replace(backward=False)]
                yield forwards.pop() if forwards else op, op, saved
            else:
                waiting[shape].append(op)
        for shape, ops in waiting.items():
            yield from ((op, op, math_bytes(shape)[0]) for op in ops)

    def _made_by(self, ops: Ints, nbytes: Ints | int, freed: Ints | None = None) -> Requests:
        freed = ops if freed is None else freed
        sizes = np.broadcast_to(nbytes, len(ops)).astype(np.int64)
        return Requests(sizes, self._pools[ops], ops, freed, freed, self.lives.ops)

    @cached_property
    def _pools(self) -> Ints:
        """For each op, and last for what was made before the step."""
        in_graph = self.program.enclosing("cuda_graph") != NONE
        return np.append(np.where(in_graph, _GRAPHS_POOL, self.program.table.column("stream")), 0)

    def _storages(self) -> Requests:
        lives, ops = self.lives, self.lives.ops
        pools, born = self._pools[lives.born], lives.born.copy()
        stays = (born == NONE) & (lives.freed >= ops - 1)
        freed = np.minimum(np.maximum(lives.freed, self._held_by_collectives()), 2 * ops - 1)
        reusable = freed.copy()
        if self._timeline and (shared := self._used_on_other_streams() & (freed < ops)).any():
            reusable[shared] = np.maximum(
                freed[shared], _caught_up(self.priced, self._timeline)[freed[shared]]
            )
        # The first step makes the optimizer's state, and any gradients that are then kept, among its own blocks.
        roles = np.array(lives.role, object)
        is_late, is_state = stays & (roles == "gradient"), stays & (roles == "optimizer_state")
        born[is_late], born[is_state] = lives.first_use[is_late], lives.first_use[is_state].min(initial=ops)
        freed[stays] = NEVER
        return Requests(lives.nbytes, pools, born, freed, reusable, ops).only(self.on_gpu)

    def _operands(self, ops: Mask) -> tuple[Ints, Ints]:
        """The op and the storage of each of their tensors."""
        table = self.program.table
        if not ops.any():
            return np.zeros(0, np.int64), np.zeros(0, np.int64)
        owners, storages = table.operand_owners(), table.column("storage")
        rows = ops[owners] & (storages != NONE)
        return owners[rows], np.searchsorted(self.lives.storage, storages[rows])

    def _held_by_collectives(self) -> Ints:
        """NCCL's process group keeps a collective's tensors until it is waited for."""
        held = np.full(len(self.lives.storage), NONE)
        ops, storages = self._operands(self.program.of_each_op(_stashes))
        if len(ops):
            np.maximum.at(held, storages, _waits(self.program, ops))
        return held

    def _used_on_other_streams(self) -> Mask:
        sends = self.program.of_each_op(lambda call: bool(call.collective and call.collective.kind in _SENDS))
        ops, storages = self._operands(
            sends | self.program.of_each_op(lambda call: call.name == calls.RECORD_STREAM)
        )
        streams, found = np.append(self.program.table.column("stream"), 0), np.zeros(len(self.on_gpu), bool)
        found[storages[sends[ops] | (streams[ops] != streams[self.lives.born[storages]])]] = True
        return found


def _stashes(call: Call) -> bool:
    return bool(call.collective and not call.collective.blocking and call.collective.kind not in _SENDS)


def _waits(program: Program, collectives: Ints) -> Ints:
    """The op that waits for each, or NONE."""
    table, waits = program.table, np.flatnonzero(program.of_each_op(lambda call: call.name == WAIT.name))
    handles = np.append(table.column("tensor"), NONE)[table.bounds[1:] - 1]
    first_wait = dict(zip(handles[waits][::-1].tolist(), waits[::-1].tolist(), strict=True))
    return np.array([first_wait.get(handle, NONE) for handle in handles[collectives].tolist()], np.int64)


def _caught_up(priced: PricedStep, timeline: Timeline) -> Ints:
    """For each op, the last that the host issues before the device is done with it and all before it."""
    own, (issued, done) = priced.op != NONE, np.zeros((2, len(priced.step.program)))
    issue_us, end_us = timeline.op_times()
    issued[priced.op[own]], done[priced.op[own]] = issue_us[own], np.maximum.accumulate(end_us)[own]
    issued = np.maximum.accumulate(np.append(issued, issued + timeline.step_us))
    return np.searchsorted(issued, np.maximum.accumulate(done)) - 1
