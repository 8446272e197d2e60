import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchtwin.estimator.kernels.prices import Prices
from torchtwin.hardware.gpus import catalog
from torchtwin.ops import Call, Cuda, Tf32, Unknown, entries, flops, kernels_of, moved_bytes, tensor_spec

boards = st.sampled_from([name for name in catalog.boards() if name != "p4"])
sizes = st.integers(1, 700).map(lambda size: 8 * size)


def half(*shape, strides=None):
    return tensor_spec("float16", shape, strides, "cuda")


def single(*shape):
    return tensor_spec("float32", shape, None, "cuda")


MAKERS = {
    "mm": lambda a, b, c: (half(a, c), half(c, b)),
    "bmm": lambda a, b, c: (single(a // 8, b, c), single(a // 8, c, 64)),
    "convolution": lambda a, b, c: (half(a // 8, b, 14, 14), half(c, b, 3, 3)),
    "_scaled_dot_product_flash_attention": lambda a, b, c: (
        half(a // 8, 4, b, 64),
        *[half(a // 8, 4, c, 64)] * 2,
    ),
    "add": lambda a, b, c: (half(a, b, c), half(c)),
    "_softmax": lambda a, b, c: (half(a, b, c), -1),
    "native_layer_norm": lambda a, b, c: (single(a, b, c), (c,)),
    "sum": lambda a, b, c: (single(a, b, c), (0,)),
}


def times_us(board, *calls, tf32=Tf32()):  # noqa: B008
    gpu = catalog.gpu(board)
    return (
        Prices.of([kernels_of(call, Cuda(gpu.spec.flops_per_cycle, tf32)) for call in calls], gpu)
        .at(gpu.spec.clock_mhz)
        .time_us[:-1]
    )


@pytest.mark.parametrize("name", MAKERS)
@given(boards, st.tuples(sizes, sizes, sizes), st.integers(0, 2), sizes)
def test_more_work_never_takes_less_time_and_nothing_beats_the_roofline(name, board, shape, axis, extra):
    grown = [size + extra * (place == axis) for place, size in enumerate(shape)]
    small, large = (Call(f"aten::{name}", "", MAKERS[name](*each)) for each in (shape, grown))
    spec, (small_us, large_us) = catalog.boards()[board], times_us(board, small, large)
    assert large_us >= small_us * (1 - 1e-9)
    assert small_us >= flops(small) / spec.peak_flops("fp16") * 1e6 * (1 - 1e-9)
    assert small_us >= moved_bytes(small) / (spec.memory_gb_per_s * 1e3) * (1 - 1e-9)


def test_a_tile_beyond_a_full_wave_costs_far_more_than_its_share():
    full, over = (Call("aten::mm", "", (half(m, 4096), half(4096, 256 * 12))) for m in (128 * 9, 128 * 10))
    full_us, over_us = times_us("a100-sxm4-80gb", full, over)
    assert over_us / full_us > 1.2


def test_each_narrower_precision_is_faster():
    def product(dtype):
        return Call("aten::mm", "", (tensor_spec(dtype, (8192, 8192), None, "cuda"),) * 2)

    fp32, bf16, fp8 = times_us("h100-sxm", *map(product, ("float32", "bfloat16", "float8_e4m3fn")))
    (tf32,) = times_us("h100-sxm", product("float32"), tf32=Tf32(gemms=True))
    assert fp32 > 3 * tf32 > 4 * bf16 > 5 * fp8


def test_odd_rows_and_strides_cost_more():
    even, odd = (Call("aten::mm", "", (half(8192, 768), half(768, n))) for n in (50304, 50257))
    plain, turned = (
        Call("aten::add", "", (half(8192, 8192), half(8192, 8192, strides=s))) for s in (None, (1, 8192))
    )
    even_us, odd_us, plain_us, turned_us = times_us("a100-sxm4-80gb", even, odd, plain, turned)
    assert odd_us > 1.4 * even_us
    assert turned_us > 1.2 * plain_us


shapes = st.lists(st.integers(0, 5), max_size=4).map(tuple)
atoms = st.builds(tensor_spec, st.sampled_from(["float32", "int64"]), shapes) | st.sampled_from(
    [None, Unknown(), 0, 2]
)


@settings(max_examples=25)
@given(st.lists(atoms | shapes | st.lists(atoms, max_size=2).map(tuple), max_size=6).map(tuple))
def test_any_damaged_call_has_a_finite_price(arguments):
    times = times_us("h100-sxm", *(Call(f"aten::{name}", None, arguments) for name in entries.TABLE))
    assert np.isfinite(times).all()
    assert (times >= 0).all()


def test_cudnns_attention_is_faster_than_flash_on_hopper():
    call = Call("aten::_scaled_dot_product_flash_attention", "", (half(4, 16, 4096, 128),) * 3)
    gpu = catalog.gpu("h100-sxm")
    kernels = [
        kernels_of(call, Cuda(gpu.spec.flops_per_cycle, backend=backend)) for backend in (None, "cudnn")
    ]
    flash, cudnn, _ = Prices.of(kernels, gpu).at(gpu.spec.clock_mhz).time_us
    assert 1.3 < flash / cudnn < 2.2


def test_work_that_hides_inside_an_operator_is_priced():
    rows, turned, number = half(8192, 4096), half(8192, 4096, strides=(1, 8192)), tensor_spec("float16", ())
    mask, positions = (tensor_spec(dtype, (8192,), None, "cuda") for dtype in ("bool", "int64"))
    pairs = [
        [("native_layer_norm", (each, (4096,))) for each in (rows, turned)],
        [(name, (rows, mask, 0)) for name in ("masked_fill_", "masked_fill")],
        [("index_select", (each, 0, positions)) for each in (rows, half(8192, 4095))],
        [("mul", (rows, each)) for each in (number, half())],
        [("index_put_", (rows, (positions,), rows, accumulates)) for accumulates in (False, True)],
    ]
    for pair in pairs:
        plain_us, more_us = times_us("h100-sxm", *(Call(f"aten::{name}", "", args) for name, args in pair))
        assert more_us > 1.1 * plain_us, pair
