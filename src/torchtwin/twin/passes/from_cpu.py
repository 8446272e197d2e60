"""Where PyTorch runs several operators on a CPU and one on CUDA: attention, RNNs, dropout and optimizers."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from torchtwin.errors import Notice
from torchtwin.ops import IDLE_FAMILIES, Call, Family, TensorSpec, family, item_bytes, tensor_spec
from torchtwin.twin.model import Step, Twin
from torchtwin.twin.passes.recurrent import fuse_recurrent
from torchtwin.twin.passes.rewriting import Editor
from torchtwin.twin.program import Phase

_REACH = 24  # The ops that may lie between two parts of one pattern.


_COMPILED_FOR_CPU = Notice(
    "compiled-for-cpu",
    "Its kernels are priced as torch.compile fused them for a CPU. For a GPU it fuses otherwise, and keeps attention "
    "with dropout in one kernel. `capture --fake` records that.",
)


def port_to_cuda(twin: Twin) -> Twin:
    """For a twin that was recorded on a CPU."""
    changes = {
        "fused attention": _fuse_attention,
        "fused attention on nested tensors": _fuse_nested_attention,
        "cuDNN's recurrent layers": fuse_recurrent,
        "fused dropout": _fuse_dropout,
        "a foreach optimizer": _group_optimizer,
    }
    made: list[str] = []

    def ported(step: Step) -> Step:
        editor = Editor(step)
        made.extend(name for name, change in changes.items() if change(editor))
        return editor.step()

    twin = twin.map_steps(ported)
    note = Notice(
        "ported-from-cpu",
        f"The twin was recorded on a CPU. As on CUDA, it is priced with {', '.join(dict.fromkeys(made))}.",
    )
    twin = twin.noting(note) if made else twin
    is_compiled = any(call.loops for rank in twin.ranks for step in rank.steps for call in step.program.calls)
    return twin.noting(_COMPILED_FOR_CPU) if is_compiled else twin


def _merge(editor: Editor, first: int, last: int, call: Call) -> None:
    editor.absorb(range(first, last))
    editor.replace(last, call)


def _near(editor: Editor, start: int, direction: int, name: str) -> Iterator[int]:
    """The ops of a name that follow or precede `start`, each within reach of the last."""
    op, left = start + direction, _REACH
    while 0 <= op < len(editor.program) and left:
        left -= family(editor.call(op)) is not Family.BOOKKEEPING
        if editor.call(op).stem == name:
            left = _REACH
            yield op
        op += direction


def _nth_near(editor: Editor, start: int, direction: int, name: str, count: int = 1) -> int | None:
    return next((op for n, op in enumerate(_near(editor, start, direction, name), 1) if n == count), None)


def _fuse_attention(editor: Editor) -> bool:
    """With dropout, a CPU spells scaled_dot_product_attention out. Nothing else calls _safe_softmax."""
    backward: dict[tuple[int, ...], list[Call]] = {}
    for softmax in editor.ops_named("_safe_softmax"):
        first, last = _nth_near(editor, softmax, -1, "bmm"), _nth_near(editor, softmax, 1, "bmm")
        scores = editor.call(softmax).tensor("self")
        if first is None or last is None or scores is None or len(scores.shape) < 2:
            continue
        keys, values = editor.call(first).tensor("mat2"), editor.call(last).tensor("mat2")
        if keys is None or values is None or len(keys.shape) != 3 or not values.shape:
            continue
        # It starts by scaling the query and the key, and works in float32 whatever it was given.
        first = _nth_near(editor, first, -1, "mul", 2) or first
        cast = next(
            (op for op in range(last + 1, len(editor.program))[:4] if editor.call(op).stem == "_to_copy"),
            None,
        )
        dtype = next((spec.dtype for spec in editor.call(cast).output_tensors), None) if cast else None
        names = {editor.call(op).stem for op in range(first, last)}
        *batch, queries, length = scores.shape
        query, key, value = (
            tensor_spec(dtype or scores.dtype, (*batch, rows, width))
            for rows, width in ((queries, keys.shape[1]), (length, keys.shape[1]), (length, values.shape[-1]))
        )
        causal, dropout = "tril" in names, 0.1 * ("bernoulli" in names)
        mask = tensor_spec(query.dtype, (queries, length)) if "add" in names and not causal else None
        name = "aten::_scaled_dot_product_flash_attention_for_cpu"
        _drop_scores(editor, first, last, scores)
        _merge(
            editor, first, cast or last, Call(name, "", (query, key, value, dropout, causal, mask), (query,))
        )
        arguments = (query, query, key, value, query, None, dropout, causal, mask)
        backward.setdefault(scores.shape, []).append(
            Call(f"{name}_backward", "", arguments, (query, key, value))
        )
    for softmax in editor.ops_named("_softmax_backward_data"):
        scores = editor.call(softmax).tensor("self")
        first, last = _nth_near(editor, softmax, -1, "bmm", 2), _nth_near(editor, softmax, 1, "bmm", 2)
        if scores is not None and backward.get(scores.shape) and first is not None and last is not None:
            last = _nth_near(editor, last, 1, "mul", 2) or last
            _drop_scores(editor, first, last, scores)
            _merge(editor, first, last, backward[scores.shape].pop())
    return bool(backward)


def _fuse_nested_attention(editor: Editor) -> bool:
    """A CPU first unpacks each of three jagged tensors, reading its lengths, and then stores the scores."""
    backward: dict[TensorSpec | None, list[Call]] = {}
    for softmax in editor.ops_named("_safe_softmax"):
        first, last = _nth_near(editor, softmax, -1, "matmul"), _nth_near(editor, softmax, 1, "matmul")
        scores = editor.call(softmax).tensor("self")
        if first is None or last is None or scores is None or not scores.parts:
            continue
        query, value = editor.call(first).tensor("self"), editor.call(last).tensor("other")
        if query is None or value is None or not (query.parts and value.parts):
            continue
        key = replace(value, parts=tuple((*part[:-1], *query.parts[0][-1:]) for part in value.parts))
        unpackings = list(_near(editor, first, -1, "_local_scalar_dense"))[: 3 * len(query.parts)]
        name = "aten::_scaled_dot_product_flash_attention_for_cpu"
        _drop_scores(editor, first, last, scores)
        _merge(editor, min([first, *unpackings]), last, Call(name, "", (query, key, value), (query,)))
        arguments = (query, query, key, value, query)
        backward.setdefault(scores, []).append(Call(f"{name}_backward", "", arguments, (query, key, value)))
    for softmax in editor.ops_named("_softmax_backward_data") if backward else ():
        scores = editor.call(softmax).tensor("self")
        first, last = (_nth_near(editor, softmax, way, "matmul_backward") for way in (-1, 1))
        if scores is not None and backward.get(scores) and first is not None and last is not None:
            _drop_scores(editor, first, last, scores)
            _merge(editor, first, last, backward[scores].pop())
    return bool(backward)


def _drop_scores(editor: Editor, first: int, last: int, scores: TensorSpec) -> None:
    """A fused kernel never stores the scores."""
    for op in range(first, last + 1):
        call = editor.call(op)
        if family(call) is Family.VIEW:
            continue
        made = zip(call.output_operands, editor.storages(op)[len(call.input_operands) :], strict=True)
        for spec, storage in made:
            if isinstance(spec, TensorSpec) and (spec.numel, spec.shape[-2:]) == (
                scores.numel,
                scores.shape[-2:],
            ):
                editor.resize(storage, 0)


def _fuse_dropout(editor: Editor) -> bool:
    """A CPU draws a mask of floats, scales it and multiplies by it. CUDA keeps a byte for each element."""
    masks: dict[int, TensorSpec] = {}
    for draw in editor.ops_named("bernoulli"):
        scale, apply = draw + 1, draw + 2
        if apply >= len(editor.program) or (editor.call(scale).stem, editor.call(apply).stem) != (
            "div",
            "mul",
        ):
            continue
        source, mask = editor.call(apply).tensor("self"), editor.call(apply).tensor("other")
        if (
            source is None
            or mask is None
            or source.shape != mask.shape
            or not (drawn := editor.storages(draw))
        ):
            continue
        storage = drawn[0]
        masks[storage] = replace(mask, dtype="bool")
        editor.resize(storage, mask.numel)
        _merge(
            editor,
            draw,
            apply,
            Call("aten::native_dropout", "", (source, 0.1, True), (source, masks[storage])),
        )
    for op in editor.ops_named("mul") if masks else ():
        gradient, storages = editor.call(op).tensor("self"), editor.storages(op)
        if gradient is not None and len(storages) > 1 and storages[1] in masks:
            arguments = (gradient, masks[storages[1]], 1.0)
            _merge(editor, op, op, Call("aten::native_dropout_backward", "", arguments, (gradient,)))
    return bool(masks)


def _group_optimizer(editor: Editor) -> bool:
    """A CPU's optimizer loops over the parameters. CUDA's takes all of them in each kernel."""
    table = editor.program.table
    inside = table.column("phase") == Phase.OPTIMIZER
    rounds = np.cumsum(np.diff(inside, prepend=False) & inside)
    groups: dict[tuple[object, ...], list[int]] = {}
    for op in np.flatnonzero(inside & editor.in_families([Family.ELEMENTWISE])).tolist():
        call = editor.call(op)
        tensors = call.input_tensors
        if tensors and tensors[0].shape and not call.loops and not any(spec.is_sparse for spec in tensors):
            key = (rounds[op], call.name, call.overload, len(tensors), tensors[0].dtype)
            groups.setdefault(key, []).append(op)
    grouped = [ops for ops in groups.values() if len(ops) > 1]
    for ops in grouped:
        calls = [editor.call(op) for op in ops]
        lists = tuple(zip(*(call.input_tensors for call in calls), strict=True))
        editor.absorb(ops)
        editor.replace(ops[0], Call(f"aten::_foreach_{calls[0].base_name}", None, lists))
        if calls[0].base_name == "sqrt":  # Its results for all parameters are alive at once.
            sizes = [spec.numel * item_bytes(spec.dtype) for spec in lists[0]]
            editor.replace(ops[-1], workspace_bytes=sum(sizes) - max(sizes))
    if grouped:
        editor.absorb(np.flatnonzero(inside & editor.in_families(IDLE_FAMILIES)))
    return bool(grouped)
