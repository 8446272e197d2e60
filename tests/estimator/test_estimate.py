import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.estimation.speed import layer
from torchtwin.api.estimate import estimate
from torchtwin.errors import TorchtwinError
from torchtwin.hardware.gpus import catalog
from torchtwin.ops import Call, Collective, collective_call, tensor_spec
from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.twin import (
    NONE,
    Content,
    Environment,
    Group,
    HostTimes,
    Kernel,
    KernelKind,
    Kernels,
    Op,
    Operand,
    ProgramBuilder,
    Rank,
    Step,
    Twin,
    file,
)

BIG = tensor_spec("float16", (8192, 8192), device="cuda")


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    paths = {tokens: tmp_path_factory.mktemp("lists") / "ops.json" for tokens in (16, 4096)}
    for tokens, path in paths.items():
        path.write_text(json.dumps(layer(tokens) * 10))
    return paths


def chain(names, compiled=False):
    """Each op takes the result of the one before."""
    builder = ProgramBuilder()
    scope = builder.scope("compiled", "f") if compiled else NONE
    for number, name in enumerate(names):
        source, result = (Operand(n, n, 0, Content(BIG.nbytes)) for n in (number, number + 1))
        arity = 2 if name == "aten::mm" else 1
        builder.add(Op(Call(name, "", (BIG,) * arity, (BIG,)), (source,) * arity, (result,), scope))
    return builder


def saved(path, builder, device_name=None, **step):
    rank = Rank(0, (Step(builder.build(), **step),), (Group((0,)),))
    file.save(Twin((rank,), "capture", environment=Environment(device_name=device_name)), path, force=True)
    return path


@given(
    st.sampled_from(["a10", "a100-pcie-40gb", "h100-sxm", "b200", "l4", "mi300x"]),
    st.floats(0, 1),
    st.floats(0.5, 1),
)
def test_power_stays_between_idle_and_the_limit_and_energy_is_power_times_time(lists, name, clock, limit):
    gpu = catalog.gpu(name)
    clock = gpu.spec.min_clock_mhz + clock * (gpu.spec.clock_mhz - gpu.spec.min_clock_mhz)
    limit *= gpu.spec.power_limit_w
    result = estimate(lists[4096], name, clock=clock, power_limit=limit)
    for watts in (result.power_w, *result.power_over_time_w):
        assert gpu.curve.idle_w[0] - 0.1 <= watts <= limit + 0.1
    assert result.energy_j == pytest.approx(result.power_w * result.step_ms / 1000)
    assert sum(result.power_over_time_w) / 50 == pytest.approx(result.power_w, rel=0.01)
    assert result.step_ms >= estimate(lists[4096], name).step_ms * 0.995


def test_a_small_job_is_bound_by_the_host_which_is_a_setting(lists):
    small = estimate(lists[16], "h100-sxm")
    assert (small.bound, estimate(lists[4096], "h100-sxm").bound) == ("host", "device")
    assert estimate(lists[16], "h100-sxm", host_us=0).step_ms < 0.7 * small.step_ms


def test_the_sweep_finds_a_cheaper_clock_within_the_slowdown(lists):
    sweep = estimate(lists[4096], "a100-sxm4-80gb", within=10).sweep
    fastest, cheapest = sweep.points[0], sweep.cheapest
    assert cheapest.on_frontier
    assert cheapest.step_ms <= 1.1 * fastest.step_ms
    assert cheapest.energy_j < 0.95 * fastest.energy_j
    assert estimate(lists[4096], "a100-sxm4-80gb", clock=cheapest.clock_mhz).energy_j == cheapest.energy_j


def test_the_command_compares_targets_with_prices_and_without_torch(lists, cli):
    arguments = ["estimate", str(lists[4096]), "--target", "H100-SXM,a10,t4", "--price", "a10=3.6", "--sweep"]
    result = cli.json(*arguments)
    h100, a10 = result["targets"]
    assert result["step_ms"] == h100["step_ms"] < a10["step_ms"]
    assert a10["cost_per_1000_steps"] == pytest.approx(a10["step_ms"] / 1000)
    assert "t4 has no bf16" in result["warnings"][-1]
    code = f"import sys, torchtwin.cli.main as m; m.main({arguments}); assert 'torch' not in sys.modules"
    assert "fastest on h100-sxm" in subprocess.check_output([sys.executable, "-c", code], text=True)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("h100", {}, "Did you mean h100-pcie, h100-sxm or h100-nvl"),
        ("a10", {"clock": 5000}, "range is 210 to 1695 MHz"),
        ("a10", {"clock": float("nan")}, "cannot run at a clock"),
        ("a10", {"power_limit": 5}, "power limit of 5 W"),
        ("v100-pcie-32gb", {}, "has no bf16"),
        ("a10", {"prices": {"b200": 1}}, "not among the targets"),
    ],
)
def test_what_cannot_be_is_an_error(lists, target, options, message):
    with pytest.raises(TorchtwinError, match=message):
        estimate(lists[16], target, **options)


def test_compiled_pointwise_ops_cost_about_one(tmp_path):
    names = ["aten::relu", "aten::neg", "aten::abs", "aten::relu"]
    eager, fused = (
        estimate(saved(tmp_path / "t.twin", chain(names, compiled)), "a10") for compiled in (False, True)
    )
    assert fused.kernel_ms == pytest.approx(eager.kernel_ms / 4, rel=0.1)
    assert fused.peak_memory_bytes < eager.peak_memory_bytes
    assert "approximate" in fused.warnings[0]


