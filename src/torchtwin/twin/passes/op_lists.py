"""The work that op lists leave out, put back so that the kernel models need not make up for it."""

from functools import cache

from torchtwin.errors import Notice
from torchtwin.ops import Call, Convolution, Family, TensorSpec, family, geometry
from torchtwin.twin.model import Step, Twin
from torchtwin.twin.passes.rewriting import Editor


def restore_unlisted(twin: Twin) -> Twin:
    restored = twin.map_steps(_restored)
    if restored.ranks[0].steps == twin.ranks[0].steps:
        return twin
    return restored.noting(
        Notice(
            "unlisted-work",
            "Op lists leave out the copies and scaling in attention, and the batch norms and residual "
            "additions after convolutions. They were put back.",
        )
    )


def _restored(step: Step) -> Step:
    editor, numbers = Editor(step), step.program.table.column("call").tolist()
    calls, kinds = step.program.calls, list(map(family, step.program.calls))
    # Attention is a softmax between two batched GEMMs, with only pointwise work in between.
    landmarks = [
        op for op, number in enumerate(numbers) if kinds[number] not in (Family.ELEMENTWISE, Family.COPY)
    ]
    names = [calls[numbers[op]].name for op in landmarks]
    unlisted = cache(lambda number, how: _unlisted(calls[number], how))

    def extend(op: int, how: str) -> None:
        editor.replace(op, calls[numbers[op]], *unlisted(numbers[op], how))

    for place, (op, name) in enumerate(zip(landmarks, names, strict=True)):
        if name == "aten::_softmax" and names[place - 1 : place + 2 : 2] == ["aten::bmm"] * 2:
            since_projection = numbers[landmarks[max(place - 5, 0)] : op]
            scaled = any(calls[number].overload == "Scalar" for number in since_projection)
            extend(landmarks[place - 1], "scores" if scaled else "unscaled scores")
            extend(landmarks[place + 1], "context")
        elif (
            name == "aten::convolution"
            and op + 1 < len(numbers)
            and kinds[numbers[op + 1]] != Family.NORMALIZATION
        ):
            extend(op, "activated" if calls[numbers[op + 1]].name == "aten::relu" else "plain")
    return editor.step()


def _unlisted(call: Call, how: str) -> list[Call]:
    tensors = call.input_tensors[:2] + call.output_tensors[:1]
    if len(tensors) < 3 or not all(len(spec.shape) >= 3 and spec.numel for spec in tensors):
        return []
    left, right, result = tensors
    if how == "context":
        return [_rearranging(right), _rearranging(result)]
    if how.endswith("scores"):
        scaling = Call(
            "aten::div", "Tensor", (result, TensorSpec(result.dtype, (), None, result.device)), (result,)
        )
        return [_rearranging(left), _rearranging(right), *([] if how == "scores" else [scaling])]
    restored = [Call("aten::native_batch_norm", "", (result, None, None, None, None, False), (result,))]
    shape = geometry(call)
    # A bottleneck block ends by widening its channels, adding its input and activating.
    if (
        how == "activated"
        and isinstance(shape, Convolution)
        and shape.kernel == (1, 1)
        and shape.out_channels > shape.in_channels
    ):
        restored.append(Call("aten::add_", "Tensor", (result, result), (result,)))
    return restored


def _rearranging(spec: TensorSpec) -> Call:
    """The copy that moves attention's heads to the front, or back."""
    *_, rows, columns = spec.shape
    shape = (spec.numel // (rows * columns), rows, columns)
    scattered = TensorSpec(spec.dtype, shape, (columns, spec.numel // rows, 1), spec.device)
    return Call("aten::clone", "", (scattered,), (spec,))
