"""Launches in a twin. It needs no Triton: `ir` holds what Triton 3.8 makes of three of `kernels.py`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from torch.utils.flop_counter import FlopCounterMode

import torchtwin
from tests.support import program_of, recorded, replayed_here
from torchtwin.ops import Cuda, Family, family, flops, kernels_of, traffic
from torchtwin.ops.triton import is_launch
from torchtwin.replayer.binding import Slot, plain_arguments
from torchtwin.replayer.runtime.equivalents import triton as stand_in
from torchtwin.triton_kernels.flow import Kernel
from torchtwin.triton_kernels.launches import announce, bind

KERNELS = {path.stem: Kernel(path.read_text()) for path in (Path(__file__).parent / "ir").iterdir()}
M, N, K, HEADS, LENGTHS = 250, 384, 64, 2, (256, 64)
FLOPS = [0, 2 * M * N * K, sum(4 * HEADS * 128 * each * (each + 64) // 2 for each in LENGTHS)]


def new(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def launch(name, grid, *arguments, known=True):
    def values_of(tensor):
        return tensor.view(torch.uint8).numpy() if known and not tensor.is_floating_point() else None

    announce(name, KERNELS[name], *bind(grid, arguments, values_of), lambda work: None)


def step(known=True):
    a, product = torch.empty(M, K, dtype=torch.bfloat16), torch.empty(M, N, dtype=torch.bfloat16)
    launch("add", (16, 1, 1), new(M, K), new(M, K), a, M * K)
    launch("matmul", (6, 1, 1), a, new(K, N), product, M, N, K)
    heads = [new(HEADS, 320, 128) for _ in range(4)]
    launch("causal_attention", (4, 2, HEADS), *heads, torch.tensor([0, 256, 320]), 320, known=known)
    return product.sum()


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("launches"), step)


def launches(path):
    return [op.call for op in program_of(path) if is_launch(op.call)]


def test_their_work(twin):
    calls = launches(twin)
    assert list(map(family, calls)) == [Family.TRITON, Family.GEMM, Family.ATTENTION]
    assert list(map(flops, calls)) == FLOPS
    assert list(map(traffic, calls[:2])) == [(4 * M * K, 2 * M * K), (2 * (M + N) * K, 2 * M * N)]
    estimate = torchtwin.estimate(twin, "a100-sxm4-80gb")
    assert estimate.step_ms > 0
    assert estimate.unmodelled_share == 0


def test_a_stand_in_does_the_same_products_and_writes_the_results(twin):
    for call in launches(twin):
        tensors = [torch.ones(each.shape, dtype=getattr(torch, each.dtype)) for each in call.input_tensors]
        tensors[-1].fill_(torch.nan)
        arguments = plain_arguments(call)
        arguments[:2] = ([tensors[Slot(*slot).operand] for slot in slots] for slots in arguments[:2])
        attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        formulas = {
            attention: lambda q, k, *_, **__: 4 * q.numel() * k[2],
            torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * a.numel() * b[2],
        }
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            stand_in.launch(*arguments)
        assert counter.get_total_flops() == pytest.approx(flops(call), rel=0.01)
        assert tensors[-1].isfinite().all()


def test_a_replay_lists_them_as_substituted(twin):
    result = replayed_here(twin)
    assert not result.skipped
    assert {each.op for each in result.substituted} == {f"triton::{name}" for name in KERNELS}


def test_an_anonymous_benchmark_keeps_the_work_and_not_the_names(twin, tmp_path):
    torchtwin.convert(twin, tmp_path / "a.twin", anonymize=True)
    assert [(call.name, flops(call)) for call in launches(tmp_path / "a.twin")] == [
        (f"triton::kernel{at + 1}", count) for at, count in enumerate(FLOPS)
    ]
    assert len(torchtwin.generate(twin, tmp_path / "out", anonymize=True, seconds=0).substituted) == 3
    assert not any(b"causal_attention" in each.read_bytes() for each in (tmp_path / "out").rglob("*.*"))
    done = subprocess.run(
        [sys.executable, tmp_path / "out/benchmark.py", "--json"], capture_output=True, check=True
    )
    assert json.loads(done.stdout)["step_ms"] > 0


def test_one_whose_work_is_unknown_is_left_out_of_a_replay(tmp_path):
    path = recorded(tmp_path, lambda: step(known=False))
    assert [each.op for each in replayed_here(path).skipped] == ["triton::causal_attention"]


@pytest.mark.parametrize(
    "odd", [None, -7, 2**63 - 1, "text", (), (99, 1, 1, 1, 1), (4, 0, -1, 2.5, None), (4,) * 7]
)
def test_a_strangers_numbers_are_borne(twin, odd):
    for call in launches(twin):
        for at in range(len(call.args)):
            changed = replace(call, args=(*call.args[:at], odd, *call.args[at + 1 :]))
            assert min(flops(changed), *traffic(changed)) >= 0
            assert all(min(each) >= 0 for each in kernels_of(changed, Cuda({"bf16": 2048, "fp32": 128})))
