"""What data parallelism and the optimizer add around a unit of weights."""

from torchtwin.ops import RECORD_EVENT, STREAM_WAIT_EVENT, CollectiveKind
from torchtwin.planning.blocks import Buffer, Line
from torchtwin.planning.groups import On
from torchtwin.planning.passes.tape import COPY_STREAM, Tensor, hold, op, transfer, wait
from torchtwin.planning.state import UnitState
from torchtwin.twin import Phase


def _made(tensor: Tensor, name: str = "empty", *sources: Tensor) -> Line:
    return op(name, sources, [tensor])


def _in_place(name: str, tensor: Tensor, *sources: Tensor) -> Line:
    return op(name, (tensor, *sources), [tensor])


def _for_each(name: str, *tensors: Tensor) -> Line:
    """Those of a stage's units can be coalesced."""
    return op(f"_foreach_{name}", [(each,) for each in tensors])


class Replicas:
    """The lines for one unit. `stays` says that weights which are gathered for forward are kept for backward.
    Weights that have several `names` are gathered once for each."""

    def __init__(self, state: UnitState, stays: bool, names: int = 1) -> None:
        layout = state.layout
        self._state, self._layout, self._wide = state, layout, layout.wide_dtype
        self._overlaps = layout.overlaps_replicas
        # torchtitan's loss gathers and reduces the head by itself. Its pipelines do so once a step for the rest.
        self._in_chunks = state.of_head and layout.trainer.loss == "chunked"
        self._once = layout.trainer.always_sharded and layout.pp > 1 and not self._in_chunks
        self._stays = (stays or self._once) and not self._in_chunks
        self._is_there = self._in_chunks and (layout.pp > 1 or names > 1)
        """The forward pass finds it gathered."""
        self._names = names

    def used_as(self, buffer: Buffer, forward: bool) -> Buffer:
        """What a pass's buffer for the weights or the gradient stands for."""
        state = self._state
        if buffer.name == ("weights", state.key):
            is_gathered = state.splits_weights and not (forward and self._is_there)
            return (self._gathered(forward) if is_gathered else state.weights).buffer
        if buffer.name == ("gradient", state.key):
            return (self._fresh if state.splits_gradient else state.gradient).buffer
        return buffer

    def begin_step(self) -> list[Line]:
        """The gather that follows an update overlaps the next step, so it is placed at the start."""
        state, lines = self._state, []
        if state.trains and state.keeps_gradient:
            lines.append(_for_each("zero_", state.gradient))
        if self._publishes:
            part, handle = (
                state.weights.view(state.share),
                self._handle("published") if self._overlaps else None,
            )
            lines.append(transfer("all_gather", state.among, part, state.weights, handle))
        return lines

    def prefetch(self, forward: bool, first: bool) -> list[Line]:
        return self._gathering(forward) if self._gathers(forward, first) else []

    def _gathering(self, use: object) -> list[Line]:
        state = self._state
        arriving, handle = self._arriving(use), self._handle(("gathering", use), per_micro_batch=True)
        part, lines = arriving.view(state.share * self._names), [_made(arriving)]
        if state.weights.spec.device == "cpu":
            issued = self._handle(("issued", use), per_micro_batch=True)
            beside = [Line(STREAM_WAIT_EVENT, (issued,)), op("copy_", (part, state.weights, True), [part])]
            beside.append(transfer("all_gather", state.among, part, arriving, handle))
            return [
                *lines,
                Line(RECORD_EVENT, (issued,)),
                *(each._replace(stream=COPY_STREAM) for each in beside),
            ]
        if state.is_fsdp2:
            lines.append(_made(part, "_to_copy", state.weights.view(*part.shape)))
            lines += [_in_place("copy_", part, part)] * (state.shards > 1)
        if state.shards > 1:
            sent = part if state.is_fsdp2 else state.weights
            lines.append(
                transfer("all_gather", state.among, sent, arriving, handle if self._overlaps else None)
            )
        return lines

    def _arrival(self, use: object) -> list[Line]:
        state, lines = self._state, []
        if (state.shards > 1 and self._overlaps) or state.weights.spec.device == "cpu":
            lines.append(wait(self._handle(("gathering", use), per_micro_batch=True)))
        if self._arriving(use).buffer != self._gathered(use).buffer:
            lines.append(_made(self._gathered(use), "split_with_sizes_copy", self._arriving(use)))
        return lines

    def open(self, forward: bool, first: bool) -> list[Line]:
        """Before a pass."""
        state, lines = self._state, self._arrival(forward) if self._gathers(forward, first) else []
        if forward and first and self._publishes and self._overlaps:
            lines.append(wait(self._handle("published")))
        if forward and first and state.narrow_weights:
            lines.append(_for_each("copy_", state.narrow_weights, state.weights))
        return lines

    def open_gradient(self, first: bool) -> list[Line]:
        state = self._state
        if state.trains and state.splits_gradient:
            return [_made(self._fresh, "zeros" if self._layout.trainer.accumulates else "empty")]
        return [_made(state.gradient)] if state.trains and first and not state.keeps_gradient else []

    def reduce(self, first: bool, last: bool) -> list[Line]:
        """Once a micro-batch has given its gradient."""
        lines = self._reducing(first, last)
        if (
            self._in_chunks
        ):  # The last norm shares the head's group, and gathers it for its own backward pass.
            lines += [*self._gathering("norm"), *self._arrival("norm")]
        return lines

    def _reducing(self, first: bool, last: bool) -> list[Line]:
        state, lines = self._state, []
        if not state.trains:
            return []
        if not state.splits_gradient:
            if not self._layout.trainer.accumulates and (state.keeps_gradient or not first):
                lines.append(
                    _in_place("add_", state.gradient, state.gradient.view(state.whole, dtype=self._wide))
                )
            return lines + (self._reduce_whole() if last and self._overlaps else [])
        sent = self._fresh
        if self._once:
            sent = state.of_step("summed", state.whole, "float32", "gradient")
            lines.append(
                _made(sent, "_to_copy", self._fresh) if first else _in_place("add_", sent, self._fresh)
            )
            if not last:
                return lines
        if state.is_fsdp2:
            lines.append(op("_chunk_cat", ((sent,),), [sent := self._packed]))
            lines += [hold(self._gathered(False))] * self._in_chunks
        if state.shards == 1:
            return lines
        handle = self._handle("reducing", per_micro_batch=True) if self._overlaps else None
        return [
            *lines,
            _made(self._reduced),
            transfer("reduce_scatter", state.among, sent, self._reduced, handle),
        ]

    def settle_pass(self, first: bool, last: bool) -> list[Line]:
        """Finish what `reduce` began for a micro-batch."""
        state = self._state
        if not state.trains or not state.splits_gradient or (self._once and not last):
            return []
        sent = self._packed if state.is_fsdp2 else self._fresh
        reduced, gradient, lines = self._reduced if state.shards > 1 else sent, state.gradient, []
        if state.shards > 1 and self._overlaps:
            lines += [wait(self._handle("reducing", per_micro_batch=True)), hold(sent)]
        if gradient.spec.device == "cpu":
            lines.append(op("copy_", (gradient, reduced, True), [gradient])._replace(stream=COPY_STREAM))
        elif state.keeps_gradient or not (first or self._once):
            lines.append(_in_place("add_", gradient, reduced))
        else:
            lines += [_made(gradient), hold(reduced)]
        if self._joins_copies(last):
            handle = self._handle("copies", per_micro_batch=True)
            lines.append(transfer("all_reduce", state.across, gradient, gradient, handle))
        return lines

    def end_pass(self, last: bool) -> list[Line]:
        return [wait(self._handle("copies", per_micro_batch=True))] * self._joins_copies(last)

    def _joins_copies(self, last: bool) -> bool:
        state = self._state
        is_due = last or (state.is_fsdp2 and not self._once)
        return is_due and state.trains and state.splits_gradient and state.copies > 1

    def settle_step(self) -> list[Line]:
        state = self._state
        if not state.trains or state.splits_gradient or state.shards == 1:
            return []
        lines = [wait(self._handle("under way"))] if self._overlaps else self._reduce_whole()
        return lines + ([_for_each("copy_", state.gradient, state.bucket)] if state.bucket else [])

    def sum_with_tied_copy(self) -> list[Line]:
        part = self._state.gradient.view(self._state.owned)
        return [transfer("all_reduce", On.TIED, part, part)] * self._state.trains

    def measure_gradient(self) -> list[Line]:
        state = self._state
        if not state.trains:
            return []
        own, gradient = state.gradient.view(state.owned), self._master_gradient
        lines = [] if gradient.buffer == own.buffer else [_made(gradient, "_to_copy", own)]
        return _in_optimizer([*lines, _for_each("norm", gradient)])

    def update(self) -> list[Line]:
        state = self._state
        if not state.trains:
            return []
        gradient, weights = self._master_gradient, state.weights.view(state.owned)
        listed = [(each,) for each in (state.master, gradient, *state.moments)]
        lines = [_for_each("mul_", gradient), op("_fused_adamw_", listed)]
        if state.master.buffer != weights.buffer:
            lines.append(_for_each("copy_", weights, state.master))
        return _in_optimizer(lines)

    def _reduce_whole(self) -> list[Line]:
        state = self._state
        if state.shards == 1:
            return []
        kind: CollectiveKind = "reduce_scatter" if state.splits_state else "all_reduce"
        sent, handle = state.bucket or state.gradient, self._handle("under way") if self._overlaps else None
        scaling = _for_each("copy_", sent, state.gradient) if state.bucket else _for_each("div_", sent)
        return [scaling, transfer(kind, state.among, sent, sent.view(state.owned), handle)]

    @property
    def _publishes(self) -> bool:
        return self._state.trains and self._state.splits_state and not self._state.splits_weights

    def _gathers(self, forward: bool, first: bool) -> bool:
        if not self._state.splits_weights or (forward and self._is_there):
            return False
        return forward and (first or not self._once) if self._stays else True

    def _gathered(self, use: object) -> Tensor:
        """`use` is True for the forward pass, and False for the backward one."""
        state = self._state
        if self._once:
            return state.of_step("gathered", state.whole, self._wide)
        use = True if use is False and self._stays else use
        return state.of_micro_batch(("gathered", use), state.whole * self._names, self._wide)

    def _arriving(self, use: object) -> Tensor:
        state = self._state
        if state.is_fsdp2 and state.shards > 1:
            return state.of_micro_batch(("arriving", use), state.whole * self._names, self._wide)
        return self._gathered(use)

    @property
    def _fresh(self) -> Tensor:
        """One micro-batch's whole gradient."""
        state = self._state
        is_narrow = state.is_fsdp2 and not self._in_chunks
        return state.of_micro_batch("fresh", state.whole, self._wide if is_narrow else state.gradient_dtype)

    @property
    def _packed(self) -> Tensor:
        """FSDP keeps one until it makes the next, which in a pipeline is the head's again."""
        state = self._state
        make = state.of_step if self._in_chunks and self._layout.pp > 1 else state.of_micro_batch
        return make("packed", state.whole, state.gradient_dtype)

    @property
    def _reduced(self) -> Tensor:
        return self._state.of_micro_batch("reduced", self._state.share, self._state.gradient_dtype)

    @property
    def _master_gradient(self) -> Tensor:
        state, master = self._state, self._state.master.spec
        if (state.gradient.dtype, state.gradient.spec.device) == (master.dtype, master.device):
            return state.gradient.view(state.owned)
        return state.of_step("master gradient", state.owned, master.dtype, "gradient", master.device == "cpu")

    def _handle(self, name: object, per_micro_batch: bool = False) -> Buffer:
        return Buffer((name, self._state.key, self._state.of_head), None, self._state.depth, per_micro_batch)


def _in_optimizer(lines: list[Line]) -> list[Line]:
    return [line._replace(phase=Phase.OPTIMIZER) for line in lines]
