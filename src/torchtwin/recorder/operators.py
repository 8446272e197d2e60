"""Recording the operators of running steps."""

import gc
import time
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from msgspec import structs

from torchtwin.ops import (
    SYNCHRONIZE_STREAM,
    Call,
    Symbol,
    TensorSpec,
    controls,
    is_view,
    operator_named,
)
from torchtwin.ops.calls import tensors_in
from torchtwin.ops.sdpa import BackendSetting
from torchtwin.ops.steering import operand
from torchtwin.patches import Undo, replace
from torchtwin.recorder.arguments import describe_call, describe_results, device_name, signature_of
from torchtwin.recorder.autocast import IdleAutocast
from torchtwin.recorder.collectives import CollectiveRecorder
from torchtwin.recorder.compiled import generated_call
from torchtwin.recorder.inside import can_be_watched, run_watched
from torchtwin.recorder.streams import watch_streams
from torchtwin.recorder.summarise import has_values
from torchtwin.recorder.writer import TapeWriter
from torchtwin.replayer.runtime import host
from torchtwin.torch_private.autograd import current_node, in_backward
from torchtwin.torch_private.compiler.marks import KERNEL, is_allocating
from torchtwin.torch_private.modes import OperatorMode, mode_count, no_modes
from torchtwin.torch_private.operators import NOT_WORK, OpOverload
from torchtwin.torch_private.sdpa import backend_setting
from torchtwin.torch_private.tensors import address_of, printing

_CTC_LENGTHS = {torch.ops.aten._ctc_loss.Tensor: 2, torch.ops.aten._ctc_loss_backward.Tensor: 3}
_SHORTEST_STALL_US, _OPS_BETWEEN_SAMPLES = 5000, 4096


