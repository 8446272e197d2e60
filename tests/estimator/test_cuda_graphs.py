"""The host launches a CUDA graph once, however many ops it replays."""

import pytest

from torchtwin.estimator.pricing import price
from torchtwin.hardware.gpus import catalog
from torchtwin.ops import Call, TensorSpec
from torchtwin.twin import NONE, Op, Operand, ProgramBuilder, Rank, Step, Twin


def test_each_run_of_a_graph_is_one_launch():
    spec = TensorSpec(shape=(8,), dtype="float32", device="cuda")
    builder = ProgramBuilder()
    first, second = builder.scope("cuda_graph", "1"), builder.scope("cuda_graph", "2")
    inner = builder.scope("module", "Model", first)
    for number, scope in enumerate([first, inner, first, second, second, NONE, inner, inner]):
        operands = (Operand(number, number),), (Operand(number + 1, number + 1),)
        builder.add(Op(Call("aten::neg", "", (spec,), (spec,)), *operands, scope))
    twin = Twin((Rank(0, (Step(builder.build()),)),), "fake")
    host_us = price(twin, catalog.gpu("h100-sxm"), host_us=10).schedule.host_us
    assert host_us.tolist() == pytest.approx([10, 0, 0, 10, 0, 10, 10, 0])
