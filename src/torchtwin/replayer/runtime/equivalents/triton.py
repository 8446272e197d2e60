"""The stand-in for a Triton kernel: the same products, and the same bytes of the same tensors."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_DTYPES = (torch.float64, *[torch.float32] * 3, torch.bfloat16, torch.float16, *[torch.bfloat16] * 3)
"""In the order of `ops.triton.PRECISIONS`."""
_TF32, _NARROWING = (2, 3), {6: 2, 7: 2, 8: 4}
"""Eight and four bits run as 16, on so many times fewer elements."""
_MOST_RESULTS = 2**26
_HEAD_WIDTH = 128


def launch(
    inputs: list[Tensor],
    outputs: list[Tensor],
    grid: list[int],
    read: list[int],
    written: list[int],
    requested: int,
    instructions: int,
    flops: int,
    uncounted_flops: int,
    gemms: list[int],
    attention: list[int],
    is_derived: bool,
) -> None:
    sources = [
        _part(tensor, nbytes) for tensor, nbytes in zip([*inputs, *outputs], read, strict=False) if nbytes
    ]
    targets = [_part(tensor, nbytes) for tensor, nbytes in zip(outputs, written, strict=False) if nbytes]
    device = [*inputs, *outputs][0].device
    if not (attention or gemms):  # what it reaches through a table of addresses
        sources += [torch.empty(nbytes, dtype=torch.uint8, device=device) for nbytes in read[-1:] if nbytes]
        targets += [
            torch.empty(nbytes, dtype=torch.uint8, device=device) for nbytes in written[-1:] if nbytes
        ]
    with torch.no_grad():
        if attention or gemms:
            for at in range(0, len(gemms), 5):
                _multiply(list(inputs), targets, device, *gemms[at : at + 5])
            if attention:
                _attend(list(inputs), device, max(read), *attention)
            sources = []
        _stream(sources, targets)


def _part(tensor: Tensor, nbytes: int) -> Tensor:
    """As much of it as the kernel touches."""
    count = max(nbytes // tensor.itemsize, 1)
    if count >= tensor.numel():
        return tensor.view(-1) if tensor.is_contiguous() else tensor
    return tensor.as_strided((count,), (1,))


def _stream(sources: list[Tensor], targets: list[Tensor]) -> None:
    """Each target is made from up to two sources like it, in a way that keeps its values in range."""
    for target in targets:
        own = [each for each in sources if each.data_ptr() == target.data_ptr()]
        alike = [
            each
            for each in sources
            if (each.shape, each.dtype) == (target.shape, target.dtype)
            and each.untyped_storage().data_ptr() != target.untyped_storage().data_ptr()
        ]
        is_real = target.is_floating_point() and target.itemsize > 1
        used = ([target] * bool(own) + alike)[:2] if is_real else []
        sources = [each for each in sources if not any(each is other for other in used + own)]
        if not used:
            target.fill_(0.5 if is_real else 0)
        elif len(used) == 1:
            torch.neg(used[0], out=target)
        else:
            torch.maximum(*used, out=target)
    for source in sources:
        (source.view(torch.uint8) if source.itemsize == 1 else source).amax()


def _matrix(spare: list[Tensor], dtype: torch.dtype, device: torch.device, *shape: int) -> Tensor:
    """In one of the kernel's own tensors if it can be, which is then no longer spare."""
    count = torch.Size(shape).numel()
    fitting = [
        at
        for at, each in enumerate(spare)
        if each.dtype == dtype and each.numel() >= count and all(each.stride())
    ]
    if not fitting:
        return torch.zeros(shape, dtype=dtype, device=device)
    return spare.pop(min(fitting, key=lambda at: spare[at].numel())).as_strided((count,), (1,)).view(shape)


def _multiply(
    inputs: list[Tensor],
    targets: list[Tensor],
    device: torch.device,
    precision: int,
    batch: int,
    m: int,
    n: int,
    k: int,
) -> None:
    dtype, k = _DTYPES[precision], max(k // _NARROWING.get(precision, 1), 1)
    left, right = _matrix(inputs, dtype, device, batch, m, k), _matrix(inputs, dtype, device, batch, k, n)
    # A result that the kernel never stores, such as logits that it reduces at once, is made in parts.
    count = batch * m * n
    stored = [
        at
        for at, each in enumerate(targets)
        if each.dtype == dtype and each.shape >= (count,) and each.dim() == 1
    ]
    rows = m if stored else min(max(_MOST_RESULTS // (batch * n), 1), m)
    if stored:
        result, targets[stored[0]] = targets[stored[0]][:count], targets[stored[0]][count:]
    else:
        result = torch.empty(batch * rows * n, dtype=dtype, device=device)
    was = torch.backends.cuda.matmul.allow_tf32 if device.type == "cuda" else None
    if was is not None:
        torch.backends.cuda.matmul.allow_tf32 = precision in _TF32
    for part in left.split(rows, 1) * (3 if precision == _TF32[0] else 1):
        result[: batch * part.shape[1] * n].view(batch, -1, n).baddbmm_(part, right, beta=0, alpha=1 / k)
    if was is not None:
        torch.backends.cuda.matmul.allow_tf32 = was


def _attend(
    inputs: list[Tensor],
    device: torch.device,
    most_read: int,
    precision: int,
    tiles: int,
    queries: int,
    keys: int,
    width: int,
) -> None:
    dtype, side = _DTYPES[precision], min(max(width // 16 * 8, 8), _HEAD_WIDTH)
    # As many distinct keys as the kernel reads, and as many queries as make up its FLOPs.
    heads = min(max(most_read // (keys * side * dtype.itemsize), 1), tiles)
    rows = max(round(tiles * queries * width / (2 * side * heads * _NARROWING.get(precision, 1))), 1)
    key, value, query = (
        _matrix(inputs, dtype, device, 1, heads, length, side) for length in (keys, keys, rows)
    )
    scaled_dot_product_attention(query, key, value)
