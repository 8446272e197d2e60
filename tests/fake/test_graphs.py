"""CUDA graphs on the fake device: a replay is its ops, launched once."""

import pytest
import torch
from torch import nn

import torchtwin
from tests.support import script
from torchtwin.ops import IDLE_FAMILIES, family, flops
from torchtwin.patches import Patches
from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.recorder.fake.stalls import StallWatch
from torchtwin.twin import Phase, file, lifetimes


def training(how):
    def build():
        layers = [nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(2)]
        model, batch = (
            nn.Sequential(nn.Linear(512, 512), *layers).cuda(),
            torch.ones(4096, 512, device="cuda"),
        )
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)

        def step():
            optimizer.zero_grad()
            model(batch).sum().backward()
            torch.distributed.all_reduce(model[0].weight.grad)
            torch.ones(3, device="cpu").neg()
            optimizer.step()

        step()
        if how == "callables":
            samples = tuple((torch.ones_like(batch, requires_grad=True),) for _ in layers)
            torch.cuda.make_graphed_callables(tuple(layers), samples)
        if how != "whole":
            return step
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        graph.keeps = step
        return graph.replay

    return record_rank(build, world_size=2).ranks[0]


def described(program):
    """Each op that computes on the GPU, with its phase, its stream and its modules."""
    return [
        (op.call, op.phase, op.stream, [s.name for s in program.scope_chain(op.scope) if s.kind == "module"])
        for op in program
        if flops(op.call) or op.call.collective
    ]


def graphs_of(program, op):
    return [scope.name for scope in program.scope_chain(op.scope) if scope.kind == "cuda_graph"]


@pytest.fixture(scope="module")
def eager():
    return training("eager")


def test_a_whole_step_in_a_graph_is_the_eager_one_without_the_hosts_ops(eager):
    graphed = training("whole")
    program, plain = graphed.steps[0].program, eager.steps[0].program
    assert described(program) == described(plain) and graphed.groups == eager.groups
    assert all(graphs_of(program, op) == ["CUDA graph 1"] for op in program)
    assert "aten::neg" in {op.call.name for op in plain} - {op.call.name for op in program}
    assert lifetimes(program).peak_bytes("cuda") == lifetimes(plain).peak_bytes("cuda")
    assert sorted(filter(None, lifetimes(program).role)) == sorted(filter(None, lifetimes(plain).role))


def test_graphed_callables_replay_both_passes_under_their_own_modules(eager):
    program = training("callables").steps[0].program
    assert described(program) == described(eager.steps[0].program)
    runs = dict.fromkeys((*graphs_of(program, op), op.phase) for op in program if graphs_of(program, op))
    assert [phase for _, phase in runs] == [Phase.FORWARD] * 2 + [Phase.BACKWARD] * 2


WARMED_UP = """
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(8))).cuda()
optimizer, batch = torch.optim.Adam(model.parameters(), capturable=True), torch.zeros(32, 64, device="cuda")

def step():
    optimizer.zero_grad()
    (loss := model(batch).sum()).backward()
    optimizer.step()
    return loss

with torch.cuda.stream(torch.cuda.Stream()):
    for _ in range(5):
        step()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    loss = step()
for _ in range(4):
    batch.copy_(torch.ones(32, 64))
    graph.replay()
"""


def test_the_step_is_a_replay_and_not_the_warm_up(tmp_path):
    path = tmp_path / "job.twin"
    assert (
        torchtwin.capture(script(tmp_path, WARMED_UP), path, target="l4").flops
        == (8 * 3 - 1) * 2 * 32 * 64 * 64
    )
    twin = file.load(path)
    program = twin.ranks[0].steps[0].program
    assert [op.call.name for op in program if not graphs_of(program, op)] == ["aten::ones", "aten::copy_"]
    assert twin.environment.fake_gpu.name == "NVIDIA L4"


def test_a_compiled_region_that_modes_see_as_one_operator_is_recorded_as_its_kernels():
    def build():
        StallWatch(patches)
        compiled = torch.compile(
            lambda x: (x @ x).sin().cos(), options={"wrap_inductor_compiled_regions": True}
        )
        matrix = torch.empty(512, 512, device="cuda")
        compiled(matrix)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            compiled(matrix)
        return graph.replay

    with Patches() as patches:
        program = record_rank(build).ranks[0].steps[0].program
    working = [op for op in program if family(op.call) not in IDLE_FAMILIES]
    assert [op.call.name for op in working] == ["aten::mm", "inductor::kernel"]
    assert all(graphs_of(program, op) for op in working)
