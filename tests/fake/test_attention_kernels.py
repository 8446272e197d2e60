"""FlashAttention without its packages, and flex_attention, on the fake device."""

import importlib.metadata
import importlib.util

import pytest
import torch
from torch.nn.attention import flex_attention as flex

from torchtwin.fake_cuda.device import FakeDevice
from torchtwin.ops import Cuda, family, flops, kernels_of, moved_bytes
from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.rehearsal import rehearse
from torchtwin.twin import lifetimes
from torchtwin.twin.passes.anonymity import anonymize

HOPPER = Cuda({"bf16": 4096, "fp32": 256})
PAIR = 14 * 4 * 32
"""The FLOPs of a query and a key in training, with 4 heads of 32."""


def leaf(*shape):
    return torch.empty(*shape, device="cuda", dtype=torch.bfloat16, requires_grad=True)


def offsets(*ends):
    return torch.tensor([0, *ends], dtype=torch.int32, device="cuda")


def recorded(step):
    return record_rank(lambda: step, skip=0)


def attentions(twin):
    return [op.call for op in twin.rank().typical_step.program if family(op.call) == "attention"]


def replayed(twin):
    step = twin.rank().typical_step
    script = rehearse(step.program, lifetimes(step.program), "cpu", ReplayOptions(), communicate=False)
    assert script.skipped == {}
    return {step.program[index].call.name for index in script.substituted}


def two():
    return importlib.import_module("flash_attn")


def three():
    return importlib.import_module("flash_attn_interface")


def packed(function, *inputs):
    return function(*inputs, offsets(100, 128), offsets(100, 128), 100, 100)


def varlen():
    return importlib.import_module("torch.nn.attention.varlen").varlen_attn


