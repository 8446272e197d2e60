"""Replaying on a real GPU, and between it and the CPU."""

import pytest
import torch

from tests.replayer.features import CASES
from tests.support import recorded, replayed_whole
from torchtwin.ops import Call, TensorSpec
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.single import prepared
from torchtwin.twin import Content, Op, Operand, ProgramBuilder, Rank, Step, Twin, file

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]


def record_on(device, name, folder):
    torch.manual_seed(0)
    with torch.device(device):
        return recorded(folder, CASES[name][0]())


@pytest.mark.parametrize(("source", "device"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("name", CASES)
def test_it_replays_whole(tmp_path, name, source, device):
    assert replayed_whole(record_on(source, name, tmp_path), device=device).device == device


@pytest.mark.parametrize("source", ["cpu", "cuda"])
@pytest.mark.parametrize(("made_on", "run_on"), [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("name", CASES)
def test_a_benchmark_runs_on_a_device_that_it_was_not_rehearsed_on(tmp_path, name, source, made_on, run_on):
    twin = file.load(record_on(source, name, tmp_path))
    options = ReplayOptions(device=made_on, torch_only=True)
    with prepared(twin.ranks[0].typical_step, twin.environment, options) as replica:
        replica.device = run_on
        assert min(replica.benchmark().run(2)) > 0


def test_a_kernel_that_fails_is_named(cli, tmp_path):
    flag, builder = TensorSpec("int64", (), device="cuda"), ProgramBuilder()
    builder.add(Op(Call("aten::_assert_async", "", (flag,)), (Operand(0, 0, 0, Content(8)),)))
    file.save(Twin((Rank(0, (Step(builder.build()),)),), "capture"), tmp_path / "job.twin")
    assert "aten::_assert_async(int64[]) crashed on the GPU" in cli.error("replay", tmp_path / "job.twin")
