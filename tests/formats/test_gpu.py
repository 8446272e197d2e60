"""Traces that PyTorch writes on a CUDA device."""

import pytest
import torch
from torch import nn

import torchtwin
from tests.formats.made_up import names, step_of
from tests.formats.recording import record, training_step
from torchtwin.twin import NONE

pytestmark = pytest.mark.gpu


def synchronized(step):
    return lambda: (step(), torch.cuda.synchronize())


def convolutional():
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
    return training_step(model.cuda(), torch.randn(8, 3, 32, 32, device="cuda"))


def attention():
    layer = nn.TransformerEncoderLayer(128, 2, 256, dropout=0.0, batch_first=True).cuda()
    layer.forward = torch.autocast("cuda", torch.bfloat16)(layer.forward)
    return training_step(layer, torch.randn(4, 64, 128, device="cuda"))


@pytest.mark.parametrize("job", [convolutional, attention])
def test_every_kernel_has_its_op_and_the_step_replays(tmp_path, job):
    pair = record(tmp_path, synchronized(job()))
    linked, alone = step_of(*pair), step_of(pair[1])
    assert names(linked) == names(alone)
    for step in (linked, alone):
        assert len(step.kernels) and (step.kernels.op != NONE).all()
    for paths in (pair, pair[:1], pair[1:]):
        assert torchtwin.replay(paths, iterations=1).skipped == []


def test_a_side_stream_and_a_graph(tmp_path):
    x, side, graph = torch.ones(256, 256, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        x.add_(1).sin_()

    def step():
        graph.replay()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.cos()

    step = step_of(record(tmp_path, synchronized(step))[1])
    owners = [step.program[op] for op in step.kernels.op.tolist()]
    assert [op.call.base_name for op in owners] == ["graph_launch", "graph_launch", "cos"]
    assert owners[0].stream != owners[2].stream
