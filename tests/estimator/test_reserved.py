"""What a recorded job reserves, and what its peak is made of."""

import pytest
import torch
import torch.distributed as dist
from msgspec import structs
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import torchtwin
from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.twin import file, passes

MIB, GIB = 2**20, 2**30
WIDTH, ROWS = 1024, 8192
WEIGHT, ACTIVATION = 4 * WIDTH * WIDTH, 4 * ROWS * WIDTH


@pytest.fixture
def estimate(tmp_path):
    def run(build, target="l4", **options):
        file.save(
            passes.anonymize(record_rank(build, **options)), path := tmp_path / "anonymous.twin", force=True
        )
        return torchtwin.estimate(path, target)

    return run


def empty(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8, device="cuda").zero_()


def growing(between=lambda: None):
    def step():
        for size in (4, 5, 6):
            empty(size * GIB)
            between()

    return lambda: step


def test_the_settings_are_the_scripts(estimate, monkeypatch):
    assert estimate(growing()).reserved_memory_bytes == 15 * GIB
    assert estimate(growing(lambda: torch.cuda.empty_cache())).reserved_memory_bytes == 6 * GIB
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    assert estimate(growing()).reserved_memory_bytes == 6160 * MIB

    def with_a_fifth():
        torch.cuda.set_per_process_memory_fraction(0.2)
        return growing()()

    assert estimate(with_a_fifth).fits is False


def test_a_full_gpu_empties_its_cache_before_it_fails(estimate):
    result = estimate(growing(), "t4")
    assert (result.fits, result.peak_memory_bytes, result.reserved_memory_bytes) == (True, 6 * GIB, 9 * GIB)


def test_fragmentation_alone_can_make_a_job_fail(estimate):
    def step():
        empty(12 * GIB)
        return empty(GIB), empty(12 * GIB)

    result = estimate(lambda: step)
    assert (result.fits, result.peak_memory_bytes, result.reserved_memory_bytes) == (
        False,
        13 * GIB,
        24 * GIB,
    )
    assert result.memory.headroom_bytes < 0
    assert "fragmented" in [warning.code for warning in result.warnings]


@pytest.mark.parametrize(("shares", "blocks"), [(False, 1), (True, 4)])
def test_a_block_that_another_stream_uses_is_not_reused_while_the_host_runs_ahead(estimate, shares, blocks):
    def build():
        side = torch.cuda.Stream()

        def step():
            for _ in range(4):
                empty(GIB).record_stream(side if shares else torch.cuda.current_stream())
            torch.cuda.synchronize()

        return step

    assert estimate(build).reserved_memory_bytes == blocks * GIB


def test_a_collective_keeps_its_tensors_until_it_is_waited_for(estimate):
    def step():
        for work in [dist.all_reduce(empty(GIB), async_op=True) for _ in range(3)]:
            work.wait()

    assert estimate(lambda: step, world_size=2).reserved_memory_bytes == 3 * GIB


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.activation = nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()

    def forward(self, x):
        return self.activation(self.linear(x))


def parts_of(tmp_path, *, rows=ROWS, wrap=lambda block: block, run=nn.Module.__call__, **options):
    def build():
        model = nn.Sequential(*(wrap(Block().cuda()) for _ in range(4)))
        optimizer = torch.optim.Adam(model.parameters(), fused=True)

        def step():
            optimizer.zero_grad()
            run(model, torch.ones(rows, WIDTH, device="cuda")).float().sum().backward()
            optimizer.step()

        return step

    file.save(record_rank(build, **options), path := tmp_path / "job.twin", force=True)
    result = torchtwin.estimate(path, "l4")
    sizes = {
        name: size for name, size in structs.asdict(result.memory.parts).items() if name.endswith("_bytes")
    }
    assert sum(sizes.values()) == result.reserved_memory_bytes
    assert sum(list(sizes.values())[:-2]) == result.peak_memory_bytes
    return result.memory.parts


def test_the_peak_of_a_large_batch_is_its_activations(tmp_path):
    parts = parts_of(tmp_path)
    assert (parts.weights_bytes, parts.optimizer_bytes) == (4 * WEIGHT, 8 * WEIGHT + 4 * 4)
    assert (parts.phase, parts.module, parts.gradients_bytes) == ("backward", "Sequential.3.linear", WEIGHT)
    assert parts.temporary_bytes // ACTIVATION == 2  # The gradients of that layer's input and output.
    kept = {each.module: (each.modules, each.bytes // ACTIVATION) for each in parts.activations_by_module}
    assert kept == {"Sequential.*.activation": (3, 3), None: (1, 1)}
    assert parts.workspace_bytes == 2 * (8 * MIB + 128 * 1024)


def test_recomputed_tensors_are_activations_of_their_own_module(tmp_path):
    parts = parts_of(tmp_path, run=lambda model, x: checkpoint(model, x, use_reentrant=False))
    assert structs.astuple(parts.activations_by_module[0]) == (
        "Sequential.*.activation",
        "Tanh",
        3,
        3 * ACTIVATION,
    )


def test_cast_and_gathered_weights_are_no_activations(tmp_path):
    def in_half(model, x):
        with torch.autocast("cuda"):
            return model(x)

    assert parts_of(tmp_path, run=in_half).weight_copies_bytes == 4 * WEIGHT // 2
    parts = parts_of(tmp_path, rows=8, wrap=fully_shard, world_size=4)
    assert parts.weights_bytes == WEIGHT
    assert parts.weight_copies_bytes >= WEIGHT > 8 * parts.activations_bytes
