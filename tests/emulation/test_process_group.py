"""Plain torch.distributed calls in a process that stands as one rank of many."""

import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from msgspec.structs import replace
from torch import nn

from torchtwin.emulation.group import EmulatedGroup
from torchtwin.emulation.settings import World
from torchtwin.emulation.world import emulated
from torchtwin.hardware.clusters import Link

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

N = 8
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def world(cluster):
    with emulated(World(cluster=cluster, size=N, rank=2), "nccl") as emulation:
        yield emulation


@pytest.fixture
def slow(cluster):
    """A megabyte takes 0.1 s, which dwarfs this machine's own noise."""
    return replace(cluster, gpus_per_node=1, inter_node=Link(bandwidth=1e7, latency=0.0))


def unset(*shape):
    return torch.full(shape, float("nan"))


def pieces():
    return list(unset(N, 4).unbind())


def coalesced(x):
    outputs = [unset(N * 4), unset(N * 4)]
    with dist._coalescing_manager(device=x.device):
        for output in outputs:
            dist.all_gather_into_tensor(output, x)
    return outputs


def into(output, call):
    call(output)
    return output


def swapped(x, received):
    operations = [dist.P2POp(dist.isend, x, 3), dist.P2POp(dist.irecv, received, 1)]
    return [work.wait() for work in dist.batch_isend_irecv(operations)]


CALLS = {
    "all_reduce": [
        lambda x: into(x, dist.all_reduce),
        lambda x: into([x], dist.all_reduce_coalesced),
        lambda x: into(x, lambda t: dist.group.WORLD.allreduce(t).wait()),
        lambda x: dist.all_reduce(x, async_op=True).get_future().wait(),
        lambda x: into(x.to_sparse(), dist.all_reduce).to_dense(),
        lambda x: functional.all_reduce(x, "avg", dist.group.WORLD),
        lambda x: functional.all_reduce_coalesced([x, x], "sum", dist.group.WORLD),
    ],
    "all_gather": [
        lambda x: into(pieces(), lambda out: dist.all_gather(out, x)),
        lambda x: into(unset(N, 4), lambda out: dist.all_gather_into_tensor(out, x[None])),
        lambda x: into([unset(n) for n in range(2, N + 2)], lambda out: dist.all_gather(out, x)),
        lambda x: into([[p] for p in pieces()], lambda out: dist.all_gather_coalesced(out, [x]))[0],
        lambda x: functional.all_gather_tensor(x, 0, dist.group.WORLD),
        coalesced,
    ],
    "reduce_scatter": [
        lambda x: into(unset(4), lambda out: dist.reduce_scatter(out, [x] * N)),
        lambda x: into(unset(4), lambda out: dist.reduce_scatter_tensor(out, x.repeat(N))),
        lambda x: functional.reduce_scatter_tensor(x.repeat(N), "sum", 0, dist.group.WORLD),
    ],
    "all_to_all": [
        lambda x: into(pieces(), lambda out: dist.all_to_all(out, [x] * N)),
        lambda x: into(unset(N * 4), lambda out: dist.all_to_all_single(out, x.repeat(N))),
        lambda x: into(unset(N), lambda out: dist.all_to_all_single(out, x, [1] * N, [4] + [0] * (N - 1))),
        lambda x: functional.all_to_all_single(x.repeat(N), None, None, dist.group.WORLD),
    ],
    "broadcast": [
        lambda x: into(unset(4), lambda out: dist.broadcast(out, 0)),
        lambda x: functional.broadcast(x, 2, dist.group.WORLD),
    ],
    "reduce": [lambda x, root=root: into(x, lambda t: dist.reduce(t, root)) for root in (0, 2)],
    "gather": [
        lambda x: into(pieces(), lambda out: dist.gather(x, out, 2)),
        lambda x: into(x, lambda t: dist.gather(t, None, 0)),
    ],
    "scatter": [
        lambda x: into(unset(4), lambda out: dist.scatter(out, [x] * N, 2)),
        lambda x: into(unset(4), lambda out: dist.scatter(out, None, 0)),
    ],
    "send": [lambda x: into(x, lambda t: dist.send(t, 5))],
    "recv": [
        lambda x: into(unset(4), lambda out: dist.recv(out, 5)),
        lambda x: into(unset(4), dist.recv),
        lambda x: into(unset(4), lambda out: swapped(x, out)),
    ],
    "barrier": [lambda x: into(x, lambda _: dist.barrier())],
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "number"), [(kind, n) for kind in CALLS for n in range(len(CALLS[kind]))])
def test_every_collective_is_timed_and_finite(world, kind, number, device):
    with torch.device(device):
        results = CALLS[kind][number](torch.rand(4))
    assert all(torch.isfinite(tensor).all() for tensor in results)
    split = world.lap().split()
    assert split.operations[kind].seconds > 0
    assert split.exposed + split.hidden >= 0.99 * split.operations[kind].seconds


