"""Running operators without memory for their tensors.

Small tensors whose inputs are all known are still computed: masks, lengths, positions and counters steer a
script, and guessing them would send it down another path. Host tensors are computed too, unless they are
large enough to be a model's weights.
"""

import math
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from torchtwin.fake_cuda import guesses, routing
from torchtwin.fake_cuda.computing import become, compute
from torchtwin.fake_cuda.notices import Notices, Unsupported
from torchtwin.fake_cuda.operations import Operation, map_tensors
from torchtwin.fake_cuda.placement import (
    Knowledge,
    Layout,
    Memory,
    Usage,
    fills_its_storage,
    index_of,
    is_dense,
    knowledge_of,
    own_block,
    plain,
)
from torchtwin.fake_cuda.shapes import Made, Outline, outline_of
from torchtwin.ops import Loop, Wait, loaded_operands, operator_named, plain_loops
from torchtwin.replayer.runtime.loops import EXACT, Kernel
from torchtwin.torch_private.compiler.marks import LAUNCHES
from torchtwin.torch_private.failures import lacks_meta_kernel
from torchtwin.torch_private.tensors import nested_over

_MOST_FLOATS = 2**16
_HOST_BUDGET_BYTES = 2**28
"""Of large floating-point host tensors alive at once."""
_LARGEST_TRIAL_BYTES = 2**28
_FACTORIES = frozenset({"empty", "empty_strided", "zeros", "ones", "full", "rand", "randn", "normal"})
_MAKE_NESTED = frozenset(
    {"_nested_tensor_from_mask", "_nested_tensor_from_tensor_list", "_nested_from_padded"}
)


