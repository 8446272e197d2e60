"""The single operators that are timed to calibrate a device. None of them comes from a model."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from torchtwin.ops import Atom, Call, TensorSpec, map_atoms
from torchtwin.recorder.arguments import describe, signature_of
from torchtwin.twin import Content, Op, Operand

Maker = Callable[..., torch.Tensor]
Probe = tuple[Any, ...]
"""An operator, and then its arguments."""

aten: Any = torch.ops.aten

_WIDTH = 512
_UNARY = "relu tanh sigmoid silu gelu exp sqrt"
_BINARY = "add mul div"
_GRADIENTS = "tanh_backward gelu_backward silu_backward"


def ladders(device: str, dtype: torch.dtype) -> Iterator[list[Op]]:
    """For each operator, runs of it that grow from small to large."""
    tensor = partial(torch.empty, dtype=dtype, device="meta")
    on_cpu = device == "cpu"
    rows = (2, 64, 384, 2048, 8192) if on_cpu else (2048, 16384, 65536, 262144)
    sides = (32, 128, 256, 512, 1024) if on_cpu else (1024, 2048, 4096, 8192)
    groups = ((_streams, rows), (_products, sides), (_convolutions, sides), (_attention, sides))
    for probes, sizes in groups:
        for ladder in zip(*(probes(tensor, size, on_cpu) for size in sizes), strict=True):
            yield [_op(probe, "cpu" if on_cpu else "cuda") for probe in ladder]


def _products(tensor: Maker, side: int, on_cpu: bool) -> Iterator[Probe]:
    yield aten.mm.default, tensor(side, side), tensor(side, side)
    yield aten.mm.default, tensor(side, 2 * side).t(), tensor(side, side // 2)
    yield aten.mm.default, tensor(2 * side, side // 4), tensor(2 * side, side // 4).t()
    yield aten.mm.default, tensor(4, 2 * side), tensor(2 * side, 2 * side).t()
    yield aten.mm.default, tensor(1, 2 * side), tensor(4 * side, 2 * side).t()
    yield aten.addmm.default, tensor(side), tensor(side, side), tensor(side, side).t()
    yield aten.addmm.default, tensor(2 * side), tensor(side // 4, side), tensor(2 * side, side).t()
    yield aten.addmm.default, tensor(2 * side), tensor(2, side), tensor(side, 2 * side)
    yield aten.bmm.default, tensor(32, side // 4, 64), tensor(32, side // 4, 64).mT
    yield aten.bmm.default, tensor(32, side // 4, side // 4), tensor(32, side // 4, 64)
    yield aten.bmm.default, tensor(side, 24, 32), tensor(side, 32, 24)


def _convolutions(tensor: Maker, side: int, on_cpu: bool) -> Iterator[Probe]:
    batch = max(side // 64, 1)
    # Channels, filters, image, filter, stride and groups.
    for channels, filters, image, width, stride, groups in (
        (64, 64, (28, 28), 3, 1, 1),
        (256, 256, (4, 4), 3, 1, 1),
        (256, 128, (14, 14), 1, 1, 1),
        (3, 64, (64, 64), 7, 2, 1),
        (128, 128, (512,), 3, 2, 1),
        (96, 96, (28, 28), 3, 1, 96),
    ):
        axes = len(image)
        source, weight = tensor(batch, channels, *image), tensor(filters, channels // groups, *[width] * axes)
        settings = ([stride] * axes, [width // 2] * axes, [1] * axes, False, [0] * axes, groups)
        gradient = aten.convolution.default(source, weight, None, *settings)
        yield aten.convolution.default, source, weight, None, *settings
        yield (
            aten.convolution_backward.default,
            gradient,
            source,
            weight,
            None,
            *settings,
            [True, True, False],
        )


def _attention(tensor: Maker, side: int, on_cpu: bool) -> Iterator[Probe]:
    for batch, length, causal in ((4, side // 4, False), (2, side // 2, True)):
        query = tensor(batch if on_cpu else 8 * batch, 8, length, 64)
        if on_cpu:
            sums = tensor(query.shape[:3], dtype=torch.float32)
            yield aten._scaled_dot_product_flash_attention_for_cpu.default, query, query, query, 0.0, causal
            backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
            yield backward, query, query, query, query, query, sums, 0.0, causal
        elif query.element_size() == 2:
            yield aten._scaled_dot_product_flash_attention.default, query, query, query, 0.0, causal


def _streams(tensor: Maker, rows: int, on_cpu: bool) -> Iterator[Probe]:
    x, row, dtype = tensor(rows, _WIDTH), tensor(_WIDTH), tensor(0).dtype
    column, indices = tensor(rows, 1, dtype=torch.float32), tensor(rows, dtype=torch.int64)
    image, channels = tensor(rows // 2, 16, 8, 8), tensor(16, dtype=torch.float32)
    yield from ((getattr(aten, name).default, x) for name in _UNARY.split())
    yield from ((getattr(aten, name).Tensor, x, x) for name in _BINARY.split())
    yield from ((getattr(aten, name).default, x, x) for name in _GRADIENTS.split())
    yield aten.mul.Tensor, x, row
    yield aten.add.Tensor, x, tensor(_WIDTH, rows).t()
    yield aten.pow.Tensor_Scalar, x, 2
    yield aten.threshold_backward.default, x, x, 0
    yield aten.addcdiv.default, x, x, x
    yield aten.where.self, tensor(x.shape, dtype=torch.bool), x, x
    yield aten.bernoulli_.float, x, 0.9
    yield aten.zero_.default, x
    yield aten.copy_.default, x, x
    yield aten.copy_.default, x, tensor(_WIDTH, rows).t()
    yield aten.cat.default, [x, x], 1
    yield aten.sum.dim_IntList, x, [0]
    yield aten.sum.dim_IntList, x, [1]
    yield aten.cumsum.default, x, 1
    yield aten.topk.default, x, 4
    yield aten._softmax.default, x, 1, False
    yield aten._softmax_backward_data.default, x, x, 1, dtype
    yield aten.native_layer_norm.default, x, [_WIDTH], row, row, 1e-5
    yield aten.native_layer_norm_backward.default, x, x, [_WIDTH], column, column, row, row, [True] * 3
    yield aten.native_batch_norm.default, image, *[channels] * 4, True, 0.1, 1e-5
    yield aten.native_batch_norm_backward.default, image, image, *[channels] * 5, True, 1e-5, [True] * 3
    pooled, places = aten.max_pool2d_with_indices.default(image, [3, 3], [2, 2], [1, 1])
    yield aten.max_pool2d_with_indices.default, image, [3, 3], [2, 2], [1, 1]
    yield (
        aten.max_pool2d_with_indices_backward.default,
        pooled,
        image,
        [3, 3],
        [2, 2],
        [1, 1],
        [1, 1],
        False,
        places,
    )
    yield aten.embedding.default, tensor(4096, _WIDTH), indices
    yield aten.index.Tensor, x, [indices]
    yield aten.index_add_.default, x, 0, indices, x
    yield aten.embedding_dense_backward.default, x, indices, 4 * rows, -1, False
    yield aten.t.default, x


def _op(probe: Probe, device: str) -> Op:
    """Every operand has a storage of its own, but for a result that is the first argument or a view of it."""
    operator, *given = probe
    signature, result = signature_of(operator), operator(*given)

    def placed(values: list[Any]) -> Any:
        def move(atom: Atom) -> Atom:
            return replace(atom, device=device) if isinstance(atom, TensorSpec) else atom

        return map_atoms(tuple(describe(value, []) for value in values), move)

    args, outputs = (
        placed(signature.bind(tuple(given), {})),
        placed([result] if signature.results == 1 else result),
    )
    call = Call(signature.name, signature.overload, args, outputs, signature.writes)
    specs = call.input_tensors + call.output_tensors
    operands = [Operand(number, number, 0, Content(spec.span_bytes)) for number, spec in enumerate(specs)]
    inputs, results = operands[: len(call.input_tensors)], operands[len(call.input_tensors) :]
    if signature.writes or operator.is_view:
        results[0] = inputs[0] if signature.writes else inputs[0]._replace(tensor=len(operands))
    return Op(call, tuple(inputs), tuple(results))