def test_no_operation_of_a_process_group_is_left_to_pytorch(world):
    words = ("reduce", "gather", "scatter", "alltoall", "all_to_all", "broadcast", "send", "recv", "barrier")
    names = [name for name in vars(dist.ProcessGroup) if any(word in name for word in words)]
    assert [name for name in names if name not in vars(EmulatedGroup) and not name.startswith("__")] == []
    with pytest.raises(RuntimeError, match="No backend"):
        dist.ProcessGroup._get_backend(dist.group.WORLD, torch.device("cpu"))  # so others would raise


def test_the_script_believes_in_the_world_and_it_is_undone(cluster):
    with emulated(World(cluster=cluster, size=1024, rank=7), "nccl"):
        assert (dist.get_rank(), dist.get_world_size()) == (7, 1024)
        assert into(torch.ones(()), dist.all_reduce) == into(torch.tensor([1]), dist.all_reduce) == 1024
        total = torch.ones(2, dtype=torch.float16)
        for _ in range(20):
            dist.all_reduce(total)
        assert total.isfinite().all()
        assert dist.new_group([0, 1]) == dist.GroupMember.NON_GROUP_MEMBER
        assert dist.get_rank(dist.new_group(range(3, 1024, 4))) == 1
        with pytest.raises(ValueError, match="1024 ranks"):
            dist.all_gather(pieces(), torch.ones(4))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert not isinstance(dist.group.WORLD, EmulatedGroup)
    dist.destroy_process_group()


def test_objects(world):
    gathered = into([None] * N, lambda out: dist.all_gather_object(out, {"rank": 2}))
    assert (
        gathered == into([None] * N, lambda out: dist.gather_object({"rank": 2}, out, 2)) == [{"rank": 2}] * N
    )
    assert into(["own"], lambda out: dist.broadcast_object_list(out, src=0)) == ["own"]
    assert into([None], lambda out: dist.scatter_object_list(out, list("abcdefgh"), src=2)) == ["c"]
    assert into(["own"], lambda out: dist.scatter_object_list(out, None, src=0)) == ["own"]
    assert into(["own"], lambda out: dist.recv_object_list(out, src=0)) == ["own"]
    dist.send_object_list(["own"], dst=0)
    assert {"broadcast", "scatter", "send", "recv"} < set(world.lap().split().operations)
    assert any("broadcast_object_list from absent rank 0" in note for note in world.notes)


def test_experts_get_tokens_that_match_the_counts_they_were_told(world):
    counts = torch.arange(N)
    incoming = into(torch.empty_like(counts), lambda out: dist.all_to_all_single(out, counts))
    experts = torch.repeat_interleave(torch.arange(N), counts)
    received = torch.empty(int(incoming.sum()), dtype=torch.long)
    dist.all_to_all_single(received, experts, incoming.numpy(), counts.numpy())  # as Megatron does
    assert received.tolist() == [2] * 2 * N


@pytest.mark.parametrize("device", DEVICES)
def test_a_collective_runs_behind_compute_and_is_split_so(slow, device):
    with emulated(World(cluster=slow, size=2)) as emulation:
        tensor = torch.zeros(500_000, device=device)
        dist.all_reduce(tensor[:1])
        emulation.lap()
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed()
        time.sleep(0.05)
        work.wait()
        split = emulation.lap().split()
    assert split.operations["all_reduce"].seconds == pytest.approx(0.2)
    assert split.total >= split.hidden + split.exposed >= 0.19
    assert split.hidden >= 0.049


@pytest.mark.parametrize("device", DEVICES)
def test_two_groups_share_a_link(slow, device):
    with emulated(World(cluster=slow, size=3)) as emulation:
        groups = [dist.new_group([0, peer]) for peer in (1, 2)]
        tensor = torch.zeros(125_000, device=device)
        emulation.lap()
        for work in [dist.all_reduce(tensor, group=group, async_op=True) for group in groups]:
            work.wait()
        assert emulation.lap().split().total >= 0.095


def test_the_transport_takes_its_cpu_time(slow):
    costly = replace(slow, cpu_us={"all_reduce": ((1, 20_000.0),)})
    with emulated(World(cluster=costly, size=2)):
        began = time.process_time()
        work = dist.all_reduce(torch.zeros(250_000), async_op=True)
        while not work.is_completed():
            time.sleep(0.02)
        assert 0.039 <= time.process_time() - began < 0.08


@pytest.mark.parametrize(("what_if", "least"), [({"straggler": 2.0}, 0.045), ({"jitter": 0.3}, 0.03)])
def test_slow_ranks_hold_a_collective_up(cluster, what_if, least):
    with emulated(World(cluster=cluster, size=1024, **what_if)) as emulation:
        time.sleep(0.05)
        dist.barrier()
        assert emulation.lap().split().peer_wait >= least


