"""Noting what CUDA's autocast would do in a script that has no GPU. What the script computes does not change."""

import sys
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from torchtwin.agent.eager import force_eager
from torchtwin.fake_cuda import overrides
from torchtwin.fake_cuda.autocast import POLICIES, is_cast
from torchtwin.fake_cuda.operations import tensors_in
from torchtwin.ops import Call, is_view
from torchtwin.patches import Function, Patches, Undo
from torchtwin.recorder.tape import CastMark, Tape
from torchtwin.torch_private import amp
from torchtwin.torch_private.autograd import current_node, next_sequence_number, sequence_number
from torchtwin.torch_private.compiler.frames import is_compiling
from torchtwin.torch_private.modes import no_torch_function
from torchtwin.torch_private.tensors import has_storage
from torchtwin.twin import NONE, Autocast, Cache, Cast

_LOWER = {torch.bfloat16: Cast.BFLOAT16, torch.float16: Cast.FLOAT16}
_RECURRENT = [
    f"{kind}.{form}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")
]
"""CUDA casts for cuDNN's operator, which a CPU never reaches."""
_FIXED = {"float32": Cast.FLOAT32, "float32_result": Cast.FLOAT32, "widest": Cast.WIDEST}


class _Thread(threading.local):
    call: tuple[Cast, object] | None = None
    """The call of a listed operator that is under way, with its identity."""
    block: object | None = None
    """That of the outermost block."""
    caches = in_cross_entropy = False

    def __init__(self) -> None:
        self.blocks: list[tuple[object, Cast]] = []