UNEVEN = 100**2 + 28**2
CALLS = {
    "grouped": (lambda: two().flash_attn_func(leaf(2, 64, 4, 32), *leaf(2, 2, 96, 2, 32)), 2 * 64 * 96),
    "qkv": (lambda: two().flash_attn_qkvpacked_func(leaf(2, 64, 3, 4, 32), causal=True), 2 * 64**2),
    "kv": (lambda: two().flash_attn_kvpacked_func(leaf(2, 64, 4, 32), leaf(2, 8, 2, 1, 32)), 2 * 64 * 8),
    "varlen": (lambda: packed(two().flash_attn_varlen_func, *leaf(3, 128, 4, 32)), UNEVEN),
    "varlen_kv": (
        lambda: packed(two().flash_attn_varlen_kvpacked_func, leaf(128, 4, 32), leaf(128, 2, 4, 32)),
        UNEVEN,
    ),
    "varlen_qkv": (
        lambda: two().flash_attn_varlen_qkvpacked_func(leaf(128, 3, 4, 32), offsets(100, 128), 100),
        UNEVEN,
    ),
    "three": (lambda: three().flash_attn_func(*leaf(3, 2, 64, 4, 32), window_size=(7, 0)), 2 * 64**2),
    "three_varlen": (lambda: packed(three().flash_attn_varlen_func, *leaf(3, 128, 4, 32)), UNEVEN),
    "pytorchs_varlen": (lambda: packed(varlen(), *leaf(3, 128, 4, 32)), UNEVEN),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_form_of_flash_attention_is_counted_and_replayed(name):
    attend, pairs = CALLS[name]
    twin = recorded(lambda: attend().sum().backward())
    calls = attentions(twin)
    assert sum(map(flops, calls)) == PAIR * pairs
    assert {kernel.native for call in calls for kernel in kernels_of(call, HOPPER)} == {"three" in name}
    assert replayed(twin) == {call.name for call in calls}
    assert ("flash-attention-assumed" in [note.code for note in twin.notes]) == ("pytorchs" not in name)


def test_a_window_is_priced_on_the_keys_in_it():
    def step():
        two().flash_attn_func(*leaf(3, 1, 8192, 4, 32), causal=True, window_size=(4095, 0))

    (kernel,) = kernels_of(attentions(recorded(step))[0], HOPPER)
    assert (kernel.keys, kernel.causal) == (sum(min(at + 1, 4096) for at in range(8192)) // 8192, False)


def test_decoding_reads_only_what_the_cache_holds():
    def step():
        lengths = torch.tensor([99, 299], dtype=torch.int32, device="cuda")
        caches, new = leaf(2, 2, 4096, 2, 32).detach(), leaf(2, 2, 1, 2, 32).detach()
        two().flash_attn_with_kvcache(leaf(2, 1, 4, 32), *caches, *new, cache_seqlens=lengths, causal=True)

    twin = recorded(step)
    (call,) = attentions(twin)
    assert flops(call) == 4 * 4 * 32 * 400
    assert moved_bytes(call) == pytest.approx(400 * 2 * 2 * 32 * 2, rel=0.03)
    assert replayed(twin) == {call.name}


def test_padding_is_taken_out_and_put_back_round_rotary_embeddings():
    def step():
        padding, rotary = (
            importlib.import_module(f"flash_attn.{n}") for n in ("bert_padding", "layers.rotary")
        )
        mask = (torch.arange(100) < torch.tensor([[100], [28]])).cuda()
        qkv = rotary.RotaryEmbedding(32)(leaf(2, 100, 3, 4, 32) * 2)
        rows, indices, starts, longest, _ = padding.unpad_input(qkv, mask)
        out = two().flash_attn_varlen_qkvpacked_func(rows, starts, longest)
        padding.pad_input(out, indices, 2, 100).sum().backward()

    twin = recorded(step)
    assert sum(map(flops, attentions(twin))) == PAIR * UNEVEN
    assert "torchtwin::rotary_in_place" in replayed(twin)


def test_flash_attention_refuses_what_its_kernels_do():
    with FakeDevice(), pytest.raises(RuntimeError, match=r"got torch\.float32"):
        two().flash_attn_func(*leaf(3, 1, 8, 4, 32).float())


@pytest.mark.parametrize(
    ("setting", "found"), [("", [True, True]), ("2", [True, False]), ("none", [False] * 2)]
)
def test_the_packages_are_found_only_on_the_fake_device_and_can_be_withheld(monkeypatch, setting, found):
    def look():
        names = {"flash_attn": "flash-attn", "flash_attn_interface": "flash-attn-3"}
        specs = [importlib.util.find_spec(name) is not None for name in names]
        assert specs == [any(importlib.metadata.distributions(name=name)) for name in names.values()]
        return specs

    monkeypatch.setenv("TORCHTWIN_FLASH_ATTN", setting)
    with FakeDevice():
        assert look() == found
    assert look() == [False, False]


def test_an_installed_package_lends_its_other_modules_and_is_not_warned_of(tmp_path, monkeypatch):
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn/__init__.py").write_text("import flash_attn_2_cuda")
    (tmp_path / "flash_attn/its_own.py").write_text("ANSWER = 2")
    monkeypatch.syspath_prepend(tmp_path)

    def step():
        assert importlib.import_module("flash_attn.its_own").ANSWER == 2
        assert importlib.util.find_spec("flash_attn_interface") is None
        CALLS["qkv"][0]()

    twin = recorded(step)
    assert len(attentions(twin)) == 1 and not twin.notes


def masks(device):
    documents = torch.tensor([[0] * 70 + [1] * 150 + [2] * 80, [0] * 300], device=device)
    slopes = torch.tensor([0.5, 2.0], device=device)
    return {
        "window": lambda b, h, q, k: (q >= k) & (q - k < 100),
        "band": lambda b, h, q, k: ((q - k).abs() <= 40 * (h + 1)) | (k < 4),
        "documents": flex.and_masks(
            lambda b, h, q, k: q >= k, lambda b, h, q, k: documents[b, q] == documents[b, k]
        ),
        "others": lambda b, h, q, k: ~(documents[b][q] != documents[b][k]),
        "prefix": lambda b, h, q, k: torch.where(k < 64, k >= 0, q // 50 > k // 50),
        "dilated": lambda b, h, q, k: ((q - k) % 97 == 0) & (q * k > 5000),
        "floats": lambda b, h, q, k: (q - k) * slopes[h] < 33.3,
        "all": flex.noop_mask,
    }


@pytest.mark.parametrize("name", masks("cpu"))
def test_a_compiled_block_mask_has_pytorchs_own_values(name):
    def parts(make, device):
        made = make(masks(device)[name], 2, 2, 300, 290, device=device, BLOCK_SIZE=(32, 16))
        return [each.tolist() for each in made.as_tuple() if isinstance(each, torch.Tensor)]

    with FakeDevice() as device:
        found = parts(torch.compile(flex.create_block_mask, fullgraph=True), "cuda")
    assert found == parts(flex.create_block_mask, "cpu") and not device.notes


def test_a_mask_of_many_billion_pairs_is_counted():
    with FakeDevice():
        made = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, 2**16, 2**16, device="cuda")
        assert (made.kv_num_blocks.sum().item(), made.full_kv_num_blocks.sum().item()) == (
            512,
            512 * 511 // 2,
        )


def flex_step(wrap):
    def step():
        make, attend = wrap(flex.create_block_mask), wrap(flex.flex_attention)
        mask = make(lambda b, h, q, k: (q >= k) & (q - k < 128), None, None, 512, 512, device="cuda")
        cap = lambda score, b, h, q, k: 30 * torch.tanh(score / 30)  # noqa: E731
        attend(leaf(2, 4, 512, 32), *leaf(2, 2, 2, 512, 32), cap, mask, enable_gqa=True).sum().backward()

    return step


def test_compiled_flex_attention_costs_the_blocks_that_its_mask_leaves():
    twin = recorded(flex_step(lambda function: torch.compile(function)))
    for each in (twin, anonymize(twin)):
        assert sum(map(flops, attentions(each))) == PAIR * 2 * 7 * 128**2
    assert kernels_of(attentions(twin)[0], HOPPER)[0].score_work > 2
    assert replayed(twin) == {
        f"torchtwin::{n}" for n in ("block_mask", "flex_attention", "flex_attention_backward")
    }


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_uncompiled_flex_attention_multiplies_every_pair():
    twin = recorded(flex_step(lambda function: function))
    assert not attentions(twin)
    assert sum(flops(op.call) for op in twin.rank().typical_step.program) == PAIR * 2 * 512**2
