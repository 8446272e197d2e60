"""Small jobs whose step time can be worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from torchtwin.errors import TorchtwinError
from torchtwin.estimator import Job, Machine, Settings, estimate_on_gpu, for_cuda, friction, gpu_of, summarise
from torchtwin.estimator.simulator import BLOCK, BLOCKS_QUEUED
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.ops import Call, Collective, calls, collective_call, tensor_spec
from torchtwin.twin import Content, Group, Op, Operand, ProgramBuilder, Rank, Step, Twin
from torchtwin.twin.validation import check_twin

MATRIX = tensor_spec("float16", (4096, 4096), device="cuda")
PRODUCT = Call("aten::mm", "", (MATRIX, MATRIX), (MATRIX,))
MB = 1_000_000


class Writer:
    def __init__(self):
        self.builder, self.numbers = ProgramBuilder(), iter(range(10, 10**9))

    def products(self, count=1, stream=0):
        for _ in range(count):
            weight, number = Operand(0, 0, content=Content(MATRIX.nbytes)), next(self.numbers)
            result = Operand(number, number, content=Content(MATRIX.nbytes))
            self.builder.add(Op(PRODUCT, (weight, weight), (result,), stream=stream))
        return self

    def start(self, kind, nbytes, group=0, peer=None, blocking=False, stream=0):
        handle, described = (
            Operand(next(self.numbers)),
            Collective(kind, group, nbytes, nbytes, peer, blocking=blocking),
        )
        self.builder.add(Op(collective_call(described), (), (handle,), stream=stream))
        return handle

    def block(self, kind, nbytes, group=0, peer=None):
        self.start(kind, nbytes, group, peer, blocking=True)
        return self

    def wait(self, *handles):
        for handle in handles:
            self.builder.add(Op(calls.WAIT, (handle,)))
        return self

    def step(self):
        return Step(self.builder.build())


def job_of(steps, groups=None):
    everyone = (Group(tuple(range(len(steps)))),)
    ranks = (Rank(rank, (step,), groups(rank) if groups else everyone) for rank, step in enumerate(steps))
    return Twin(tuple(ranks), "fake", len(steps))


@pytest.fixture(scope="module")
def machine(cluster_file):
    cluster = load_cluster(cluster_file)
    # At a low clock nothing is throttled, so that every product takes the same time.
    return Machine(cluster, gpu_of(cluster, None), Settings(clock_mhz=900, host_us=0.01))


@pytest.fixture
def frictionless(monkeypatch):
    monkeypatch.setattr(friction, "DEVICE_SPREAD", 0.0)
    monkeypatch.setattr(friction, "TRANSFER_SHARE", 0.0)


@pytest.fixture(scope="module")
def product_ms(machine):
    return estimate(job_of([Writer().products().step()]), machine).step_ms


def estimate(twin, machine, **stragglers):
    return summarise(Job(twin, replace(machine, **stragglers)).simulate(), None)


@pytest.mark.parametrize(("host_us", "reads_back"), [(1, False), (5000, False), (300, True)])
def test_one_rank_agrees_with_the_single_gpu_estimate(machine, host_us, reads_back):
    writer = Writer().products(20)
    if reads_back:
        writer.builder.add(Op(calls.SYNCHRONIZE_STREAM))
    twin, chosen = job_of([writer.products(20).step()]), Settings(host_us=host_us)
    alone = estimate_on_gpu(for_cuda(twin, twin.rank().steps[0]), machine.gpu, chosen)
    together = estimate(twin, replace(machine, settings=chosen))
    assert (together.step_ms, together.energy_j) == pytest.approx((alone.step_ms, alone.energy_j), rel=0.01)
    assert together.peak_memory_bytes == alone.peak_memory_bytes


def test_a_blocking_collective_is_exposed(machine, product_ms, frictionless):
    result = estimate(job_of([Writer().products(3).block("all_reduce", 100 * MB).step()] * 2), machine)
    assert result.step_ms == pytest.approx(3 * product_ms + 1, rel=0.005)
    assert result.exposed_communication_ms == pytest.approx(1, rel=0.01)
    assert result.flops == 2 * 3 * 2 * 4096**3
    assert [(row.op, row.ranks, row.count, row.bytes) for row in result.by_collective] == [
        ("all_reduce", 2, 1, 100 * MB)
    ]


@pytest.mark.parametrize("products", [2, 20])
@pytest.mark.parametrize("transfer_ms", [1, 40])
def test_compute_hides_a_collective_up_to_its_own_length(
    machine, product_ms, frictionless, products, transfer_ms
):
    writer = Writer()
    handle = writer.start("all_reduce", transfer_ms * 100 * MB)
    result = estimate(job_of([writer.products(products).wait(handle).step()] * 2), machine)
    assert result.step_ms == pytest.approx(max(products * product_ms, transfer_ms), rel=0.005)
    assert result.exposed_communication_ms == pytest.approx(
        max(transfer_ms - products * product_ms, 0), abs=0.02
    )


def test_a_hidden_collective_still_slows_compute_and_the_slowest_device_sets_the_pace(machine, product_ms):
    writer = Writer()
    handle = writer.start("all_reduce", 500 * MB)
    result = estimate(job_of([writer.products(20).wait(handle).step()] * 2), machine)
    assert result.compute_ms == pytest.approx(20 * product_ms + 5 * friction.TRANSFER_SHARE, rel=0.002)
    assert result.waiting_ms == pytest.approx(
        result.compute_ms * friction.DEVICE_SPREAD / np.sqrt(np.pi), rel=0.06
    )


def test_a_collective_on_a_stream_of_its_own_slows_compute_too(machine, product_ms, monkeypatch):
    monkeypatch.setattr(friction, "DEVICE_SPREAD", 0.0)
    writer = Writer()
    writer.start("all_reduce", 100 * MB, blocking=True, stream=1)
    step_ms = Job(job_of([writer.products(4).step()] * 2), machine).simulate().step_us / 1000
    assert step_ms == pytest.approx(4 * product_ms + friction.TRANSFER_SHARE * 1.0, rel=0.01)


def test_a_host_may_spend_time_on_each_peer_of_a_collective(machine, frictionless):
    checked = replace(machine, cluster=structs.replace(machine.cluster, host_per_peer=1e-3))
    twin = job_of([Writer().block("all_reduce", 8).block("all_reduce", 8).step()] * 4)
    assert Job(twin, checked).simulate().step_us == pytest.approx(2 * 3 * 1000, rel=0.02)


def test_transfers_share_a_link_but_not_different_links(machine, frictionless):
    def both(groups, sizes):
        writer = Writer().products()
        step = writer.wait(
            *(writer.start("all_gather", size, group) for group, size in enumerate(sizes))
        ).step()
        return estimate(job_of([step] * 4, groups), machine).exposed_communication_ms

    def near(rank, name=""):
        return Group((rank // 2 * 2, rank // 2 * 2 + 1), name)

    assert both(lambda rank: (near(rank, "a"), near(rank, "b")), (2000 * MB, 2000 * MB)) == pytest.approx(
        20, rel=0.01
    )
    assert both(
        lambda rank: (near(rank), Group((rank % 2, rank % 2 + 2))), (2000 * MB, 200 * MB)
    ) == pytest.approx(10, rel=0.01)


def test_everyone_waits_for_a_straggler(machine, product_ms, frictionless):
    twin = job_of([Writer().products(10).block("all_reduce", 4).step()] * 512)
    result = estimate(twin, machine, stragglers={77: 1.5})
    others, straggler = result.by_rank
    assert (len(others.ranks), straggler.ranks) == (511, [77])
    assert result.step_ms - result.exposed_communication_ms == pytest.approx(15 * product_ms, rel=0.005)
    assert (others.waiting_ms, straggler.waiting_ms) == pytest.approx((5 * product_ms, 0), abs=0.05)
    assert np.mean(result.cluster_power_over_time_w) == pytest.approx(512 * result.power_w, rel=0.01)
    assert result.energy_j == pytest.approx(512 * result.power_w * result.step_ms / 1000)


def pipeline(stages, micro_batches):
    steps = []
    for stage in range(stages):
        writer = Writer()
        for way, products in ((1, 1), (-1, 2)):
            for _ in range(micro_batches):
                if 0 <= stage - way < stages:
                    writer.block("recv", 4, peer=stage - way)
                writer.products(products)
                if 0 <= stage + way < stages:
                    writer.start("send", 4, peer=stage + way)
        steps.append(writer.step())
    return job_of(steps)


@pytest.mark.parametrize(("stages", "micro_batches"), [(4, 8), (2, 1), (8, 3)])
def test_a_pipeline_has_its_bubble(machine, frictionless, stages, micro_batches):
    result = estimate(pipeline(stages, micro_batches), machine)
    assert 1 - result.compute_ms / result.step_ms == pytest.approx(
        (stages - 1) / (micro_batches + stages - 1), abs=0.003
    )


def test_the_predicted_timeline_is_a_sound_twin_in_which_no_stage_runs_early(machine):
    twin = Job(pipeline(3, 2), machine).simulate().as_twin(10**6)
    check_twin(twin)
    steps = [rank.steps[0] for rank in twin.ranks]
    firsts = [step.start_us + step.kernels.start_us[step.kernels.kind == 0].min() for step in steps]
    assert np.diff(firsts) == pytest.approx(steps[0].kernels.duration_us[0], rel=0.03)


ACTS = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 2), st.integers(1, 300), st.integers(0, 2)),
    min_size=1,
    max_size=8,
)


@settings(max_examples=25)
@given(ACTS)
def test_the_short_cuts_change_nothing(machine, acts):
    """Against a job in which every rank is simulated, and no collective is folded into its stream."""
    writer, under_way = Writer(), []
    for products, group, size, left_open in acts:
        under_way.append(writer.start("all_reduce", size * MB, group))
        writer.products(products)
        while len(under_way) > left_open:
            writer.wait(under_way.pop(0))

    def groups(rank):
        return Group((rank // 2 * 2, rank // 2 * 2 + 1)), Group((rank % 2, rank % 2 + 2)), Group((0, 1, 2, 3))

    twin = job_of([writer.products().wait(*under_way).step()] * 4, groups)
    quick = Job(twin, machine).simulate()
    spelled_out = Job(
        twin, replace(machine, stragglers={rank: 1 + rank * 1e-9 for rank in range(4)})
    ).simulate()
    assert (len(quick.timelines), len(spelled_out.timelines)) == (1, 4)
    assert not any(each.transfers.folded.any() for each in spelled_out.ranks)
    assert quick.step_us == pytest.approx(spelled_out.step_us, rel=1e-3)


def test_the_host_runs_only_a_queue_ahead(machine, product_ms):
    run = Job(job_of([Writer().products(3000).step()]), machine).simulate().timelines[0]
    ahead = (run.ended_us - run.stall_us[-1]) / 1000 / product_ms
    assert BLOCK * (BLOCKS_QUEUED - 1) < ahead <= BLOCK * (BLOCKS_QUEUED + 1)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (
            [("all_reduce", 8)],
            [("all_gather", 8)],
            "call 1 in the group of ranks 0, 1 is all_reduce of 8 bytes on rank 0, but all_gather",
        ),
        ([("all_reduce", 8)], [("all_reduce", 16)], "but all_reduce of 16 bytes on rank 1"),
        ([("all_reduce", 8)] * 3, [("all_reduce", 8)] * 2, "rank 0 makes 3 and rank 1 makes 2"),
        ([("all_reduce", 8)], [], "rank 1 takes no part"),
        (
            [("send", 8, 0, 1)],
            [("send", 8, 0, 0)],
            "takes no part in the communication from rank 0 to rank 1",
        ),
        ([("send", 8, 0, 5)], [], "names member 5 of a group of 2"),
        (
            [("all_reduce", 8, 0), ("all_reduce", 8, 1)],
            [("all_reduce", 8, 1), ("all_reduce", 8, 0)],
            "deadlock",
        ),
        (
            [("recv", 8, 0, 1), ("send", 8, 0, 1)],
            [("recv", 8, 0, 0), ("send", 8, 0, 0)],
            "rank 0 waits at .* from rank 1 to rank 0",
        ),
    ],
)
def test_mismatched_communication_is_explained(machine, first, second, message):
    writers = Writer().products(), Writer().products()
    for writer, own in zip(writers, (first, second), strict=True):
        for call in own:
            writer.block(*call)
    twin = job_of([writer.step() for writer in writers], lambda _: (Group((0, 1), "a"), Group((0, 1), "b")))
    with pytest.raises(TorchtwinError, match=message):
        estimate(twin, machine)


def test_a_ring_of_sends_that_really_ran_was_buffered(machine):
    ring = job_of(
        [
            Writer().block("send", 10 * MB, peer=(n + 1) % 4).block("recv", 10 * MB, peer=(n - 1) % 4).step()
            for n in range(4)
        ]
    )
    with pytest.raises(TorchtwinError, match="deadlock"):
        estimate(ring, machine)
    result = estimate(replace(ring, origin="capture"), machine)
    assert result.step_ms == pytest.approx(1, rel=0.01)
    assert any("buffered" in warning for warning in result.warnings)


def test_absent_ranks_are_taken_to_be_like_the_present(machine):
    whole = job_of([Writer().products().block("all_reduce", 100 * MB).step()] * 8)
    full, partial = estimate(whole, machine), estimate(replace(whole, ranks=whole.ranks[3:4]), machine)
    assert (partial.step_ms, partial.energy_j, partial.flops) == pytest.approx(
        (full.step_ms, full.energy_j, full.flops)
    )
    assert any("1 of the job's 8 ranks" in warning for warning in partial.warnings)


@pytest.mark.parametrize(
    ("target", "kind", "ranks", "mib"),
    [
        ("h100-sxm", "all_reduce", 8, 688),
        ("h100-sxm", "all_to_all", 2, 688 + 384),
        ("h100-sxm", "all_to_all", 16, 688 + 7 * 384),
        ("l40s", "all_to_all", 4, 400 + 3 * 48),
    ],
)
def test_nccl_takes_memory_for_each_group_and_each_peer_of_an_all_to_all(machine, target, kind, ranks, mib):
    twin = job_of([Writer().products().block("all_gather", MB).block(kind, MB).step()] * ranks)
    gpu = gpu_of(machine.cluster, target)
    alone = estimate_on_gpu(for_cuda(twin, twin.rank().steps[0]), gpu, machine.settings)
    for result in (estimate(twin, replace(machine, gpu=gpu)), alone):
        assert result.memory.communication_bytes == mib << 20


def test_a_job_that_only_communicates(machine):
    result = estimate(job_of([Writer().block("all_reduce", 100 * MB).step()] * 2), machine)
    assert result.step_ms == pytest.approx(1, rel=0.01)
    assert (result.flop_utilization, result.peak_memory_bytes, result.fits) == (None, None, None)
