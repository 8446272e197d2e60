"""The fake device, in this process."""

import copy
import re
import threading
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from torchtwin.fake_cuda.autocast import POLICIES, is_cast
from torchtwin.fake_cuda.device import FakeDevice
from torchtwin.fake_cuda.notices import Unsupported
from torchtwin.fake_cuda.placement import device_of
from torchtwin.fake_cuda.rank_setup import RankSetup
from torchtwin.fake_cuda.ranks import FakeRank
from torchtwin.patches import Patches
from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.twin import lifetimes


@pytest.fixture
def device():
    with FakeDevice(count=2) as installed:
        yield installed


def operators(step):
    return [op.call.base_name for op in record_rank(lambda: step, skip=0).rank().typical_step.program]


def unknown(*shape, **options):
    return torch.empty(*shape, device="cuda", requires_grad=True, **options) * 1


def test_undo_leaves_pytorch_as_it_was():
    owners = (torch, torch.Tensor, torch.UntypedStorage, torch.cuda, torch.accelerator, threading.Thread)
    FakeDevice().__enter__().undo()  # the first use imports modules
    before = [dict(vars(owner)) for owner in owners]
    with FakeDevice():
        assert torch.cuda.is_available()
    for owner, names in zip(owners, before, strict=True):
        assert {name: id(value) for name, value in vars(owner).items()} == {
            n: id(v) for n, v in names.items()
        }
    assert not torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize(
    "source",
    [
        "torch.ones(2).cuda()",
        "torch.ones(2).to(0)",
        "torch.ones(2).to(torch.device(0))",
        "torch.zeros(2, device=0).new_ones(3)",
        "torch.tensor([1, 2], device='cuda').new_tensor([3])",
        "torch.ones(2).type(torch.cuda.HalfTensor)",
        "torch.randn(2, device='cuda', generator=torch.Generator('cuda'))",
        "copy.deepcopy(torch.ones(400, 400).cuda())",
        "nn.Linear(2, 2, device='meta').to_empty(device='cuda').weight",
        "torch.add(unknown(9), 1).detach().resize_(99)",
        "torch.eye(3).to_sparse().cuda()",
    ],
)
def test_ways_onto_the_device(device, source):
    tensor = eval(source, {**globals(), "copy": copy})
    assert (tensor.device, tensor.is_cuda, device_of(tensor)) == (torch.device("cuda:0"), True, "cuda")
    assert tensor.cuda() is tensor
    assert device_of(tensor.cpu()) == "cpu"


def test_default_device_and_threads(device):
    torch.cuda.set_device(1)
    with torch.device("cuda"):
        made = [torch.tensor([1.0]), nn.Linear(2, 2).weight]
    thread = threading.Thread(target=lambda: made.append(torch.ones(2).cuda() + 1))
    thread.start()
    thread.join()
    assert [str(tensor.device) for tensor in made] == ["cuda:1"] * 3


def test_a_model_built_on_the_host_takes_no_memory(device):
    before = psutil.Process().memory_info().rss
    model = nn.Sequential(*(nn.Linear(32768, 32768) for _ in range(10))).cuda()
    model(torch.randn(4096, 32768).cuda()).sum().backward()
    assert torch.cuda.memory_allocated() > 80 * 2**30
    assert psutil.Process().memory_info().rss - before < 2**28


def test_what_steers_a_script_is_computed(device):
    mask = torch.tensor([[1, 1, 0], [1, 0, 0]]).cuda()
    assert mask.sum(1).tolist() == [2, 1]
    assert not mask.all()
    assert unknown(2, 3, 5)[mask.bool()].shape == (3, 5)
    assert not device.notes


def test_other_values_are_made_up_with_a_warning(device):
    scores = unknown(64, 8)
    assert scores.sum().item() == 1
    assert torch.isfinite(scores).all()
    assert not torch.isnan(scores.mean())
    assert scores.topk(2).indices.flatten().bincount().tolist() == [16] * 8
    assert scores.topk(2).indices.histc(8, 0, 8).tolist() == [16] * 8
    assert len(scores[scores > 0]) == (scores > 0).sum() == 256
    assert all(note.startswith(f"{__file__}:") for note in device.notes)
    for words in ("taken as 1", "taken as True", "taken as False", "spread evenly", "Half of a mask"):
        assert words in " ".join(device.notes)