class OperatorRecorder:
    """Records from when it is made until `stop`. `next_step` divides the record."""

    def __init__(self) -> None:
        self.writer = TapeWriter()
        self.collectives = CollectiveRecorder(self.writer)
        self.writer.new_tape()
        self._mode, self._left_at = OperatorMode(self._run), time.perf_counter()
        self._undos: list[Undo] = [
            *self.collectives.watch_waits(),
            replace(torch.UntypedStorage, "resize_", self._watch_resize),
            replace(*printing, self._watch_print),
            *watch_streams(self.writer),
            _put_off_full_collections(),
            *([IdleAutocast.installed.listen()] if IdleAutocast.installed else []),
        ]
        self._mode.start()

    def next_step(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self._end_step(optimizers)
        self.writer.new_tape()
        self._left_at = time.perf_counter()

    def stop(self, optimizers: Iterable[torch.optim.Optimizer] = ()) -> None:
        self._mode.stop()
        self._end_step(optimizers)
        while self._undos:
            self._undos.pop()()
        self.writer.identities.close()

    def _end_step(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        with no_modes():
            self.collectives.wait_for_all()
            self.writer.assign_roles(optimizers)

    def _run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = signature_of(operator).name
        if _is_ordinary(name):
            with self.writer.lock:
                return self._record(operator, args, kwargs)
        if name.startswith("profiler::_record_function_enter"):
            self.writer.places.enter_label(args[0])
        elif name.startswith("profiler::_record_function_exit"):
            self.writer.places.exit_label()
        elif name == "aten::lift_fresh" and _holds_gpu_data(args[0]):
            return self._record_upload(args[0])
        elif name.startswith("aten::_scaled_dot_product") and not name.endswith("_backward"):
            return self._record_attention(operator, args, kwargs)
        elif name not in NOT_WORK and not name.startswith(("prim::", "profiler::")):
            record = self.collectives.run if self.collectives.handles(name) else self._record
            with self.writer.lock:
                return record(operator, args, kwargs)
        return operator(*args, **kwargs)

    def _record(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        writer = self.writer
        if len(writer.tapes[-1].entries) >= writer.most_entries and not self.collectives.pending:
            writer.skim(args)
            return operator(*args, **kwargs)
        stall_us = (time.perf_counter() - self._left_at) * 1e6
        operator, args = _as_when_unwatched(operator, args)
        call, tensors = describe_call(operator, args, kwargs)
        known = operator_named(call.name)
        if self.collectives.pending and (not is_view(call) or _backward_is_ending()):
            self.collectives.wait_for_users_of(tensors)
        inputs, summaries = writer.read(tensors, tensors_in(call.args))
        for control in controls(call) if writer.summarising and (known.controls or known.variant) else ():
            summaries[control.operand] = writer.summarise(tensors[control.operand], control.kind)

        lengths = self._lengths(call, tensors) if known.lengths else ()

        started = time.perf_counter()
        if known.opaque and self._looks_inside(operator, tensors):
            changed = [tensors[at] for position in call.writes for at in call.operand_range(position)]
            result, inside = run_watched(operator, args, kwargs, changed)
        else:
            result, inside = operator(*args, **kwargs), ()
        elapsed_us = (time.perf_counter() - started) * 1e6

        call, made = describe_results(operator, call, result)
        if operator is KERNEL:
            call = generated_call(call)
        if lengths or inside:
            call = structs.replace(call, lengths=lengths, inside=inside)
        entry = writer.add(call, inputs, writer.written(made, tensors_in(call.outputs)))
        entry.summaries, entry.elapsed_us = summaries or None, elapsed_us
        if not is_allocating():
            entry.dispatched_as = _dispatched_as(signature_of(operator).name, call.overload or "")
        entry.cast = IdleAutocast.installed.mark(call, tensors) if IdleAutocast.installed else None
        if stall_us > _SHORTEST_STALL_US:
            entry.stall_us = stall_us
        if not writer.identities.count % _OPS_BETWEEN_SAMPLES:
            writer.tapes[-1].units_us.append(host.unit_us())
        self._left_at = time.perf_counter()
        return result

    def _looks_inside(self, operator: Any, tensors: list[torch.Tensor]) -> bool:
        is_unknown = isinstance(operator, OpOverload) and operator is not KERNEL
        # Another mode, such as the fake device or the script's own, must still see the operator itself.
        return is_unknown and not mode_count() and can_be_watched(tensors)

    def _lengths(self, call: Call, tensors: list[torch.Tensor]) -> tuple[tuple[int, tuple[int, ...]], ...]:
        """Those of packed sequences decide the work, as shapes do."""
        found, entry = [], operator_named(call.name)
        for name in entry.lengths:
            if call.tensor(name) and (values := self._integers_in(tensors[operand(call, name)])):
                values = (sum(values),) if entry.summed else values
                found.append((call.position(name), values[-1:] if entry.only_total else values))
        return tuple(found)

    def _integers_in(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return tuple(tensor.flatten().tolist()) if has_values(tensor) else ()

    def _record_attention(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Another GPU may get another backend, of those that the script allows. A label says which it does."""
        setting = backend_setting(has_gpu=args[0].untyped_storage().device.type == "cuda")
        with self.writer.lock:
            if setting == BackendSetting():
                return self._record(operator, args, kwargs)
            self.writer.places.enter_label(setting.label)
            try:
                return self._record(operator, args, kwargs)
            finally:
                self.writer.places.exit_label()

    def _record_upload(self, tensor: torch.Tensor) -> Any:
        """`torch.tensor` and its kin make a blocking copy with modes off, and show only the result.

        The copy is made again, in sight.
        """
        options = {"dtype": tensor.dtype, "layout": tensor.layout, "device": tensor.device}
        with self.writer.lock:
            return self._record(torch.ops.aten._to_copy.default, (tensor.cpu(),), options)

    def _watch_print(self, to_text: Callable[..., str]) -> Callable[..., str]:
        """A tensor is formatted with modes off, though reading its values waits for the stream."""

        def watched(tensor: torch.Tensor, **options: Any) -> str:
            if options.get("tensor_contents") is None and _holds_gpu_data(tensor):
                with self.writer.lock:
                    self.writer.add(SYNCHRONIZE_STREAM, [], [])
            return to_text(tensor, **options)

        return watched

    def _watch_resize(self, resize: Callable[..., Any]) -> Callable[..., Any]:
        """FSDP frees and refills its parameters by resizing their storage, which no operator shows."""

        def watched(storage: torch.UntypedStorage, nbytes: int) -> Any:
            was_empty = storage.nbytes() == 0
            with no_modes(), self.writer.lock:
                result = resize(storage, nbytes)
                if was_empty or not nbytes:
                    self.writer.identities.forget(address_of(storage))
                if was_empty and nbytes:
                    self._add_allocation(storage, nbytes)
            return result

        return watched

    def _add_allocation(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        device = device_name(storage.device)
        spec = TensorSpec("uint8", (nbytes,), device=device)
        arguments = ((nbytes,), Symbol("dtype", "uint8"), None, Symbol("device", device), None, None)
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        call = Call("aten::empty", "memory_format", arguments, (spec,))
        self.writer.add(call, [], self.writer.written([whole], [spec]))


def _put_off_full_collections() -> Undo:
    """They would walk the growing tape again and again."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 1 << 30)
    return lambda: gc.set_threshold(*gc.get_threshold()[:2], old)


@cache
def _is_ordinary(name: str) -> bool:
    is_special = name in NOT_WORK or name.startswith(("aten::lift_fresh", "aten::_scaled_dot_product"))
    return name.startswith("aten::") and not is_special


@cache
def _dispatched_as(name: str, overload: str) -> tuple[str, str]:
    """One pair for all the entries that have it."""
    return name, overload


def _holds_gpu_data(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and not hasattr(tensor, "fake_mode") and tensor.numel() > 0


def _backward_is_ending() -> bool:
    """That is when DDP waits for a bucket, and the first thing that it then does is take views of it."""
    return in_backward() and current_node() is None


def _as_when_unwatched(operator: Any, args: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """CTC takes its lengths as lists, unless a mode is active. They are its shapes, so we want the lists."""
    first = _CTC_LENGTHS.get(operator)
    if first is None or args[first].untyped_storage().device.type == "meta":
        return operator, args
    lengths = (each.flatten().tolist() for each in args[first : first + 2])
    return operator.overloadpacket.default, (*args[:first], *lengths, *args[first + 2 :])
