"""`flex_attention` and `create_block_mask` on the fake device.

Compiled, each is one operator of ours. Uncompiled, each runs PyTorch's plain operators over every pair, as on a GPU.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.attention import flex_attention as public

from torchtwin.fake_cuda.gpus import installed_gpus
from torchtwin.fake_cuda.guesses import MOST_INTEGERS
from torchtwin.fake_cuda.kernels import Kernels
from torchtwin.fake_cuda.mask_blocks import Trace, blocks_left
from torchtwin.fake_cuda.operations import map_tensors
from torchtwin.fake_cuda.placement import Knowledge, index_of, own_block, plain
from torchtwin.ops import operator_named
from torchtwin.patches import Function, Patches
from torchtwin.torch_private.flex import (
    BACKWARD,
    FORWARD,
    TO_BLOCKS,
    UNFUSED,
    joint_tracer,
    needs_one_graph,
    unwatched_engine,
)
from torchtwin.torch_private.modes import OperatorMode, no_modes, pop_mode, push_mode
from torchtwin.torch_private.operators import DispatchKey

_INPUTS = "Tensor query, Tensor key, Tensor value"
_MASK = "Tensor? partial_blocks, Tensor? full_blocks, SymInt block_keys, int score_ops, int mask_ops, Tensor[] read"
_NO_MASK = 2**30
"""The block size that PyTorch gives a call without one."""
_ops: Any = torch.ops.torchtwin

torch.library.define("torchtwin::flex_attention", f"({_INPUTS}, {_MASK}) -> (Tensor, Tensor, Tensor)")
torch.library.define(
    "torchtwin::flex_attention_backward",
    f"(Tensor grad, {_INPUTS}, Tensor out, Tensor lse, {_MASK}) -> (Tensor, Tensor, Tensor)",
)
torch.library.define(
    "torchtwin::block_mask", "(Tensor like, int[] shape, int block, int mask_ops) -> (Tensor, Tensor)"
)


def _results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    sums = (query.new_empty(query.shape[:3], dtype=torch.float32) for _ in range(2))
    return _laid_out_like(query, value.shape[3]), *sums


def _gradients(grad: Tensor, *tensors: Any) -> tuple[Tensor, ...]:
    return tuple(_laid_out_like(each, each.shape[3]) for each in tensors[:3])


def _blocks(like: Tensor, shape: list[int], *_: int) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(shape, dtype=torch.int8) for _ in range(2))


torch.library.register_fake("torchtwin::flex_attention", _results)
torch.library.register_fake("torchtwin::flex_attention_backward", _gradients)
torch.library.register_fake("torchtwin::block_mask", _blocks)


def _laid_out_like(model: Tensor, width: int) -> Tensor:
    order = sorted(range(3), key=model.stride, reverse=True)
    inverse = [order.index(dim) for dim in range(3)]
    form = model.new_empty(*[model.shape[dim] for dim in order], width).permute(*inverse, 3)
    return model.new_empty_strided(form.shape, form.stride())


def fused_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function,
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_buffers: tuple[Any, ...] = (),
    mask_buffers: tuple[Any, ...] = (),
) -> Any:
    """The higher-order operator `flex_attention`, as Inductor's kernel. It reads no values, so it can be traced."""
    return _ops.flex_attention(
        query, key, value, *_mask(score_mod, block_mask, *score_buffers, *mask_buffers)
    )


def fused_backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad: Tensor | None,
    grad_lse: Tensor | None,
    score_mod: Function,
    joint_graph: GraphModule,
    block_mask: tuple[Any, ...],
    scale: float,
    kernel_options: dict[str, Any],
    score_buffers: tuple[Any, ...] = (),
    mask_buffers: tuple[Any, ...] = (),
) -> Any:
    """The same for `flex_attention_backward`."""
    mask = _mask(score_mod, block_mask, grad_lse, *score_buffers, *mask_buffers)
    grad = out if grad is None else grad
    # The joint graph gives the gradients of the score and its four positions, and then those of the buffers.
    made: Any = joint_graph.graph.output_node().args[0] if score_buffers else ()
    learned = [
        None if node is None else torch.full(buffer.shape, 0, dtype=buffer.dtype, device=buffer.device)
        for buffer, node in zip(score_buffers, made[5:], strict=False)
    ]
    return *_ops.flex_attention_backward(grad, query, key, value, out, lse, *mask), tuple(learned)


