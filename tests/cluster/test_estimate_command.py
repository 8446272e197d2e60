import subprocess
import sys

import pytest
import torch

from torchtwin.api.estimate import estimate
from torchtwin.errors import TorchtwinError
from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.twin import file


@pytest.fixture(scope="module")
def megatron(data):
    return sorted((data / "traces/public/astra-sim/megatron-tp8").glob("*kineto*"))


@pytest.fixture(scope="module")
def two_ranks(data):
    return sorted((data / "traces/cpu").glob("*ddp*"))


def test_a_real_trace_keeps_its_kernels_and_its_waits(megatron):
    result = estimate(megatron, cluster="dgx-a100")
    assert result.scaled_from == "a100-sxm4-80gb"
    assert result.compute_ms == pytest.approx(131.5, rel=0.02)  # and the gaps between the kernels
    for row in result.by_rank:
        assert row.recreated_step_ms == pytest.approx(row.recorded_step_ms, rel=0.05)
    assert min(result.by_rank, key=lambda row: row.waiting_ms).ranks[0] in (0, 6)


def test_a_faster_network_saves_only_communication(megatron, tmp_path):
    results = []
    for rate in (100, 400):
        (path := tmp_path / f"{rate}.toml").write_text(
            f'gpus_per_node = 8\n[intra_node]\nbandwidth = "{rate} GB/s"\nlatency = "0.01 us"\n'
        )
        results.append(estimate(megatron[:2], cluster=path, host_us=1))
    slow, fast = results
    assert fast.compute_ms == pytest.approx(slow.compute_ms)
    assert slow.step_ms - fast.step_ms == pytest.approx(0.75 * slow.exposed_communication_ms, rel=0.02)


def test_the_command_gives_its_keys_and_a_timeline(cli, two_ranks, tmp_path):
    timeline = tmp_path / "step.pftrace"
    arguments = ("estimate", *two_ranks, "--cluster", "DGX-H100", "--timeline", timeline)
    result = cli.json(*arguments, "--batch", 64, "--straggler", "1=2x")
    assert result.keys() >= {"step_ms", "power_w", "energy_j", "peak_memory_bytes", "fits", "warnings"}
    assert result["samples_per_s"] == pytest.approx(64000 / result["step_ms"])
    assert result["by_rank"][1]["compute_ms"] == pytest.approx(
        2 * result["by_rank"][0]["compute_ms"], rel=0.05
    )
    assert b"all_reduce waits for its peers" in timeline.read_bytes()
    assert "already exists" in cli.error(*arguments)
    assert "2 × h100-sxm in 1 node" in cli(*arguments, "--force").stdout


def test_it_does_not_load_torch(two_ranks):
    code = "import sys, torchtwin; torchtwin.estimate(sys.argv[1:], cluster='dgx-a100')"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", *two_ranks], check=True
    )


def test_bad_requests_say_what_to_change(cli, two_ranks, tmp_path):
    (bare := tmp_path / "bare.toml").write_text(
        'gpus_per_node = 8\n[intra_node]\nbandwidth = "1 GB/s"\nlatency = "1 us"'
    )
    for cluster, choices, message in [
        (bare, {}, "bare.toml does not name its GPU"),
        ("dgx-a100", {"stragglers": {9: 2}}, "no rank 9"),
        ("dgx-a100", {"stragglers": {0: float("nan")}}, "Give a factor"),
        ("dgx-a100", {"power_limit": 9000}, "cannot keep to a power limit"),
    ]:
        with pytest.raises(TorchtwinError, match=message):
            estimate(two_ranks, cluster=cluster, **choices)
    assert "--straggler needs --cluster" in cli.error(
        "estimate", *two_ranks, "--target", "l4", "--straggler", "0=2"
    )
    assert "--rank is for one GPU" in cli.error(
        "estimate", *two_ranks, "--cluster", "dgx-a100", "--rank", "0"
    )


def test_the_bill_counts_the_words_that_replicas_look_up(cli, tmp_path):
    def build():
        model = torch.nn.Sequential(torch.nn.Embedding(1000, 64), torch.nn.Linear(64, 64)).cuda()
        words = torch.zeros(4, 128, dtype=torch.long, device="cuda")
        replica = torch.nn.parallel.DistributedDataParallel(model)
        return lambda: replica(words).sum().backward()

    file.save(record_rank(build, world_size=8, skip=2), path := tmp_path / "job.twin")
    result = cli.json("estimate", path, "--cluster", "dgx-h100", "--tokens", "2T", "--price", "3")
    hours = 2e12 / (8 * 4 * 128) * result["step_ms"] / 3.6e6
    assert result["tokens_per_step"] == 8 * 4 * 128
    assert (result["days"], result["cost"]) == pytest.approx((hours / 24, hours * 8 * 3), rel=1e-4)
    assert result["energy_kwh"] == pytest.approx(hours * 8 * result["power_w"] / 1000, rel=1e-3)


def test_a_split_model_needs_to_be_told_its_tokens(megatron):
    with pytest.raises(TorchtwinError, match="Give --batch"):
        estimate(megatron[:2], cluster="dgx-a100", tokens=10**9)
    result = estimate(megatron[:2], cluster="dgx-a100", tokens=10**9, batch=10, seq=1000)
    assert (result.days, result.cost) == (pytest.approx(1e5 * result.step_ms / 8.64e7), None)