class ShapeOnlyKernels:
    def __init__(self, memory: Memory, notices: Notices) -> None:
        self._memory, self._notices = memory, notices
        self._host_usage = Usage()
        self._special: dict[str, Callable[[Operation], Any]] = {
            "_local_scalar_dense": self._read_scalar,
            "equal": self._compare,
            "allclose": self._compare,
            "index": self._index,
            "flash_attention": self._flash_attention,
            "generated_kernel": self._generated,
            "_transformer_encoder_layer_fwd": self._encoder_layer,
            # Gradients are taken to be finite, so the flag that a GradScaler reads stays clear.
            "_amp_foreach_non_finite_check_and_unscale_": lambda operation: None,
        }

    def run(self, operation: Operation) -> Any:
        if operator_named(f"aten::{operation.name}").waits_for is Wait.SHAPE:
            return self._shaped_by_values(operation)
        return self._special.get(operation.name, self._ordinary)(operation)

    def _ordinary(self, operation: Operation) -> Any:
        on_host = operation.index is None and all(index_of(tensor) is None for tensor in operation.tensors)
        knowledge = max(map(knowledge_of if on_host else _usable, operation.read()), default=Knowledge.EXACT)
        written = operation.written()
        if any(
            knowledge_of(t) is Knowledge.NONE and not (_is_small(t) and fills_its_storage(t)) for t in written
        ):
            knowledge = Knowledge.NONE
        if on_host and knowledge is not Knowledge.NONE and not self._makes_weights(operation):
            return map_tensors(self._compute(operation, knowledge), self._within_budget(operation))
        if (
            "sparse" in operation.name
            or operation.name in _MAKE_NESTED
            or not all(map(is_dense, operation.tensors))
        ):
            return self._compute(operation, knowledge)
        try:
            outline = outline_of(operation)
        except Exception as error:
            if operation.operator.namespace == "aten" and not lacks_meta_kernel(error):
                raise
            return self._try_on_zeros(operation, knowledge)
        is_small = all(map(_is_small, outline.new)) and all(map(_is_small, written))
        if knowledge is not Knowledge.NONE and is_small and not on_host:
            # The CPU may lack the kernel, and an invented index may be out of range.
            with suppress(RuntimeError, IndexError):
                return self._compute(operation, knowledge)
        return self._pretend(operation, outline)

    def _compute(self, operation: Operation, knowledge: Knowledge) -> Any:
        result = compute(operation, self._memory, knowledge)
        for tensor in operation.written():
            if knowledge > knowledge_of(tensor) or (knowledge_of(tensor) and fills_its_storage(tensor)):
                own_block(tensor).knowledge = knowledge
        return result

    def _pretend(self, operation: Operation, outline: Outline) -> Any:
        tensors = operation.tensors
        for made in outline.resized:
            self._resize(tensors[made.position or 0], made.layout)
        for tensor in operation.written():
            own_block(tensor).knowledge = Knowledge.NONE
            guesses.invent(operation, tensor)

        def make(made: Made) -> Tensor:
            if made.position is not None:
                return tensors[made.position]
            result = self._memory.unbacked(made.layout, operation.index)
            guesses.invent(operation, result)
            return result

        results = map_tensors(outline.results, make, Made)
        routing.follow(operation, results)
        return results

    def _resize(self, tensor: Tensor, layout: Layout) -> None:
        room = tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize
        if torch.Size(layout.shape).numel() * tensor.itemsize <= room:
            tensor.as_strided_(layout.shape, layout.strides)
        else:
            become(tensor, self._memory.unbacked(layout, index_of(tensor)))

    def _try_on_zeros(self, operation: Operation, knowledge: Knowledge) -> Any:
        reason = "has no rule for the shapes of its results"
        remedy = "Register one with torch.library.register_fake."
        if sum(tensor.numel() * tensor.itemsize for tensor in operation.tensors) > _LARGEST_TRIAL_BYTES:
            raise Unsupported(
                f"{operation.operator.name()} {reason}, and is too large to run on the CPU. {remedy}"
            )
        try:
            return self._compute(operation, knowledge)
        except NotImplementedError:
            raise Unsupported(f"{operation.operator.name()} {reason}, and no CPU kernel. {remedy}") from None

    def _makes_weights(self, operation: Operation) -> bool:
        if operation.name not in _FACTORIES or operation.tensors:
            return False
        layout = outline_of(operation).new[0]
        if not layout.dtype.is_floating_point or _is_small(layout):
            return False
        return self._host_usage.now + layout.storage_bytes > _HOST_BUDGET_BYTES or _is_building_a_module()

    def _within_budget(self, operation: Operation) -> Callable[[Tensor], Tensor]:
        def kept(result: Tensor) -> Tensor:
            is_large = is_dense(result) and result.is_floating_point() and not _is_small(result)
            if not is_large or any(result is tensor for tensor in operation.tensors):
                return result
            layout = Layout.of(result)
            if self._host_usage.now + layout.storage_bytes > _HOST_BUDGET_BYTES:
                return self._memory.unbacked(layout, None)
            block = own_block(result)
            if not block.nbytes:
                block.usage, block.nbytes = self._host_usage, layout.storage_bytes
                block.usage.add(block.nbytes)
            return result

        return kept

    def _read_scalar(self, operation: Operation) -> Any:
        tensor = operation.args[0]
        value = operation.operator(guesses.readable(tensor))
        if knowledge_of(tensor):
            self._notices.read(value)
        return value

    def _compare(self, operation: Operation) -> Any:
        if not any(map(knowledge_of, operation.tensors)):
            return compute(operation, self._memory)
        verdict = operation.name == "allclose" or operation.args[0].shape == operation.args[1].shape
        self._notices.read(verdict)
        return verdict

    def _index(self, operation: Operation) -> Any:
        """A mask is as the positions that it marks."""
        source, indices = operation.args
        if not any(map(is_mask, indices)):
            return self._ordinary(operation)
        positions: list[Tensor | None] = []
        for index in indices:
            positions += self._marked(operation, index).unbind(1) if is_mask(index) else [index]
        return self._ordinary(_like(operation, operation.operator, source, positions))

    def _generated(self, operation: Operation) -> None:
        """Its loops are run if they are small, and all that they read is known."""
        operands, loops = operation.tensors, LAUNCHES[operation.args[2]].loops
        loaded = (operands[at] for at in loaded_operands(loops) if at < len(operands))
        knowledge, written = max(map(_usable, loaded), default=Knowledge.EXACT), operation.written()
        if knowledge is not Knowledge.NONE and _are_small(loops, written):
            Kernel(plain_loops(loops)).run([plain(tensor).detach() for tensor in operands])
        else:
            knowledge = Knowledge.NONE
        for tensor in written:
            is_partial = not fills_its_storage(tensor) and not _is_small(tensor)
            own_block(tensor).knowledge = max(knowledge, knowledge_of(tensor)) if is_partial else knowledge

    def _encoder_layer(self, operation: Operation) -> Any:
        """The meta device has no nested tensors, and running a whole layer on zeros would be slow."""
        if not (source := operation.args[0]).is_nested:
            return self._ordinary(operation)
        return nested_over(self._memory.unbacked(Layout.of(source.values()), operation.index), source)

    def _flash_attention(self, operation: Operation) -> Any:
        if notice := self._notices.stand_ins.get(operation.argument("version")):
            self._notices.note(notice)
        return self._ordinary(operation)

    def _marked(self, operation: Operation, mask: Tensor) -> Any:
        return self._shaped_by_values(_like(operation, torch.ops.aten.nonzero.default, mask))

    def _shaped_by_values(self, operation: Operation) -> Any:
        if operation.argument("output_size") is not None:
            return self._ordinary(operation)
        if operation.name == "masked_select":
            source, mask = torch.broadcast_tensors(*operation.args[:2])
            return self._index(_like(operation, torch.ops.aten.index.Tensor, source, [mask]))
        source = operation.args[0]
        if operation.name == "nonzero" and _lacks_values(source) and (marks := routing.marks_of(source)):
            self._notices.shaped(invented=True)
            return self._memory.adopt(marks.chosen.nonzero(), operation.index, Knowledge.INVENTED)
        if not knowledge_of(source):
            return self._compute(operation, max(map(knowledge_of, operation.read())))
        self._notices.shaped(invented=knowledge_of(source) is Knowledge.INVENTED)
        if operation.name == "nonzero" and source.numel() > guesses.MOST_INTEGERS and _lacks_values(source):
            shape = ((source.numel() + 1) // 2, source.dim())
            layout = Layout.of(torch.empty(shape, dtype=torch.int64, device="meta"))
            return self._memory.unbacked(layout, operation.index)
        results = operation.run_on(
            lambda t: guesses.steering(operation, t) if t is source else plain(t), "cpu"
        )
        return map_tensors(results, lambda t: self._memory.adopt(t, operation.index, Knowledge.INVENTED))


def is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _like(operation: Operation, operator: Any, *args: Any) -> Operation:
    other = Operation(operator, args, {})
    other.index = operation.index
    return other


def _lacks_values(tensor: Tensor) -> bool:
    return knowledge_of(tensor) is Knowledge.NONE


def _usable(tensor: Tensor) -> Knowledge:
    """Weights never count as known, so that a small model is treated as a large one is."""
    return Knowledge.NONE if tensor.requires_grad and tensor.numel() > 1 else knowledge_of(tensor)


def _is_small(tensor: Tensor | Layout) -> bool:
    is_real = tensor.dtype.is_floating_point or tensor.dtype.is_complex
    count = tensor.numel() if isinstance(tensor, Tensor) else torch.Size(tensor.shape).numel()
    return count <= (_MOST_FLOATS if is_real else guesses.MOST_INTEGERS)


def _are_small(loops: tuple[Loop, ...], written: list[Tensor]) -> bool:
    is_exact = all(each.operation in EXACT for loop in loops for each in loop.body)
    elements = max(math.prod(loop.sizes) for loop in loops)
    return is_exact and elements <= guesses.MOST_INTEGERS and all(map(_is_small, written))


def _is_building_a_module() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), torch.nn.Module):
            return True
        frame = frame.f_back
    return False
