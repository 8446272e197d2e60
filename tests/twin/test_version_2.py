"""Files of version 2 must open whole for ever. Nothing in fixtures/v2-* may be rewritten to make these pass.

The fixture is a fake capture of a compiled linear layer, norm and GELU on 4 x 128 tokens of 256, after a Triton kernel
that doubles its input, and before FlashAttention.
"""

import torchtwin
from tests.twin.samples import FIXTURES
from tests.twin.test_version_1 import plain
from torchtwin import ops
from torchtwin.twin import file

MODERN = FIXTURES / "v2-modern.twin"
TOKENS, WIDTH = 4 * 128, 256


def test_it_keeps_its_kernels_its_graphs_and_what_the_script_saw():
    twin = file.load(MODERN)
    program = twin.rank().typical_step.program
    calls = {call.name: call for call in reversed(program.calls)}
    assert ops.traffic(calls["triton::double"]) == (2 * TOKENS * WIDTH, 2 * TOKENS * WIDTH)
    assert any(loop.reduced for loop in calls["inductor::kernel"].loops)
    assert {"compiled", "cuda_graph"} <= {scope.kind for scope in program.scopes}
    assert twin.environment.allocator.expandable_segments
    assert ("compute capability", "8.0") in [
        (each.fact, each.value) for each in twin.environment.fake_gpu.answers
    ]
    assert torchtwin.show(MODERN).flops == TOKENS * WIDTH * (4 * WIDTH + 14 * 128)
    assert torchtwin.estimate(MODERN, "l4").batch.recorded == 4


def test_it_is_the_same_when_saved_again(tmp_path):
    file.save(twin := file.load(MODERN), tmp_path / "again.twin")
    assert plain(file.load(tmp_path / "again.twin")) == plain(twin)
