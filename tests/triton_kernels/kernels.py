"""Kernels in the styles that people write."""

import triton
import triton.language as tl


@triton.jit
def add(x, y, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < count) + tl.load(y + at, at < count), at < count)


@triton.jit
def softmax(x, out, rows, columns, BLOCK: tl.constexpr):
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.arange(0, BLOCK)
        values = tl.load(x + row * columns + at, at < columns, other=-float("inf"))
        powers = tl.exp(values - tl.max(values, 0))
        tl.store(out + row * columns + at, powers / tl.sum(powers, 0), at < columns)


@triton.jit
def locked_sum(x, total, lock, BLOCK: tl.constexpr):
    values = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    tl.store(total + tl.arange(0, BLOCK), tl.load(total + tl.arange(0, BLOCK)) + values)
    tl.atomic_xchg(lock, 0)


@triton.autotune([triton.Config({"TILE": tile}) for tile in (32, 256, 128)], key=["m", "n", "k"])
@triton.heuristics({"IS_EVEN": lambda args: args["k"] % 32 == 0})
@triton.jit
def matmul(a, b, out, m, n, k, TILE: tl.constexpr, IS_EVEN: tl.constexpr, PRECISION: tl.constexpr = "tf32"):
    tl.static_assert(TILE <= 128)
    across = tl.cdiv(n, TILE)
    rows = tl.program_id(0) // across * TILE + tl.arange(0, TILE)
    columns = tl.program_id(0) % across * TILE + tl.arange(0, TILE)
    inner = tl.arange(0, 32)
    a += (rows % m)[:, None] * k + inner[None, :]
    b += inner[:, None] * n + (columns % n)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, 32):
        if IS_EVEN:
            left, right = tl.load(a), tl.load(b)
        else:
            left, right = tl.load(a, inner[None, :] < k - start, 0), tl.load(b, inner[:, None] < k - start, 0)
        total = tl.dot(left, right, total, input_precision=PRECISION)
        a += 32
        b += 32 * n
    tl.store(out + rows[:, None] * n + columns[None, :], total, (rows < m)[:, None] & (columns < n)[None, :])


@triton.jit
def persistent_matmul(a, b, out, m, n, k):
    """`a` and `b` are descriptors."""
    result = tl.make_tensor_descriptor(out, [m, n], [n, 1], [128, 128])
    for tile in range(tl.program_id(0), tl.cdiv(m, 128) * tl.cdiv(n, 128), tl.num_programs(0)):
        row, column = tile // tl.cdiv(n, 128) * 128, tile % tl.cdiv(n, 128) * 128
        total = tl.zeros((128, 128), tl.float32)
        for start in range(0, k, 64):
            total += tl.dot(a.load([row, start]), b.load([column, start]).T)
        result.store([row, column], total.to(tl.bfloat16))


@triton.jit
def matrix_times_vector(matrix, vector, out, width: tl.constexpr):
    rows, total = tl.program_id(0) * 16 + tl.arange(0, 16), tl.zeros((16,), tl.float32)
    for start in range(0, width, 256):
        at = start + tl.arange(0, 256)
        total += tl.sum(
            tl.load(matrix + rows[:, None] * width + at[None, :]) * tl.load(vector + at)[None, :], 1
        )
    tl.store(out + rows, total)


@triton.jit
def _walk(total, sums, query, k, v, start, stop, WIDTH: tl.constexpr):
    for at in range(start, stop, 64):
        places = (at + tl.arange(0, 64))[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
        powers = tl.exp2(tl.dot(query, tl.trans(tl.load(k + places))))
        sums += tl.sum(powers, 1)
        total = tl.dot(powers.to(tl.bfloat16), tl.load(v + places), total)
    return total, sums


@triton.jit
def causal_attention(q, k, v, out, offsets, tokens, WIDTH: tl.constexpr):
    """Of packed sequences, with the heads outermost."""
    first = tl.load(offsets + tl.program_id(1))
    row = tl.program_id(0) * 64
    if row >= tl.load(offsets + tl.program_id(1) + 1) - first:
        return
    base = (tl.program_id(2) * tokens + first) * WIDTH
    places = base + (row + tl.arange(0, 64))[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    query, total, sums = tl.load(q + places), tl.zeros((64, WIDTH), tl.float32), tl.zeros((64,), tl.float32)
    total, sums = _walk(total, sums, query, k + base, v + base, 0, row, WIDTH)
    total, sums = _walk(total, sums, query, k + base, v + base, row, row + 64, WIDTH)
    tl.store(out + places, total / sums[:, None])


@triton.jit
def count_tokens(experts, counts, ranks, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(ranks + at, tl.atomic_add(counts + tl.load(experts + at), 1))


@triton.jit
def running_sums(counts, offsets, EXPERTS: tl.constexpr):
    at = tl.arange(0, EXPERTS)
    tl.store(offsets + 1 + at, tl.cumsum(tl.load(counts + at), 0))


@triton.jit
def expert_matmul(x, weights, out, offsets, WIDTH: tl.constexpr):
    expert, columns, inner = tl.program_id(0), tl.program_id(1) * 64 + tl.arange(0, 64), tl.arange(0, 64)
    row, stop = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    while row < stop:
        rows, total = row + tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
        for start in range(0, WIDTH, 64):
            left = tl.load(x + rows[:, None] * WIDTH + start + inner[None, :], rows[:, None] < stop)
            right = tl.load(weights + (expert * WIDTH + start + inner[:, None]) * WIDTH + columns[None, :])
            total += tl.dot(left, right)
        tl.store(out + rows[:, None] * WIDTH + columns[None, :], total, rows[:, None] < stop)
        row += 64


@triton.jit
def skipping(x, gates, out):
    places = tl.program_id(0) * 4096 + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tile = tl.load(x + places)
    total = tl.dot(tile, tile)
    if tl.load(gates + tl.program_id(0)) > 0:
        total += tl.dot(tile, tile.T)
    tl.store(out + places, total)


@triton.jit
def scaled_blocks(a, b, scales, out, counter, tiles):
    """Programs draw their tiles from a counter."""
    tile, side = tl.atomic_add(counter, 1), tl.arange(0, 64)
    while tile < tiles:
        places, total = side[:, None] * 64 + side[None, :], tl.zeros((64, 64), tl.float32)
        for block in range(4):
            product = tl.dot(
                tl.load(a + (tile * 4 + block) * 4096 + places), tl.load(b + block * 4096 + places)
            )
            total += product * tl.load(scales + block * 64 + side)[:, None]
        tl.store(out + tile * 4096 + places, total)
        tile = tl.atomic_add(counter, 1)


@triton.jit
def through_addresses(addresses, out):
    source = tl.load(addresses + tl.program_id(0) // 2).to(tl.pointer_type(tl.bfloat16))
    at = tl.arange(0, 1024)
    tl.store(out + tl.program_id(0), tl.sum(tl.load(source + at, at < 1000)))