class IdleAutocast:
    """From when it is made until `close`. Make it before the script runs, since a decorator is set up early."""

    installed: ClassVar["IdleAutocast | None"] = None

    def __init__(self) -> None:
        self._patches, self._thread = Patches(), _Thread()
        self._wanted = weakref.WeakKeyDictionary[object, Cast]()
        self._widened = weakref.WeakSet[torch.UntypedStorage]()
        self._at_node: dict[int, Cast] = {}
        self._is_in_use = self._scales = False
        if IdleAutocast.installed is None and not torch.cuda.device_count():
            self._patches.set(IdleAutocast, "installed", self)
            amp.watch_disabling(self._patches, self._disabled)
            self._patches.wrap(torch.autocast, "__enter__", self._watch_enter)
            self._patches.wrap(torch.autocast, "__exit__", self._watch_exit)
        self._recorders, self._listening = 0, Patches()

    def close(self) -> None:
        self._listening.close()
        self._patches.close()

    def listen(self) -> Undo:
        """For as long as a recorder runs. Stepping into the listed operators slows them."""

        def undo() -> None:
            self._recorders -= 1
            if not self._recorders:
                self._listening.close()
                self._at_node.clear()

        self._recorders += 1
        if self._recorders == 1 and self._is_in_use:
            self._step_in()
        return undo

    def _step_in(self) -> None:
        table = overrides.Overrides(self._listening, everywhere=True)
        for policy, names in POLICIES.items():
            for name in filter(is_cast, names.split()):
                table.add(name, partial(self._run, policy))
        for name in _RECURRENT:
            table.add(name, partial(self._run, "lower"))
        table.add("cross_entropy_loss", self._run_cross_entropy)
        table.register()
        overrides.switch(on=True)
        self._listening.callback(overrides.switch, on=False)
        self._listening.wrap(Tensor, "float", self._watch_float)

    @property
    def block(self) -> object | None:
        """The identity of the outermost autocast block that is open."""
        return self._thread.block

    def mark(self, call: Call, tensors: Sequence[Tensor]) -> CastMark | None:
        """For an op that has just run."""
        if not self._is_in_use:
            return None
        own = self._thread
        cast, identity = own.call or (Cast.NOTHING, None)
        if (node := current_node()) is not None and not torch.is_grad_enabled() and identity is None:
            return CastMark(cast, None, sequence_number(node), True, self._scales)
        widened = [
            t for t in tensors if self._widened and has_storage(t) and t.untyped_storage() in self._widened
        ]
        if widened and not is_view(call):
            self._widened.difference_update(each.untyped_storage() for each in widened)
            cast, identity = (cast, identity) if identity else (Cast.FLOAT32, object())
        # Autograd makes its node just before the operator runs, so this is the node's number.
        number = next_sequence_number() - 1
        self._at_node.setdefault(number, self._lower())
        return CastMark(
            cast, identity, number, False, self._scales, own.block, own.caches and own.call is not None
        )

    def _lower(self) -> Cast:
        """Activation checkpointing runs a forward pass again as it first ran."""
        if blocks := self._thread.blocks:
            return blocks[-1][1]
        node = current_node() if torch.is_grad_enabled() else None
        return Cast.NOTHING if node is None else self._at_node.get(sequence_number(node), Cast.NOTHING)

    def _run(self, policy: str, call: Function, *args: Any, **kwargs: Any) -> Any:
        own = self._thread
        is_exempt = policy == "banned" or (policy == "float32_result" and own.in_cross_entropy)
        if own.call or is_exempt or not (lower := self._lower()):
            return call(*args, **kwargs)
        own.call = _FIXED.get(policy, lower), object()
        own.caches = torch.is_autocast_cache_enabled() and any(
            t.requires_grad and t.is_leaf for t in tensors_in(args)
        )
        try:
            return call(*args, **kwargs)
        finally:
            own.call = None

    def _run_cross_entropy(self, call: Function, *args: Any, **kwargs: Any) -> Any:
        """It asks its softmax for the dtype that its input has, which here is float32 for want of a cast."""
        self._thread.in_cross_entropy = True
        try:
            return call(*args, **kwargs)
        finally:
            self._thread.in_cross_entropy = False

    def _disabled(self, wanted: object) -> None:
        self._scales |= isinstance(wanted, GradScaler)
        if isinstance(wanted, torch.autocast):
            self._wanted[wanted] = _LOWER.get(wanted.fast_dtype, Cast.NOTHING)
            if self._recorders and not self._is_in_use:
                self._step_in()
            if not self._is_in_use:  # The casts can be put into operators, but not into generated kernels.
                self._patches.callback(force_eager())
            self._is_in_use = True

    def _watch_enter(self, enter: Function) -> Function:
        def watched(block: Any) -> Any:
            if not is_compiling() and self._is_in_use and not amp.restores_autocast(sys._getframe(1)):
                self._enter(block)
            return enter(block)

        return watched

    def _enter(self, block: object) -> None:
        """One that is off is often for the device of a tensor, which on a GPU would be CUDA."""
        if not amp.is_enabled(block):
            self._thread.block = self._thread.block or object()
            self._thread.blocks.append((block, self._wanted.get(block, Cast.NOTHING)))
            if self._recorders:  # leaving `inference_mode` may have turned it off
                overrides.switch(on=True)

    def _watch_exit(self, leave: Function) -> Function:
        def watched(block: Any, *args: Any) -> Any:
            if not is_compiling() and (blocks := self._thread.blocks) and blocks[-1][0] is block:
                blocks.pop()
                self._thread.block = self._thread.block if blocks else None
            return leave(block, *args)

        return watched

    def _watch_float(self, widen: Function) -> Function:
        """On a tensor that is float32 only for want of a cast, no operator runs."""

        def watched(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            with no_torch_function():
                if tensor.dtype == torch.float32 and has_storage(tensor):
                    self._widened.add(tensor.untyped_storage())
            return widen(tensor, *args, **kwargs)

        return watched


def autocast_of(tape: Tape) -> Autocast | None:
    """None unless it would have cast something to 16 bits."""
    marks = [(op, entry.cast) for op, entry in enumerate(tape.entries) if entry.cast]
    if not any(mark.cast in _LOWER.values() for _, mark in marks):
        return None
    cast, call, forward, cache = columns = np.full((4, len(tape.entries)), NONE, np.int64)
    cast[:], firsts, nodes = Cast.NOTHING, dict[object, int](), dict[int, int]()
    spans_step = tape.block is not None and tape.block is marks[-1][1].block
    cache[:], kind = Cache.NONE, Cache.EARLIER if spans_step else Cache.BLOCK
    for op, mark in marks:
        if not mark.is_derivative:
            nodes.setdefault(mark.node, op)
            cache[op] = kind if mark.caches else Cache.NONE
            cast[op], call[op] = mark.cast, NONE if mark.call is None else firsts.setdefault(mark.call, op)
        elif mark.node in nodes:
            forward[op] = origin = nodes[mark.node]
            cast[op], call[op] = cast[origin], call[origin]
    return Autocast.of(columns, marks[-1][1].scales_gradients)
