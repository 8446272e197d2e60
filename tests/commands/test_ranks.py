"""Capture under torchrun, and replay of all ranks, on gloo."""

import dataclasses
import json
import subprocess
import sys
from collections import Counter

import pytest

import torchtwin
from tests.support import script, torchrun
from torchtwin.replayer.runtime.ranks import first_host
from torchtwin.twin import file
from torchtwin.twin.passes import Part, select

JOB = """
import torch, torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
rank, pair = dist.get_rank(), dist.new_group([0, 1])
replicated = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
sharded = fully_shard(nn.Sequential(fully_shard(nn.Linear(8, 8)), nn.Tanh(), nn.Linear(8, 8)))
optimizer = torch.optim.SGD([*replicated.parameters(), *sharded.parameters()], lr=0.01)
while True:
    x = torch.randn(4, 8)
    with torch.profiler.record_function("by hand"):
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        work = dist.all_to_all_single(torch.empty(2 + 4 * rank, 8), x, [1 + 2 * rank] * 2, [1, 3], pair, True)
        x = functional.all_reduce(x.sin(), "max", pair) + 1
        work.wait()
        dist.broadcast(x, 1)
        dist.all_gather([torch.empty(4, 8), torch.empty(4, 8)], x)
        dist.barrier()
    sharded(replicated(x)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchtwin.capture(torchrun(2, script(folder, JOB)), folder / "job.twin")
    return folder / "job.twin"


def test_one_twin_holds_every_rank_with_its_collectives(twin):
    first, second = select(file.load(twin), Part(only="by hand")).ranks
    ops = [op.call for op in first.typical_step.program if op.call.name.startswith("c10d::")]
    kinds = ["send", "wait", "all_to_all", "all_reduce", "wait", "wait", "broadcast", "all_gather", "barrier"]
    assert [call.base_name for call in ops] == kinds
    assert (ops[0].collective.peer, ops[3].collective.reduction, ops[6].collective.peer) == (1, "max", 1)
    assert (ops[2].collective.input_splits, ops[2].collective.output_splits) == ((8, 24), (8, 8))
    assert ops[2].collective.group != ops[0].collective.group
    assert second.typical_step.program[0].call.name == "c10d::recv"
    assert {group.ranks for group in second.groups} == {(0, 1)}
    whole = Counter(op.call.name for op in file.load(twin).ranks[0].typical_step.program)
    assert (whole["c10d::all_reduce"], whole["c10d::reduce_scatter"]) == (2, 2)


def test_the_ranks_replay_together(twin):
    result = torchtwin.replay(twin, iterations=12)
    assert (result.ops_replayed, [each.rank for each in result.by_rank]) == (result.ops_total, [0, 1])
    assert not [warning for warning in result.warnings if "NaN" in warning]


def test_communication_alone_under_the_users_own_torchrun(twin):
    command = torchrun(
        2, ["", "-m", "torchtwin", "replay", twin, "--ops", "c10d::*", "--iterations", "2", "--json"]
    )
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert result["ops_replayed"] == result["ops_total"] < 25 and len(result["by_rank"]) == 2


def test_a_generated_benchmark_starts_its_ranks(twin, tmp_path):
    torchtwin.generate(twin, tmp_path / "out", seconds=0)
    command = [sys.executable, tmp_path / "out/benchmark.py", "--json", "--iterations", "2"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["ranks"] == 2


def test_one_rank_alone_lists_what_it_leaves_out(twin):
    result = torchtwin.replay(twin, rank=1, iterations=2)
    assert "c10d::recv" in {note.op for note in result.skipped}
    assert all(note.op.startswith("c10d::") for note in result.skipped if "profiler saw" not in note.reason)


def test_one_rank_among_emulated_ones_waits_for_a_slow_network(twin, tmp_path):
    link = 'bandwidth = "1 Gbit/s"\nlatency = "2 ms"\n'
    (tmp_path / "slow.toml").write_text(f"gpus_per_node = 2\n[intra_node]\n{link}[inter_node]\n{link}")
    result = torchtwin.replay(twin, cluster=tmp_path / "slow.toml", iterations=2)
    assert result.ops_replayed == result.ops_total
    assert result.step_ms > result.exposed_communication_ms > 10


def test_ranks_that_would_hang_are_refused(twin, tmp_path):
    whole = file.load(twin)
    mixed = (whole.ranks[0], select(whole, Part(phase="backward")).ranks[1])
    file.save(dataclasses.replace(whole, ranks=mixed), tmp_path / "mixed.twin")
    with pytest.raises(torchtwin.TorchtwinError, match="collectives do not match"):
        torchtwin.replay(tmp_path / "mixed.twin")
    file.save(dataclasses.replace(whole, world_size=3), tmp_path / "short.twin")
    with pytest.raises(torchtwin.TorchtwinError, match="lacks rank 2"):
        torchtwin.replay(tmp_path / "short.twin")


def test_a_rank_that_dies_ends_the_capture(cli, tmp_path):
    source = "import os, time, torch\ntime.sleep(600) if os.environ['RANK'] == '0' else os._exit(3)"
    done = cli("capture", "-o", tmp_path / "job.twin", "--", *torchrun(2, script(tmp_path, source)), status=2)
    assert "failed with exit status" in done.stderr


def test_slurm_node_lists():
    assert [first_host(nodes) for nodes in ("gpu[03-07,11],login", "a,b", "r[1,2]n[5-6]")] == [
        "gpu03",
        "a",
        "r1n5",
    ]
