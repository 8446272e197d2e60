"""The backend that `scaled_dot_product_attention` gets on each target."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import msgspec
import pytest
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchtwin.estimator import Settings, estimate_on_gpu, for_cuda, price
from torchtwin.hardware.gpus import catalog
from torchtwin.recorder.fake.in_process import record_rank

A100, H100, T4 = "a100-sxm4-80gb", "h100-sxm", "t4"
CUDNN, FLASH, MATH = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH
EFFICIENT = SDPBackend.EFFICIENT_ATTENTION
MASKED_GQA = {"kv_heads": 4, "masked": True}


def attention(kv_heads=16, masked=False, dropout=0.0, within=nullcontext, length=2048, layers=1, trains=True):
    def build():
        options = {"device": "cuda", "dtype": torch.half, "requires_grad": trains}
        query, key, value = (
            torch.empty(2, heads, length, 64, **options) for heads in (16, kv_heads, kv_heads)
        )
        mask = torch.ones(length, length, dtype=torch.bool, device="cuda") if masked else None

        def step():
            result = query
            for _ in range(layers):
                with within():
                    result = F.scaled_dot_product_attention(
                        result, key, value, mask, dropout, enable_gqa=True
                    )
            if trains:
                torch.autograd.grad(result, (query, key, value), result)

        return step

    return build


def twin_of(release="2.13.0", **options):
    twin = record_rank(attention(**options), skip=0)
    return replace(twin, environment=msgspec.structs.replace(twin.environment, torch_version=release))


def backends(twin, *boards):
    steps = (price(for_cuda(twin, twin.rank().typical_step), catalog.gpu(board)).step for board in boards)
    return [
        " ".join({call.backend for call in step.program.calls if getattr(call, "backend", None)})
        for step in steps
    ]


def estimate(twin, board):
    return estimate_on_gpu(for_cuda(twin, twin.rank().typical_step), catalog.gpu(board), Settings())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ["cudnn", "flash", "efficient"]),
        ({"masked": True}, ["cudnn", "efficient", "efficient"]),
        ({"kv_heads": 4}, ["cudnn", "flash", "math"]),
        (MASKED_GQA, ["cudnn", "math", "math"]),
        ({**MASKED_GQA, "release": "2.14.1+cu130"}, ["cudnn", "efficient", "efficient"]),
        ({"dropout": 0.1}, ["flash", "flash", "efficient"]),
        ({"dropout": 0.125}, ["cudnn", "flash", "efficient"]),
        ({"dropout": 0.1, "release": "2.11.0"}, ["cudnn", "flash", "efficient"]),
        ({"within": partial(sdpa_kernel, [FLASH, MATH])}, ["flash", "flash", "math"]),
        ({"within": partial(sdpa_kernel, [CUDNN, MATH])}, ["cudnn", "math", "math"]),
        ({"within": partial(sdpa_kernel, [EFFICIENT, CUDNN], True)}, ["efficient"] * 3),
        (
            {**MASKED_GQA, "within": partial(sdpa_kernel, [CUDNN, FLASH, EFFICIENT, MATH], True)},
            ["cudnn", "cudnn", "math"],
        ),
    ],
)
def test_the_backend_on_hopper_ampere_and_turing(options, expected):
    assert backends(twin_of(**options), H100, A100, T4) == expected


def test_deterministic_algorithms_rule_cudnn_out():
    torch.use_deterministic_algorithms(True)
    try:
        assert backends(twin_of(), H100) == ["flash"]
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_gpu_like_the_recording_one_keeps_what_was_recorded():
    twin = twin_of(**MASKED_GQA)
    environment = msgspec.structs.replace(twin.environment, device_name="NVIDIA H100 80GB HBM3")
    captured = replace(twin, origin="capture", environment=environment)
    assert backends(captured, H100, "b200", A100) == ["", "", "math"]


@pytest.mark.parametrize("options", [{}, {"layers": 3}, {"dropout": 0.25, "layers": 2}, {"trains": False}])
def test_the_fallback_costs_what_pytorchs_math_backend_does(options):
    fused = twin_of(**MASKED_GQA, **options)
    spelled_out = twin_of(**MASKED_GQA, **options, within=partial(sdpa_kernel, MATH))
    ours, theirs, on_hopper = estimate(fused, A100), estimate(spelled_out, A100), estimate(fused, H100)
    assert ours.step_ms == pytest.approx(theirs.step_ms, rel=0.03)
    assert ours.peak_memory_bytes == pytest.approx(theirs.peak_memory_bytes, rel=0.05)
    assert on_hopper.peak_memory_bytes < ours.peak_memory_bytes / 10
    assert ["math backend" in " ".join(each.warnings) for each in (ours, on_hopper)] == [True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"masked": True}, {"kv_heads": 4}, MASKED_GQA, {"dropout": 0.1}])
def test_pytorch_makes_the_same_choice(options):
    board = catalog.board_called(torch.cuda.get_device_name())
    if board is None:
        pytest.skip("this GPU is not a known target")
    (backend,) = backends(twin_of(str(torch.__version__), length=256, **options), board)
    with torch.autograd.profiler.profile() as profile:
        attention(length=256, **options)()()
    ran = {event.name for event in profile.function_events if "_scaled_dot_product" in event.name}
    assert any(backend in name for name in ran)
