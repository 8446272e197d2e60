"""Real Triton kernels on the fake device, against counts by hand."""

from itertools import accumulate

import pytest
import torch

import torchtwin
from tests.support import program_of, recorded
from torchtwin.fake_cuda.device import FakeDevice
from torchtwin.ops import Family, family, flops, traffic
from torchtwin.ops.triton import PRECISIONS, is_launch
from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.twin import file

triton = pytest.importorskip("triton")

from tests.triton_kernels import kernels  # noqa: E402

A100 = "a100-sxm4-80gb"


def new(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def twin_of(step):
    return record_rank(lambda: step)


def launches(step):
    return [op.call for op in twin_of(step).ranks[0].typical_step.program if is_launch(op.call)]


def saved(folder, step, name="job.twin"):
    file.save(twin_of(step), folder / name)
    return folder / name


def add(x, y):
    out = torch.empty_like(x)
    kernels.add[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, y, out, x.numel(), BLOCK=1024)
    return out


def matmul(m, n, k, dtype=torch.bfloat16, **options):
    def grid(meta):
        return (triton.cdiv(m, meta["TILE"]) * triton.cdiv(n, meta["TILE"]),)

    out = torch.empty(m, n, dtype=dtype, device="cuda")
    kernels.matmul[grid](new(m, k, dtype=dtype), new(k, n, dtype=dtype), out, m, n, k, **options)


def attend(lengths, heads=16, offsets=None):
    q, k, v, out = (new(heads, sum(lengths), 128) for _ in range(4))
    offsets = torch.tensor([0, *accumulate(lengths)], device="cuda") if offsets is None else offsets
    kernels.causal_attention[max(lengths) // 64, len(lengths), heads](
        q, k, v, out, offsets, sum(lengths), 128
    )


@pytest.mark.parametrize("count", [1, 1000, 100_003, 2**28 + 5])
def test_a_pointwise_kernel_moves_its_tensors_once(count):
    (call,) = launches(lambda: add(new(count), new(count)))
    assert (call.name, family(call), flops(call)) == ("triton::add", Family.TRITON, 0)
    assert traffic(call) == (4 * count, 2 * count)
    assert [len(call.args[0]), len(call.args[1]), call.writes] == [2, 1, (1,)]


def test_only_the_part_that_a_kernel_touches_counts():
    def step():
        x = new(2**20)
        kernels.add[(100,)](x, x, new(2**20), 100_000, BLOCK=1024)

    assert traffic(*launches(step)) == (200_000, 200_000)


def test_a_persistent_grid_that_is_sized_by_asking_the_driver():
    def step():
        x, out = new(5000, 781), new(5000, 781)
        gpu = triton.runtime.driver.active.utils.get_device_properties(x.device.index)
        assert triton.runtime.driver.active.get_current_target().backend == "cuda"
        compiled = kernels.softmax.warmup(x, out, 5000, 781, BLOCK=1024, grid=(1,))
        compiled._init_handles()
        resident = gpu["max_num_regs"] // (compiled.n_regs * gpu["warpSize"] * 4)
        resident = min(resident, gpu["max_shared_mem"] // compiled.metadata.shared)
        compiled[gpu["multiprocessor_count"] * resident, 1, 1](x, out, 5000, 781, 1024)

    assert traffic(*launches(step)) == (2 * 5000 * 781,) * 2


def test_waiting_for_a_lock_is_no_unknown_work():
    def step():
        kernels.locked_sum[(64,)](
            new(64, 256), new(256), torch.zeros(1, dtype=torch.int32, device="cuda"), 256
        )

    (call,) = launches(step)
    assert (family(call), traffic(call)) == (Family.TRITON, (65 * 512 + 4, 512 + 4))


@pytest.mark.parametrize(
    "sizes", [(4096, 8192, 1024), (1000, 520, 333), (1, 4096, 4096), (65536, 14336, 4096)]
)
def test_an_autotuned_gemm_is_counted_without_its_padding(sizes):
    m, n, k = sizes
    (call,) = launches(lambda: matmul(m, n, k))
    assert flops(call) == pytest.approx(2 * m * n * k, rel=0.01)
    assert traffic(call) == pytest.approx((2 * (m + n) * k, 2 * m * n), rel=0.01)
    assert family(call) is Family.GEMM


def test_descriptors_and_a_persistent_gemm():
    from triton.tools.tensor_descriptor import TensorDescriptor

    def step():
        a, b = (TensorDescriptor.from_tensor(new(rows, 2048), [128, 64]) for rows in (4096, 1024))
        kernels.persistent_matmul[(132,)](a, b, new(4096, 1024), 4096, 1024, 2048)

    (call,) = launches(step)
    assert call.args[-3] == (PRECISIONS.index("bfloat16"), 1, 4096, 1024, 2048)
    assert traffic(call) == (2 * 5120 * 2048, 2 * 4096 * 1024)


def test_a_product_without_dot():
    (call,) = launches(
        lambda: kernels.matrix_times_vector[(256,)](new(4096, 1024), new(1024), new(4096), 1024)
    )
    assert flops(call) == 2 * 4096 * 1024


def test_tiles_that_are_drawn_from_a_counter_and_scaled():
    def step():
        counter = torch.zeros(1, dtype=torch.int32, device="cuda")
        kernels.scaled_blocks[(132,)](
            new(4000, 64, 64), new(4, 64, 64), new(256), new(1000, 64, 64), counter, 1000
        )
        assert counter.item() == 1132

    assert flops(*launches(step)) == 4000 * 2 * 64**3


def test_memory_behind_a_table_of_addresses():
    def step():
        parts = [new(1000) for _ in range(3)]
        kernels.through_addresses[(6,)](
            torch.tensor([each.data_ptr() for each in parts], device="cuda"), new(6)
        )

    assert traffic(*launches(step)) == (3 * 8 + 3 * 2000, 12)


def test_causal_attention_of_packed_sequences():
    lengths = (4096, 64, 1024)
    (call,) = launches(lambda: attend(lengths))
    assert flops(call) == sum(4 * 16 * 128 * each * (each + 64) // 2 for each in lengths)
    assert traffic(call) == (3 * 16 * sum(lengths) * 256 + 32, 16 * sum(lengths) * 256)
    assert family(call) is Family.ATTENTION


def test_offsets_that_other_kernels_compute_bound_a_loop():
    def step():
        experts = (torch.arange(1024, device="cuda") % 5 == 0).int() * 3
        counts, offsets, ranks = (
            torch.zeros(size, dtype=torch.int32, device="cuda") for size in (8, 9, 1024)
        )
        kernels.count_tokens[(8,)](experts, counts, ranks, 128)
        kernels.running_sums[(1,)](counts, offsets, 8)
        assert offsets.tolist() == [0, 819, 819, 819, 1024, 1024, 1024, 1024, 1024]
        assert sorted(ranks[experts == 3].tolist()) == list(range(205))
        kernels.expert_matmul[8, 8](new(1024, 512), new(8, 512, 512), new(1024, 512), offsets, 512)

    call = launches(step)[-1]
    assert flops(call) == pytest.approx(2 * 1024 * 512**2, rel=0.001)
    assert traffic(call).read == pytest.approx(
        2 * (1024 * 512 + 2 * 512**2), rel=0.01
    )  # two experts of eight


def test_work_that_depends_on_weights_is_null_with_the_kernels_name(tmp_path):
    def unbounded():
        attend((1024, 1024), offsets=new(2**20)[:3].long())

    def bounded():
        kernels.skipping[(512,)](new(512, 64, 64), new(2**20), new(512, 64, 64))

    for step, name in ((unbounded, "causal_attention"), (bounded, "skipping")):
        shown = torchtwin.show(saved(tmp_path, step, f"{name}.twin"))
        assert shown.flops is None
        assert any(f"triton::{name}" in warning for warning in shown.warnings)
    assert (shown.min_flops, shown.max_flops) == (512 * 2 * 64**3, 512 * 4 * 64**3)


def test_what_a_kernel_writes_from_weights_is_no_longer_known():
    with FakeDevice() as device:
        out = torch.zeros(1, device="cuda")
        kernels.add[(1,)](new(2**20), out, out, 1, BLOCK=16)
        out.item()
    assert [note.code for note in device.notes] == ["guessed-numbers"]


def test_faults_are_raised_as_on_a_gpu():
    with FakeDevice():
        with pytest.raises(triton.CompilationError, match="power of 2"):
            kernels.add[(1,)](new(8), new(8), new(8), 8, BLOCK=7)
        with pytest.raises(ValueError, match="add is on the host"):
            kernels.add[(1,)](torch.ones(8), new(8), new(8), 8, BLOCK=8)


def test_a_wrapped_kernel_outside_an_operator():
    wrapped = torch.library.wrap_triton(kernels.add)
    assert traffic(*launches(lambda: wrapped[(1,)](new(8), new(8), new(8), 8, BLOCK=8))) == (32, 16)


def test_inside_functions_and_custom_operators():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            kernels.add[(1,)](x, x, x, 16, BLOCK=16)  # autograd does not see it write
            return add(x, x)

        @staticmethod
        def backward(ctx, gradient):
            return add(gradient.contiguous(), *ctx.saved_tensors)

    def build():
        @torch.library.triton_op("triton_tests::wrapped", mutates_args=())
        def wrapped(x: torch.Tensor) -> torch.Tensor:
            out = torch.empty(x.shape, device="cuda", dtype=x.dtype)
            torch.library.wrap_triton(kernels.add)[(64,)](x, x, out, x.numel(), BLOCK=2048)
            return out

        @torch.library.custom_op("triton_tests::custom", mutates_args=(), device_types="cuda")
        def custom(x: torch.Tensor) -> torch.Tensor:
            return add(x, x)

        @torch.library.custom_op("triton_tests::native", mutates_args=(), device_types="cuda")
        def native(x: torch.Tensor) -> torch.Tensor:
            return add(x, x) if torch.cuda.cudart() else x

        native.register_fake(torch.empty_like)
        wrapped.register_autograd(lambda ctx, gradient: native(custom(gradient)))
        x = new(2**17).requires_grad_()
        return lambda: Doubled.apply(wrapped(x)).sum().backward()

    names = [op.call.name for op in record_rank(build).ranks[0].typical_step.program]
    assert [name for name in names if "triton" in name] == [*["triton::add"] * 5, "triton_tests::native"]


def test_ligers_llama_has_the_flops_of_the_stock_one():
    liger, transformers = (
        pytest.importorskip("liger_kernel.transformers"),
        pytest.importorskip("transformers"),
    )

    def build():
        sizes = {
            "hidden_size": 256,
            "intermediate_size": 512,
            "num_attention_heads": 4,
            "num_hidden_layers": 1,
        }
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=1024, use_cache=False, **sizes)
        )
        liger._apply_liger_kernel_to_instance(model=model.to("cuda", torch.bfloat16), rope=False)
        tokens = torch.randint(1024, (2, 512)).cuda()
        return lambda: model(tokens, labels=tokens).loss.backward()

    calls = [op.call for op in record_rank(build).ranks[0].typical_step.program]
    assert {family(call) for call in calls if is_launch(call)} == {Family.TRITON}
    assert sum(map(flops, calls)) == pytest.approx(
        1024 * (6 * 256 * (1024 + 1536 + 1024) + 14 * 256 * 512), rel=0.01
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "low", "high"),
    [
        (lambda: add(new(2**27), new(2**27)), lambda: new(2**27) + new(2**27), 0.95, 1.05),
        (lambda: matmul(8192, 4096, 4096), lambda: new(8192, 4096) @ new(4096, 4096), 0.95, 1.1),
        (
            lambda: attend((4096, 4096)),
            lambda: torch.nn.functional.scaled_dot_product_attention(
                *[new(2, 16, 4096, 128) for _ in range(4)][:3], is_causal=True
            ),
            0.85,
            1.2,
        ),
        (
            lambda: matmul(*[4096] * 3, torch.float32, PRECISION="ieee"),
            lambda: matmul(*[4096] * 3, torch.float32),
            4,
            9,
        ),
    ],
)
def test_it_is_priced_like_the_operator_that_does_the_same(tmp_path, ours, theirs, low, high):
    first, second = (torchtwin.estimate(saved(tmp_path, s, n), A100) for s, n in ((ours, "a"), (theirs, "b")))
    assert low < first.kernel_ms / second.kernel_ms < high


