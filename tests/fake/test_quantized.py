"""Quantized and grouped GEMMs: their work, their bytes and their stand-ins."""

import importlib
import importlib.util

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.fake.test_attention_kernels import HOPPER, leaf, recorded, replayed
from torchtwin.estimator.workspaces import scratch_bytes
from torchtwin.ops import Call, flops, kernels_of, moved_bytes, operator_of, tensor_spec, uncounted_flops
from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.replayer.runtime.equivalents import quantized
from torchtwin.twin.passes.anonymity import anonymize

K, N = 256, 512


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


def calls(twin):
    return [op.call for op in twin.rank().typical_step.program]


def four_bits(rows):
    source, packed = tensor_spec("bfloat16", (rows, K)), tensor_spec("uint8", (K * N // 2, 1))
    args = (source, packed, (N, K), tensor_spec("float32", (K * N // 64,)), 64, "nf4")
    return Call("bitsandbytes::gemm_4bit", "", args, (tensor_spec("bfloat16", (rows, N)),))


def test_a_large_batch_widens_four_bit_weights_and_a_small_one_reads_them_packed():
    large, small = four_bits(1024), four_bits(1)
    assert (flops(large), flops(small)) == (2 * 1024 * K * N, 2 * K * N)
    assert (scratch_bytes(large), scratch_bytes(small)) == (2 * K * N, 0)
    widening, gemm = kernels_of(large, HOPPER)
    assert (widening.written, gemm.m, gemm.item_bytes) == (2 * K * N, 1024, 2)
    assert kernels_of(small, HOPPER)[0].moved_bytes == K * N * (1 / 2 + 4 / 64) + 2 * (K + N)


@pytest.mark.parametrize("rows", [1, 1024])
def test_the_stand_in_for_four_bits_does_as_many_flops(rows):
    call = four_bits(rows)
    _, options = operator_of(call).equivalent.arguments(call)
    inputs = [torch.ones(spec.shape, dtype=getattr(torch, spec.dtype)) for spec in call.input_tensors[:2]]
    with FlopCounterMode(display=False) as counter:
        result = quantized.multiply(*inputs, **options)
    assert (result.shape, counter.get_total_flops()) == ((rows, N), flops(call))


def test_pytorchs_low_precision_gemms_are_counted_and_replayed():
    def step():
        def narrow(*shape):
            return leaf(*shape).detach().to(torch.float8_e4m3fn)

        def scales(*shape):
            return torch.ones(*shape, device="cuda")

        ends = torch.tensor([32, 32, 96], dtype=torch.int32, device="cuda")
        operands = narrow(128, K), narrow(3, N, K).mT, scales(128), scales(3, N)
        torch._scaled_grouped_mm(*operands, ends, out_dtype=torch.bfloat16)
        out = leaf(4096, N).detach()  # as Inductor calls it
        torch._scaled_mm(
            narrow(4096, K), narrow(N, K).T, scales(()), scales(()), out_dtype=out.dtype, out=out
        )
        packed = torch.empty(N // 8, K // 128, 32, 4, dtype=torch.int32, device="cuda")
        torch._weight_int4pack_mm(leaf(8, K).detach(), packed, 128, leaf(K // 128, N, 2).detach())

    twin = recorded(step)
    assert [count for count in map(flops, calls(twin)) if count] == [2 * m * K * N for m in (96, 4096, 8)]
    assert replayed(twin) >= {"aten::_scaled_grouped_mm", "aten::_weight_int4pack_mm"}


def training(make_layer, make_optimizer=None):
    def build():
        layer = make_layer().to("cuda")
        optimizer = make_optimizer and make_optimizer(layer.parameters())

        def step():
            layer(leaf(1, 64, K)).sum().backward()
            if optimizer:
                optimizer.step()

        return step

    return record_rank(build)


def bnb():
    return importlib.import_module("bitsandbytes")


@needs("bitsandbytes")
@pytest.mark.parametrize("bits", [4, 8])
def test_frozen_layers_of_bitsandbytes_cost_four_flops_a_weight(bits):
    def layer():
        if bits == 4:
            return bnb().nn.Linear4bit(K, N, False, torch.bfloat16)
        return bnb().nn.Linear8bitLt(K, N, False, has_fp16_weights=False, threshold=6.0)

    twin = training(layer)
    for each in (twin, anonymize(twin)):
        assert sum(map(flops, calls(each))) == pytest.approx(4 * 64 * K * N, rel=0.005)
        assert not any(map(uncounted_flops, calls(each)))


@needs("bitsandbytes")
def test_a_paged_optimizers_state_is_not_allocated_on_the_gpu():
    twin = training(
        lambda: torch.nn.Linear(K, N, False, dtype=torch.bfloat16), lambda p: bnb().optim.PagedAdam8bit(p)
    )
    (update,) = [call for call in calls(twin) if "optimizer_update" in call.name]
    assert update.tensor("state1").device == "cpu" and "paged-optimizer" in [note.code for note in twin.notes]
    assert moved_bytes(update) == pytest.approx(10 * K * N, rel=0.01)


@needs("torchao")
def test_torchaos_int4_needs_no_mslk_and_its_int8_multiplies_integers():
    def build():
        ao = importlib.import_module("torchao.quantization")
        layers = [torch.nn.Linear(K, N, False, "cuda", torch.bfloat16) for _ in range(2)]
        ao.quantize_(layers[0], ao.Int4WeightOnlyConfig())
        ao.quantize_(layers[1], ao.Int8DynamicActivationInt8WeightConfig())
        return torch.no_grad()(lambda: [layer(leaf(32, K)) for layer in layers])

    gemms = {call.name: flops(call) for call in calls(record_rank(build)) if flops(call)}
    assert gemms == dict.fromkeys(("mslk::bf16i4bf16_rowwise", "aten::_int_mm"), 2 * 32 * K * N)
