"""Capturing on a real GPU."""

import pytest
import torch

from tests.support import op_counts, recorded, replayed_whole, script, torchrun
from torchtwin.twin import file

pytestmark = pytest.mark.gpu

TRAINING = """
import torch
from torch import nn
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8 * 14 * 14, 10)).cuda()
images, labels = torch.randn(8, 3, 16, 16).cuda(), torch.randint(10, (8,)).cuda()
def train_step():
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images), labels).backward()
    optimizer.step()
"""
LOOP = """
optimizer = torch.optim.AdamW(model.parameters())
while True:
    train_step()
"""


def test_kernels_and_streams(tmp_path):
    x, side = torch.randn(512, 512, device="cuda"), torch.cuda.Stream()

    def step():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = x @ x
        torch.cuda.current_stream().wait_stream(side)
        y.sum().item()

    path = recorded(tmp_path, step, times=12)
    recorded_step = file.load(path).ranks[0].typical_step
    assert {op.stream for op in recorded_step.program} == {0, 1}
    assert recorded_step.kernels.launched >= 2 and not recorded_step.unseen_work()
    assert replayed_whole(path).device == "cuda"
    replayed_whole(path, device="cpu")


def test_peak_memory_is_the_steps_and_not_the_start_ups(tmp_path):
    torch.empty(1 << 30, dtype=torch.uint8, device="cuda")
    x, before = torch.ones(1 << 20, device="cuda"), torch.cuda.memory_allocated()
    path = recorded(tmp_path, lambda: x.neg().neg(), times=8)
    assert file.load(path).ranks[0].typical_step.peak_memory_bytes == before + 2 * x.nbytes


def test_nccl_collectives_are_recorded_and_the_job_verifies(cli, tmp_path):
    wrap = "torch.distributed.init_process_group('nccl'); model = nn.parallel.DistributedDataParallel(model)"
    command = torchrun(1, script(tmp_path, TRAINING, wrap, LOOP))
    cli("capture", "-o", tmp_path / "job.twin", "--", *command)
    assert op_counts(tmp_path / "job.twin")["c10d::all_reduce"] >= 1
    result = cli.json("verify", "--seconds", 0, "--", *script(tmp_path, TRAINING, LOOP))
    assert result["ops_replayed"] == result["ops_total"] and result["device"] == "cuda"
    assert result["replay"]["kernel_ms"] > 0 and result["replay"]["power_w"] > 0


def test_a_step_in_a_cuda_graph_is_refused_at_once(cli, tmp_path):
    graphed = """
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            train_step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        train_step()
    while True:
        graph.replay()
    """
    command = script(tmp_path, TRAINING, graphed)
    assert "CUDA graph" in cli.error("capture", "-o", tmp_path / "job.twin", "--", *command, timeout=60)


@pytest.mark.parametrize(
    "wait", [str, lambda _: torch.tensor([1.0], device="cuda"), lambda y: torch.tensor([y])]
)
def test_waiting_for_the_device_is_not_host_time(tmp_path, wait):
    x = torch.randn(8192, 8192, device="cuda")
    step = file.load(recorded(tmp_path, lambda: wait((x @ x @ x).sum()), times=12)).ranks[0].typical_step
    assert step.host.gap_us.sum() + step.host.tail_us < step.kernels.duration_us.sum() / 2