def test_a_real_capture_with_a_launcher_that_does_nothing(tmp_path):
    from triton.backends.compiler import GPUTarget

    signature = dict.fromkeys(("x", "y", "out"), "*fp32") | {"count": "i32", "BLOCK": "constexpr"}
    source = triton.compiler.ASTSource(kernels.add, signature, {"BLOCK": 128})
    compiled, grids = triton.compile(source, GPUTarget("cuda", 80, 32)), []
    compiled._run = lambda *args: grids.append(args[:3])
    x, out = torch.ones(1000), torch.ones(1000)
    path = recorded(tmp_path, lambda: compiled.run(8, 1, 1, *[None] * 6, x, x.neg(), out, 1000, 128), times=7)
    assert [traffic(op.call) for op in program_of(path) if is_launch(op.call)] == [(8000, 4000)]
    assert grids == [(8, 1, 1)] * 7


@pytest.mark.gpu
def test_on_a_real_gpu(tmp_path):
    step = file.load(recorded(tmp_path, lambda: matmul(512, 512, 512), times=14)).ranks[0].typical_step
    (at,) = [at for at, op in enumerate(step.program) if is_launch(op.call)]
    assert flops(list(step.program)[at].call) == 2 * 512**3
    assert [step.kernels.names[name] for name in step.kernels.name[step.kernels.op == at]] == ["matmul"]
