"""`torch.compile` on the fake device: Dynamo's graphs, the partitioner's choices and Inductor's fusion."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torchtwin
from tests.support import script
from torchtwin import ops
from torchtwin.fake_cuda.rank_setup import RankSetup
from torchtwin.recorder.fake.in_process import fake_job, record_rank
from torchtwin.twin import Phase, file

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
A100 = "a100-sxm4-80gb"
ROWS, WIDTH = 8192, 4096
TENSOR = ROWS * WIDTH * 2


def working(twin):
    program = twin.ranks[0].steps[0].program
    return [op for op in program if ops.family(op.call) not in ops.IDLE_FAMILIES]


def inference(function, *shapes, **options):
    def build():
        compiled = torch.compile(function, **options)
        inputs = [torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
        return lambda: compiled(*inputs)

    return record_rank(build)


def test_a_norm_and_what_follows_it_are_one_kernel_that_moves_each_tensor_once():
    def block(x, residual, scale):
        assert x.is_cuda and x.device == torch.device("cuda", 0)
        return functional.silu(functional.rms_norm(x + residual, [WIDTH], scale))

    (kernel,) = working(inference(block, (ROWS, WIDTH), (ROWS, WIDTH), (WIDTH,), fullgraph=True))
    assert ops.traffic(kernel.call) == (2 * TENSOR + 2 * WIDTH, TENSOR)
    assert kernel.call.name == "inductor::kernel" and ops.family(kernel.call) is ops.Family.REDUCTION


def test_compiled_code_may_copy_to_the_host_through_pinned_memory():
    ops_run = working(inference(lambda x: x.sum(0).to("cpu", non_blocking=True), (ROWS, WIDTH)))
    assert [op.call.input_tensors[0].device for op in ops_run][-1] == "cpu"


def test_nothing_is_fused_across_a_graph_break_or_without_inductor():
    def broken(x):
        x = x.sin().cos()
        torch._dynamo.graph_break()
        return x.exp().tanh()

    assert [ops.moved_bytes(op.call) for op in working(inference(broken, (ROWS, WIDTH)))] == [2 * TENSOR] * 2
    plain = inference(broken, (ROWS, WIDTH), backend="aot_eager")
    assert [op.call.base_name for op in working(plain)] == ["sin", "cos", "exp", "tanh"]
    assert not plain.ranks[0].steps[0].program.was_left_eager


def test_dynamic_shapes_are_those_of_the_recorded_step():
    def build():
        compiled, rows = torch.compile(lambda x: x.sin()[1:].sum(0), dynamic=True), iter(range(100, 999, 100))
        return lambda: compiled(torch.empty(next(rows), 1000, device="cuda"))

    assert sum(ops.traffic(op.call).read for op in working(record_rank(build))) == pytest.approx(
        199 * 4000, 0.02
    )


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.head = nn.Linear(512, 512, bias=False), nn.Linear(512, 32_768, bias=False)

    def forward(self, x, labels):
        return functional.cross_entropy(self.head(functional.gelu(self.up(x))), labels)


def training(tmp_path, wrap):
    def build():
        model = Model().cuda()
        optimizer, model = torch.optim.SGD(model.parameters()), wrap(model)

        def step():
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(
                    torch.randn(ROWS, 512, device="cuda"), torch.zeros(ROWS, dtype=torch.long).cuda()
                )
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    file.save(twin := record_rank(build), path := tmp_path / f"{len(list(tmp_path.iterdir()))}.twin")
    return twin, torchtwin.show(path), torchtwin.estimate(path, A100)


def test_a_compiled_step_does_the_same_products_with_less_memory_time_and_host(tmp_path):
    _, eager_shown, eager = training(tmp_path, lambda model: model)
    twin, shown, compiled = training(tmp_path, lambda model: torch.compile(model, mode="reduce-overhead"))
    assert shown.flops == eager_shown.flops == 2 * ROWS * 512 * (2 * 512 + 3 * 32_768)
    logits = ROWS * 32_768 * 2  # The backward pass writes their gradient over them.
    assert logits < compiled.peak_memory_bytes < 1.5 * logits and eager.peak_memory_bytes > 4 * logits
    assert compiled.kernel_ms < 0.75 * eager.kernel_ms and compiled.host_ms < 0.6 * eager.host_ms
    assert "fusion-guessed" not in compiled.warning_codes
    by_module = {row.name: row.flops for row in shown.by_module}
    assert by_module["Model.head"] == 6 * ROWS * 512 * 32_768
    program = twin.ranks[0].steps[0].program
    products = [op for op in working(twin) if op.call.name == "aten::mm"]
    assert [op.phase for op in products] == [Phase.FORWARD] * 2 + [Phase.BACKWARD] * 3
    assert all(op.call.input_tensors[0].dtype == "bfloat16" for op in products)
    assert all("cuda_graph" in [scope.kind for scope in program.scope_chain(op.scope)] for op in products)
    assert program.sources[products[0].source].file == __file__


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_a_compiled_checkpoint_runs_its_attention_and_dropout_again(backend):
    def block(x):
        return functional.dropout(functional.scaled_dot_product_attention(x, x, x), 0.1).sin()

    def recorded(**options):
        def build():
            x = torch.empty(4, 8, 1024, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
            run = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), **options)
            return lambda: run(x).sum().backward()

        return [op.call for op in working(record_rank(build)) if "attention" in op.call.name]

    compiled, eager = recorded(backend=backend, fullgraph=True), recorded(disable=True)
    assert len(compiled) == 3 and list(map(ops.flops, compiled)) == list(map(ops.flops, eager))


def test_a_checkpoints_two_states_draw_the_same_numbers_and_leave_the_hosts_alone():
    def draw(state):
        run = torch._prims.rng_prims.graphsafe_run_with_rng_state
        return run(torch.ops.aten.rand_like.default, x, rng_state=state).tolist()

    with fake_job(RankSetup()):
        x, host = torch.ones(8, device="cuda"), torch.get_rng_state().tolist()
        forward = torch.cuda.default_generators[0].clone_state().manual_seed(1)
        backward = forward.clone_state()
        first, second = draw(forward), draw(forward)
        assert first != second and [draw(backward), draw(backward)] == [first, second]
        assert torch.get_rng_state().tolist() == host


def mixed(x, rows):
    padded = functional.pad(x, (1, 2), value=0.5)
    return (
        functional.layer_norm(x, [24]).softmax(-1),
        torch.cat([x.t().reshape(6, 24).relu(), x[rows] * 2], 1).roll(5, 1),
        padded[:, ::3].argmax(1) + torch.arange(6, device=x.device) // 4,
        functional.max_pool2d(x[None], 3, 2, 1),
        torch.zeros_like(x).index_add(0, rows, x.exp()),
        (x > 0).sum() + x.var(),
        x.cumsum(1) + x.sort(0, descending=True).values,
    )


def test_the_loops_of_a_kernel_compute_what_its_operators_do():
    x, rows = torch.randn(6, 24, generator=torch.Generator().manual_seed(0)), torch.tensor([3, 0, 3, 5, 1, 1])
    with fake_job(RankSetup()):
        found = [each.tolist() for each in torch.compile(mixed, fullgraph=True)(x.cuda(), rows.cuda())]
    for ours, theirs in zip(found, mixed(x, rows), strict=True):
        torch.testing.assert_close(torch.tensor(ours), theirs)


def test_a_library_that_is_called_with_out_needs_no_rule_of_its_own():
    def scaled(x, weight):
        one, x, weight = (
            torch.ones((), device="cuda"),
            x.to(torch.float8_e4m3fn),
            weight.to(torch.float8_e4m3fn),
        )
        return torch._scaled_mm(x, weight.t(), one, one, out_dtype=torch.bfloat16)

    twin = inference(scaled, (1 << 16, WIDTH), (WIDTH, WIDTH))
    assert sum(ops.flops(op.call) for op in working(twin)) == 2 * (1 << 16) * WIDTH**2


def test_fp8_products_compile_for_an_amd_target(tmp_path):
    # In a process of its own, since Inductor settles on a maker when it is imported.
    source = """
    import torch

    @torch.compile
    def scaled(x):
        x, one = x.to(torch.float8_e4m3fnuz), torch.ones((), device="cuda")
        return torch._scaled_mm(x, x.t(), one, one, out_dtype=torch.bfloat16)

    model = torch.nn.Linear(4096, 4096, bias=False, device="cuda")
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(8):
        scaled(model.weight.detach())
        optimizer.step()
    """
    torchtwin.capture(script(tmp_path, source), twin := tmp_path / "a.twin", fake=True, target="mi300x")
    assert torchtwin.show(twin).flops == 2 * 4096**3


def test_an_optimizer_compiles_with_its_state_on_the_device():
    def build():
        weight = nn.Parameter(torch.empty(ROWS, WIDTH, device="cuda"))
        weight.grad = torch.empty_like(weight)
        return torch.compile(torch.optim.Adam([weight]).step)

    moved = [ops.traffic(op.call) for op in working(record_rank(build))]
    assert max(moved) == pytest.approx((8 * TENSOR, 6 * TENSOR), rel=1e-6) and len(moved) < 4


def test_a_backend_that_compiled_code_asks_for_is_kept_on_a_gpu_that_has_a_faster_one(tmp_path):
    def attend(query):
        return functional.scaled_dot_product_attention(query, query, query)

    def with_flash(query):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return attend(query)

    def kernel_ms(function, **options):
        file.save(inference(function, (4, 32, 4096, 128), **options), tmp_path / "a.twin", force=True)
        return torchtwin.estimate(tmp_path / "a.twin", "h100-sxm").kernel_ms

    eager = kernel_ms(with_flash, disable=True)
    assert kernel_ms(with_flash) == pytest.approx(eager, rel=0.01) and kernel_ms(attend) < 0.75 * eager
