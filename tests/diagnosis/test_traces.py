import sys

import numpy as np
import pytest

from torchtwin.api.diagnose import diagnose
from torchtwin.ops import Call, TensorSpec, calls
from torchtwin.twin import (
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

PRODUCT, ITEM = Call("aten::mm"), Call("aten::item")


def saved(path, rows, kernels=(), origin="profiler_trace", script=None):
    """Each row is a call, its line, and when it started and ended."""
    builder = ProgramBuilder()
    for call, line, _, _ in rows:
        inputs = (Operand(0, 0),) * len(call.args)
        builder.add(Op(call, inputs, source=builder.source(str(script or f"{path.stem}/train.py"), line)))
    starts, ends = np.array([row[2:] for row in rows], float).T
    host = HostTimes(starts, ends - starts, starts - np.append(0, ends[:-1]))
    file.save(Twin((Rank(0, (Step(builder.build(), 5.0, host, Kernels.of(kernels)),)),), origin), path)
    return path


def test_a_read_costs_the_idle_time_after_it_and_its_line_got_slower(tmp_path):
    rows = [
        (PRODUCT, 1, 0, 10),
        (ITEM, 2, 10, 20),
        (calls.SYNCHRONIZE_STREAM, 2, 20, 1000),
        (PRODUCT, 3, 3990, 4000),
    ]
    kernels = [Kernel("gemm", KernelKind.COMPUTE, op, 0, start, 1000) for op, start in ((0, 0), (3, 4000))]
    gpu = saved(tmp_path / "gpu.twin", rows, kernels)
    cpu = saved(
        tmp_path / "cpu.twin", [(PRODUCT, 1, 0, 1000), (ITEM, 2, 1000, 1005), (PRODUCT, 3, 4000, 5000)]
    )
    result = diagnose(gpu, against=cpu)
    assert [(each.rule, each.line, each.cost_ms) for each in result.findings] == [("scalar-readback", 2, 3.0)]
    assert result.breakdown.compute_ms == 2
    assert [each.line for each in result.line_changes if each.slower] == [2]
    assert diagnose(cpu, against=gpu).line_changes == result.line_changes


def test_a_capture_has_no_sync_after_a_read_and_the_read_is_found_all_the_same(tmp_path):
    read = Call("aten::_local_scalar_dense", "", (TensorSpec(shape=(), dtype="float32", device="cuda"),))
    counter = Call("aten::_local_scalar_dense", "", (TensorSpec(shape=(), dtype="float32", device="cpu"),))
    rows = [(PRODUCT, 1, 0, 10), (read, 2, 10, 1000), (counter, 4, 1000, 1001), (PRODUCT, 3, 3990, 4000)]
    kernels = [Kernel("gemm", KernelKind.COMPUTE, op, 0, start, 1000) for op, start in ((0, 0), (3, 4000))]
    result = diagnose(saved(tmp_path / "gpu.twin", rows, kernels, "capture"))
    assert [(each.rule, each.line, each.cost_ms) for each in result.findings] == [("scalar-readback", 2, 3.0)]


def test_a_twin_quotes_only_the_files_that_are_given_with_it(tmp_path):
    secret, project = tmp_path / "settings.py", tmp_path / "project"
    secret.write_text("key = 'hunter2'\n")
    twin = saved(tmp_path / "a.twin", [(ITEM, 1, at, at + 1) for at in range(20)], script=secret)
    project.mkdir()
    (project / "main.py").touch()
    (project / "settings.py").symlink_to(secret)
    for inputs in ([twin], [twin, project]):
        result = diagnose(inputs, against=twin)
        assert [each.code for each in (*result.findings, *result.line_changes)] == [None, None]
    (project / "settings.py").unlink()
    (project / "settings.py").write_text("x = t.item()\n")
    assert [each.code for each in diagnose([twin, project]).findings] == ["x = t.item()"]
    (project / "settings.py").write_text("x = t.item()  # torchtwin: ignore\n")
    assert diagnose([twin, project]).findings == []


SLOWED = """\
import sys, time, torch
net = torch.nn.Linear(8, 8).requires_grad_(False)
while True:
    x = torch.randn(4, 8)
    x = time.sleep(float(sys.argv[1])) or x.relu()
    net(x)
"""


def test_two_captures_in_other_folders_are_compared_line_by_line(tmp_path, cli):
    for name, pause in (("old", 0), ("new", 0.05)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "main.py").write_text(SLOWED)
        cli("capture", "-o", f"{name}.twin", "--", sys.executable, f"{name}/main.py", pause, cwd=tmp_path)
    result = cli.json("diagnose", "--against", "old.twin", "new.twin", "new", cwd=tmp_path)
    changes = result["line_changes"]
    assert sorted(each["line"] for each in changes) == [4, 5, 6]
    assert (changes[0]["code"], changes[0]["slower"]) == (SLOWED.splitlines()[4].strip(), True)


def test_a_gpu_that_waits_for_its_loader(data):
    [trace] = (data / "traces/public/kineto/resnet50_num_workers_0").glob("*.gz")
    result = diagnose(trace)
    assert result.findings[0].rule == "slow-loader"
    assert result.findings[0].cost_ms == pytest.approx(result.breakdown.loading_ms)
    assert result.gpu_view.uploads == 2