def test_unknown_operators_and_collectives_are_reported_and_counted_in_the_fit(tmp_path):
    builder = chain(["aten::relu", "custom::thing"])
    builder.add(Op(collective_call(Collective("barrier", 0, 0, 0)), (), (Operand(9),)))
    result = estimate(saved(tmp_path / "t.twin", builder), "a10")
    assert result.unmodelled_share == pytest.approx(0.5, abs=0.02)
    assert [row.op for row in result.skipped] == ["c10d::barrier"]
    assert (result.peak_memory_bytes, result.fits) == (3 * BIG.nbytes, True)
    nearly_full = catalog.boards()["a10"].memory_bytes - 2**30
    assert not estimate(saved(tmp_path / "t.twin", builder, peak_memory_bytes=nearly_full), "a10").fits


def test_measured_kernels_are_kept_on_their_gpu_and_scaled_to_another(tmp_path):
    kernels = Kernels.of(
        [
            Kernel("gemm", KernelKind.COMPUTE, 0, 0, 0, 9000),
            Kernel("mine", KernelKind.COMPUTE, NONE, 0, 9000, 1000),
        ]
    )
    path = saved(tmp_path / "t.twin", chain(["aten::mm"]), "NVIDIA A100-SXM4-80GB", kernels=kernels)
    assert estimate(path, "a100-sxm4-80gb").kernel_ms == pytest.approx(10, rel=0.01)
    product, other = estimate(path, "h100-sxm").operators
    assert 9 / 3.5 < product.time_ms < 9 / 2
    assert other.time_ms == pytest.approx(2039 / 3352, rel=0.1)


@pytest.mark.parametrize(("kernel_us", "step_ms", "host_ms"), [(5, 1.5, 1.5), (5, 6, 6), (60, 6.3, 3)])
def test_a_gpu_capture_keeps_the_pace_that_its_host_had_without_the_profiler(
    tmp_path, kernel_us, step_ms, host_ms
):
    """Profiled, the host took 3 ms. A step that its kernels fill says nothing against that."""
    kernels = Kernels.of(Kernel("k", KernelKind.COMPUTE, op, 0, 100 * op, kernel_us) for op in range(100))
    host = HostTimes(np.arange(100) * 30.0, np.full(100, 10.0), np.full(100, 20.0))
    builder = chain(["custom::thing"] * 100)
    path = saved(tmp_path / "t.twin", builder, "NVIDIA A10", kernels=kernels, host=host, step_ms=step_ms)
    assert estimate(path, "a10").step_ms == pytest.approx(step_ms, rel=0.04)
    other = estimate(path, "h100-sxm")
    assert other.host_ms == pytest.approx(host_ms, rel=0.01)
    # The self-check is not given that factor.
    assert other.recorded_step_ms == step_ms
    assert other.recreated_step_ms == pytest.approx(max(3, kernel_us / 10 + 0.1), rel=0.01)


def test_a_cpu_capture_keeps_the_scripts_own_time_but_not_that_of_cold_caches(tmp_path):
    def host_ms(op_us, gap_us):
        builder, rows = ProgramBuilder(), tensor_spec("float32", (64,))
        for _ in range(100):
            builder.add(Op(Call("aten::relu_", "", (rows,)), (Operand(0, 0, 0, Content(rows.nbytes)),)))
        host = HostTimes(np.zeros(100), np.full(100, op_us), np.full(100, gap_us))
        return estimate(saved(tmp_path / "t.twin", builder, host=host), "h100-sxm").host_ms

    assert host_ms(5000.0, 100.0) < 2
    assert host_ms(2.0, 100.0) > 10
    assert host_ms(5000.0, 3000.0) > 280


def test_a_cpu_capture_is_priced_as_cuda_would_run_it(tmp_path, cli):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\n"
        "model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)\n"
        "optimizer = torch.optim.AdamW(model.parameters())\n"
        "for _ in range(200):\n"
        "    model(torch.randn(2, 128, 16)).sum().backward()\n"
        "    optimizer.step()\n"
        "    optimizer.zero_grad()\n"
    )
    cli("capture", "-o", tmp_path / "t.twin", "--", sys.executable, script)
    result = estimate(tmp_path / "t.twin", "a10")
    counts = {row.op.removeprefix("aten::"): row.count for row in result.operators}
    assert not {"bmm", "bernoulli_", "_safe_softmax", "addcdiv_"} & counts.keys()
    assert (counts["native_dropout"], counts["native_dropout_backward"], counts["_foreach_addcdiv_"]) == (
        3,
        3,
        1,
    )
    assert sum(row.count for row in result.operators if row.family == "attention") == 2
    assert result.peak_memory_bytes < 2 * 2 * 128 * 128 * 4 * 3


def test_a_fit_that_never_saw_a_model_family_predicts_it(data):
    from benchmarks.estimation.fitting.corpus import Corpus
    from benchmarks.estimation.fitting.runs import read_curves, read_runs
    from benchmarks.estimation.fitting.validation import RunCase, run_errors

    runs = [run for run in read_runs(data / "gpu") if run.board == "a10"]
    corpus = Corpus([], runs, read_curves(data / "gpu"), [])

    def errors(corpus):
        gpu = catalog.gpu("a10", corpus.without_family("bert").fit(["ga10x"]))
        return run_errors([RunCase(run, gpu) for run in runs if run.family == "bert"])

    fitted, unfitted = errors(corpus), errors(replace(corpus, runs=[]))
    assert fitted.time < min(8, unfitted.time)
    assert fitted.power < min(5, unfitted.power)


def test_cudnns_saved_state_is_not_taken_for_a_precision(tmp_path):
    def build():
        layer, batch = torch.nn.GRU(8, 8).cuda(), torch.ones(32, 16, 8, device="cuda")
        return lambda: layer(batch)[0].sum().backward()

    file.save(record_rank(build), tmp_path / "gru.twin", force=False)
    assert set(estimate(tmp_path / "gru.twin", "h100-sxm").flops_by_precision) <= {"float32", "tf32"}