def test_mistakes_that_a_gpu_would_refuse(device):
    with pytest.raises(RuntimeError):
        unknown(4, 5) @ unknown(4, 5)
    with pytest.raises(TypeError, match=r"Tensor\.cpu"):
        torch.ones(2).cuda().numpy()
    unknown(4) + torch.ones(4)
    assert "fails on a real GPU" in device.notes[0]
    with pytest.raises(Unsupported, match=r"test_device\.py:\d+: .*CUDA graph"):
        torch.cuda.CUDAGraph().capture_begin()


def test_autocast_covers_the_operators_that_pytorch_does():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    theirs = {name.removeprefix("aten::") for name in names if has(name, "AutocastCUDA")}
    theirs = {
        name for name in theirs if "name" not in name.lower()
    }  # named tensors are in older releases only
    assert theirs | {"_cudnn_rnn"} == set(filter(is_cast, " ".join(POLICIES.values()).split()))


def test_autocast_gives_the_types_that_pytorch_does():
    def types():
        half, full = (torch.empty(4, 4, device="cuda", dtype=each) for each in (torch.half, torch.float))
        with torch.autocast("cuda"):
            results = (
                full @ full,
                half.exp(),
                half.sum(),
                half.sum(dtype=torch.half),
                half.softmax(0),
                half + 1,
            )
            results += (F.layer_norm(half, (4,)), half.addcmul(half, full), half.atan2(half), half.norm())
            results += (F.rms_norm(half, (4,)),)
        return [result.dtype for result in results]

    with pytest.MonkeyPatch.context() as patch, FakeTensorMode():
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch._subclasses.fake_tensor, "init_gpu_context", lambda device: None)
        expected = types()
    with FakeDevice():
        assert types() == expected
    assert len(set(expected)) == 2


@pytest.mark.parametrize(
    ("dtype", "masked", "expected"),
    [
        (torch.bfloat16, False, "_scaled_dot_product_flash_attention"),
        (torch.bfloat16, True, "_scaled_dot_product_efficient_attention"),
        (torch.float32, False, "_scaled_dot_product_efficient_attention"),
        (torch.float64, False, "_safe_softmax"),
    ],
)
def test_attention_kernels(dtype, masked, expected):
    def step():
        query = unknown(2, 4, 30, 16, dtype=dtype)
        mask = torch.ones(30, 30, dtype=torch.bool, device="cuda") if masked else None
        F.scaled_dot_product_attention(query, query, query, mask, 0.1).sum().backward()

    assert expected in operators(step)


@pytest.mark.parametrize("name", ["cudnn", "efficient", "flash"])
def test_a_script_can_put_an_attention_kernel_first(name):
    backends = [getattr(SDPBackend, f"{name.upper()}_ATTENTION"), SDPBackend.MATH]

    def step():
        query = unknown(2, 4, 30, 16, dtype=torch.bfloat16)
        with sdpa_kernel(backends, set_priority=True):
            F.scaled_dot_product_attention(query, query, query, is_causal=True).sum().backward()
        with sdpa_kernel(backends[::-1], set_priority=True):
            F.scaled_dot_product_attention(query, query, query)

    assert {f"_scaled_dot_product_{name}_attention_backward", "_safe_softmax"} <= set(operators(step))


def test_shared_heads_with_a_mask_are_fused():
    def step():
        query, key = (unknown(2, heads, 32, 16, dtype=torch.bfloat16) for heads in (4, 2))
        mask = torch.ones(32, 32, dtype=torch.bool, device="cuda")
        F.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True).sum().backward()

    assert "_safe_softmax" not in operators(step)


def test_other_kernels_of_cuda():
    def step():
        images = F.dropout(nn.SyncBatchNorm(3).cuda()(nn.BatchNorm2d(3).cuda()(unknown(2, 3, 8, 8))))
        sequence = nn.LSTM(8, 8).cuda()(nn.RMSNorm(8).cuda()(images[0]))[0]
        rows = nn.EmbeddingBag(9, 8, sparse=True).cuda()(torch.ones(2, 2, dtype=torch.long).cuda())
        (nn.GRUCell(8, 8).cuda()(sequence[0]).sum() + rows.sum()).backward()

    found = set(operators(step))
    for name in (
        "cudnn_batch_norm",
        "native_dropout",
        "_fused_rms_norm",
        "_cudnn_rnn",
        "_thnn_fused_gru_cell",
    ):
        assert {name, f"{name}_backward"} <= found