FUSED: dict[Any, Function] = {FORWARD: fused_forward, BACKWARD: fused_backward}


def _mask(score_mod: Function, block_mask: tuple[Any, ...], *buffers: Any) -> tuple[Any, ...]:
    partial_blocks, indices, full_blocks, full_indices = block_mask[2:6]
    block_keys, mask_mod = block_mask[-2:]
    read = [each for each in (indices, full_indices, *buffers) if isinstance(each, Tensor)]
    if isinstance(block_keys, int) and block_keys >= _NO_MASK:
        return None, None, 0, _ops_in(score_mod, scores=True), 0, read
    return partial_blocks, full_blocks, block_keys, _ops_in(score_mod, scores=True), _ops_in(mask_mod), read


def _ops_in(mod: Function, *, scores: bool = False) -> int:
    """Its arithmetic for one pair, in additions."""
    if isinstance(mod, GraphModule):
        names = [getattr(n.target, "__name__", n.target) for n in mod.graph.nodes if n.op.startswith("call")]
    else:
        names = [operation.name for operation, _ in Trace(mod, scores=scores).steps]
    return sum((operator_named(f"aten::{name.partition('.')[0]}").instructions or 4) // 4 for name in names)


def run_flex_attention(patches: Patches) -> None:
    for operator in FUSED:
        handle_above_recorder(patches, operator, partial(_either_way, operator))
    if DispatchKey.AutocastCUDA in FORWARD.py_kernels:
        patches.wrap(type(FORWARD), "__call__", _with_autocast)
    patches.wrap(*joint_tracer, _on_the_host)
    _make_block_masks(patches)


def handle_above_recorder(patches: Patches, operator: Any, run: Function) -> None:
    """For a higher-order operator, so that the twin holds what it runs as."""

    def handler(mode: Any, *args: Any, **kwargs: Any) -> Any:
        push_mode(mode)
        try:
            return run(*args, **kwargs)
        finally:
            pop_mode()

    handlers = dict.fromkeys((OperatorMode, Kernels), handler)
    patches.set(operator, "python_key_table", operator.python_key_table | handlers)


def _either_way(operator: Any, *args: Any, **kwargs: Any) -> Any:
    is_fused = _is_compiled() if operator is FORWARD else "unfused" not in vars(args[3].untyped_storage())
    if is_fused and index_of(args[0]) is not None:
        return FUSED[operator](*args, **kwargs)
    results = UNFUSED[operator](*args, **kwargs)
    vars(results[0].untyped_storage())["unfused"] = True
    return results


def _is_compiled() -> bool:
    """False under a bare `flex_attention`, though that calls `torch.compile` itself, to trace its functions."""
    names = [
        frame.f_code.co_name for frame, _ in walk_stack(sys._getframe()) if _is_pytorchs(frame.f_globals)
    ]
    return "flex_attention" not in names or "compile_wrapper" in names[names.index("flex_attention") :]


def _is_pytorchs(names: dict[str, Any]) -> bool:
    return names is vars(public) or str(names.get("__name__")).endswith(".eval_frame")


def _on_the_host(trace: Function) -> Function:
    """Tracing a `score_mod`'s derivative is no work of the GPU's, and needs only the types of its arguments."""

    def hosted(tensor: Tensor) -> Tensor:
        return plain(tensor).requires_grad_(tensor.requires_grad)

    def traced(score_mod: Function, examples: Any, buffers: Any) -> Any:
        if type(examples[0]) is not Tensor or index_of(examples[0]) is None:
            return trace(score_mod, examples, buffers)
        with no_modes(), Patches() as patches:
            patches.set(*unwatched_engine)  # or it would count as one of the step's backward passes
            return trace(score_mod, *map_tensors((examples, buffers), hosted))

    return traced


def _with_autocast(call: Function) -> Function:
    def cast(operator: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_autocast_enabled("cuda") or index_of(args[0]) is None:
            return call(operator, *args, **kwargs)
        inputs = [each.to(torch.get_autocast_dtype("cuda")) for each in args[:3]]
        with torch.autocast("cuda", enabled=False):
            return call(operator, *inputs, *args[3:], **kwargs)

    return cast


def _make_block_masks(patches: Patches) -> None:
    original = public.create_block_mask
    unseen = torch.compiler.disable(_block_mask)

    def create_block_mask(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and needs_one_graph():
            return original(*args, **kwargs)  # Its values are then kept only if it is small.
        return unseen(original, torch.compiler.is_compiling(), args, kwargs)

    @wraps(original)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        return unseen(original, True, args, kwargs)

    def knowing_it(compile: Function) -> Function:
        def compile_others(model: Any = None, **options: Any) -> Any:
            is_ours = model is create_block_mask and not options.get("disable")
            return compiled if is_ours else compile(model, **options)

        return compile_others

    patches.wrap(public, "create_block_mask", lambda _: create_block_mask)
    patches.wrap(torch, "compile", knowing_it)


def _block_mask(original: Callable[..., Any], is_fused: bool, args: Any, kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    mask_mod, device = given["mask_mod"], given.get("device")
    device = "cuda" if device is None else device
    if given.get("_compile") or installed_gpus().index_named(device) is None:
        return original(*args, **kwargs)
    sizes = (given["B"] or 1, given["H"] or 1, given["Q_LEN"], given["KV_LEN"])
    left: list[Tensor] = []
    knowledge = Knowledge.NONE

    def to_blocks(
        plainly: Function, mask: Tensor, *, Q_BLOCK_SIZE: int, KV_BLOCK_SIZE: int, **options: Any
    ) -> Any:
        nonlocal knowledge
        trace, block = Trace(mask_mod), (Q_BLOCK_SIZE, KV_BLOCK_SIZE)
        keeps_full = options["separate_full_blocks"]
        if is_fused:
            shape = [*sizes[:2], *(-(-size // each) for size, each in zip(sizes[2:], block, strict=True))]
            made = _ops.block_mask(
                torch.empty(0, device=device), shape, block[0] * block[1], _ops_in(mask_mod)
            )
        else:
            made = plainly(mask, *block, **options)
        if (knowledge := trace.knowledge) is not Knowledge.NONE:
            some, every = blocks_left(mask_mod, trace, sizes, block)
            with no_modes():
                left.extend((some & ~every, every) if keeps_full else (some,))
            for tensor, values in zip(made, left, strict=False):
                _fill(tensor, values, knowledge)
        return made[0], made[1] if keeps_full else None

    with Patches() as patches:
        patches.wrap(public, TO_BLOCKS, lambda plainly: partial(to_blocks, plainly))
        if is_fused:
            patches.set(public, "create_mask", lambda *_: None)
        result = original(*args, **kwargs)
    # The counts price the attention, so they are kept even where the blocks are too many to be.
    for counts, values in zip((result.kv_num_blocks, result.full_kv_num_blocks), left, strict=False):
        with no_modes():
            _fill(counts, values.sum(-1), knowledge)
    return result


def _fill(tensor: Tensor, values: Tensor, knowledge: Knowledge) -> None:
    if tensor.numel() <= MOST_INTEGERS:
        with no_modes():
            plain(tensor).copy_(values)
        own_block(tensor).knowledge = knowledge