def parallelised(strategy, model, device):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    if strategy == "ddp":
        return nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    mesh = init_device_mesh(device, (16, 4), mesh_dim_names=("outer", "inner"))
    if "tensor" in strategy:
        parallelize_module(model, mesh["inner"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if strategy != "tensor":
        fully_shard(model, mesh=mesh if strategy == "hsdp" else mesh["outer"])
    return model


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("strategy", "kinds"),
    [
        ("ddp", {"all_reduce"}),
        ("fsdp", {"all_gather", "reduce_scatter"}),
        ("hsdp", {"all_gather", "reduce_scatter", "all_reduce"}),
        ("tensor", {"all_reduce"}),
        ("fsdp and tensor", {"all_gather", "reduce_scatter", "all_reduce"}),
    ],
)
def test_parallel_strategies_train(cluster, strategy, kinds, device):
    with emulated(World(cluster=cluster, size=64, rank=5)) as emulation:
        layers = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)).to(device)
        model = parallelised(strategy, layers, device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(4):
            emulation.lap()
            loss = model(torch.randn(8, 32, device=device)).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        split = emulation.lap().split()
        assert loss.isfinite()
    assert set(split.operations) == kinds
    assert split.exposed > 0


def test_ddps_wait_at_the_end_of_backward_is_exposed(slow):
    with emulated(World(cluster=slow, size=2)) as emulation:
        model = nn.parallel.DistributedDataParallel(nn.Linear(500, 500, bias=False))
        emulation.lap()
        model(torch.ones(1, 500)).sum().backward()
        split = emulation.lap().split()
    assert split.exposed + split.hidden >= 0.099
    assert split.exposed > split.hidden


def test_compiled_code_is_emulated_too(world):
    @torch.compile(backend="aot_eager")
    def reduced(x):
        x = x * 2
        dist.all_reduce(x)
        return x + 1

    assert reduced(torch.ones(2)).tolist() == [2 * N + 1] * 2
    assert world.lap().split().operations["all_reduce"].count == 1


def test_a_rank_loads_its_own_shards_again_and_spares_a_whole_checkpoint(world, tmp_path):
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    def state(value):
        return {
            "weight": DTensor.from_local(torch.full((4,), value), init_device_mesh("cpu", (N,)), [Shard(0)])
        }

    checkpoint.save(state(1.0), checkpoint_id=tmp_path / "own")
    checkpoint.load(loaded := state(0.0), checkpoint_id=tmp_path / "own")
    assert loaded["weight"].to_local().tolist() == [1] * 4

    checkpoint.save({"weight": torch.arange(4.0 * N)}, checkpoint_id=tmp_path / "whole", no_dist=True)
    checkpoint.save(state(1.0), checkpoint_id=tmp_path / "whole")
    checkpoint.load(loaded, checkpoint_id=tmp_path / "whole")
    assert loaded["weight"].to_local().tolist() == [8, 9, 10, 11]
    assert {note.code for note in world.notes} >= {"checkpoint-partial", "checkpoint-skipped"}


def test_tokens_go_to_experts_and_come_back_with_gradients(world):
    from torch.distributed._functional_collectives import all_to_all_single_autograd as exchange

    tokens, counts = torch.ones(3 * N, 5, requires_grad=True), torch.tensor([1, 5] * (N // 2))
    arriving = into(torch.empty_like(counts), lambda out: dist.all_to_all_single(out, counts)).tolist()
    here = exchange(tokens, arriving, counts.tolist(), dist.group.WORLD)
    exchange(here * 2, counts.tolist(), arriving, dist.group.WORLD).sum().backward()
    assert arriving == [1] * N and (tokens.grad == 2).all()
    assert world.lap().split().operations["all_to_all"].count == 5


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="new in torch 2.14")
def test_gather_into_one_tensor(world):
    assert into(unset(N), lambda out: dist.gather_single(torch.ones(1), out, 2)).tolist() == [1] * N
    dist.gather_single(torch.ones(1), None, 0)
    assert world.lap().split().operations["gather"].nbytes == 2 * N * 4


def test_groups_can_be_split(world):
    half = dist.split_group(split_ranks=[[0, 2, 4, 6], [1, 3, 5, 7]])
    assert dist.get_process_group_ranks(dist.split_group(half, [[0, 1], [2, 3]])) == [0, 2]
    assert dist.split_group(half, [[2, 3]]) is None


def test_zero_consolidates_every_ranks_share(world):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    weights = [nn.Parameter(torch.ones(3)) for _ in range(2 * N + 1)]
    optimizer = ZeroRedundancyOptimizer(weights, torch.optim.Adam)
    sum(weights).sum().backward()
    optimizer.step()
    optimizer.consolidate_state_dict(to=2)
    state = optimizer.state_dict()
    assert [each["exp_avg"].shape for each in state["state"].values()] == [(3,)] * len(weights)
    optimizer.load_state_dict(state)
    assert world.lap().split().operations["broadcast"].nbytes > (len(weights) - 2) * 2 * 3 * 4
    assert any("consolidate_state_dict" in note for note in world.notes)