def test_a_mixed_precision_step():
    def build():
        layer = nn.Linear(512, 512).cuda()
        optimizer, scaler = torch.optim.Adam(layer.parameters()), torch.amp.GradScaler()
        side = torch.cuda.Stream()

        def step():
            with torch.cuda.stream(side):
                batch = torch.randn(8, 512).pin_memory().cuda(non_blocking=True)
            torch.cuda.current_stream().wait_stream(side)
            with torch.autocast("cuda"):
                loss = layer(layer(batch)).sum()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            torch.cuda.synchronize()

        return step

    twin = record_rank(build)
    program = twin.rank().typical_step.program
    names = [op.call.base_name for op in program]
    assert (twin.origin, twin.notes) == ("fake", ())
    assert {"_foreach_addcdiv_", "_amp_update_scale_", "stream_wait_event", "synchronize_device"} <= set(
        names
    )
    copies = [
        (op, *op.call.input_tensors, *op.call.output_tensors) for op in program if "to_copy" in op.call.name
    ]
    assert [(op.stream, old.pinned, new.device) for op, old, new in copies if old.device == "cpu"] == [
        (1, True, "cuda")
    ]
    assert sum(str(new) == "float16[512,512]" for _, _, new in copies) == 1  # the cast weight is kept
    life = lifetimes(program)
    assert {"parameter", "gradient", "optimizer_state"} <= set(life.role)


def test_real_values_are_the_cpus_and_every_transfer_is_seen():
    def train(where):
        torch.manual_seed(0)
        layers = nn.Embedding(9, 8, sparse=True), nn.Dropout(), nn.TransformerEncoderLayer(8, 2, 16)
        model = nn.Sequential(*layers).to(where)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            model(torch.randint(9, (4, 3)).to(where)).sin().sum().backward()
            optimizer.step()
        return [parameter.tolist() for parameter in model.parameters()]

    seen = []
    with FakeDevice(real_values=True, on_transfer=seen.append) as device:
        with device.unseen():
            weights = train("cuda")
        numbers = torch.arange(4.0).pin_memory().cuda(non_blocking=True)
        assert numbers[numbers > 1].sum().item() == 5
        numbers[numbers > 1] = 0
        assert numbers[[1]].cpu().numpy() == [1]
        torch.cuda.synchronize()
    assert weights == train("cpu")
    assert [(each.kind, each.nbytes, each.pinned, each.blocks) for each in seen] == [
        ("upload", 16, True, False),
        ("sync", 0, False, True),
        ("download", 4, False, True),
        ("upload", 8, False, True),
        ("download", 4, False, True),
        ("sync", 0, False, True),
    ]


def test_cudnn_can_be_switched_off_for_a_while(device):
    with torch.backends.cudnn.flags(enabled=False):
        assert not torch.backends.cudnn.enabled
    assert torch.backends.cudnn.enabled


def test_a_mesh_picks_the_ranks_gpu_if_the_script_has_not():
    from torch.distributed.device_mesh import init_device_mesh

    setup = RankSetup(rank=3, world_size=8)
    with FakeDevice(count=8) as device, Patches() as patches:
        patches.set_variables(setup.variables())
        FakeRank(setup, device.gpus.notices, patches)
        patches.callback(torch.distributed.destroy_process_group)
        init_device_mesh("cuda", (8,))
        assert torch.cuda.current_device() == 3


def test_it_has_every_property_that_pytorch_declares(device):
    stubs = (Path(torch.__file__).parent / "_C/__init__.pyi").read_text()
    declared = re.findall(
        r"    (\w+):", stubs.partition("class _CudaDeviceProperties")[2].partition("\n\n")[0]
    )
    assert "total_memory" in declared
    assert not set(declared) - set(vars(torch.cuda.get_device_properties()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_are_multiplied_in_groups(device, dtype):
    weights, ends = unknown(4, 32, 64, dtype=dtype), torch.tensor([16, 32, 48, 64], dtype=torch.int32).cuda()
    result = torch._grouped_mm(unknown(64, 32, dtype=dtype), weights, ends)
    result.backward(torch.ones_like(result))
    assert (result.shape, result.dtype) == ((64, 64), dtype)
