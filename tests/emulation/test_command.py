"""`torchtwin emulate` on real scripts."""

import json
import sys
import textwrap

import psutil
import pytest

from torchtwin.api.emulate import emulate
from torchtwin.emulation.torchrun import without_torchrun
from torchtwin.errors import TorchtwinError

START = """
import json, os, sys, time
import torch
import torch.distributed as dist
dist.init_process_group("nccl")
rank = dist.get_rank()
open(f"{sys.argv[1]}/{rank}.pid", "w").write(str(os.getpid()))
"""
TRAIN = """
torch.manual_seed(rank)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(500, 500))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(STEPS):
    optimizer.zero_grad()
    model(torch.randn(4, 500)).square().mean().backward()
    optimizer.step()
"""
EXCHANGE = """
def gathered(value):
    values = [None] * 8
    dist.all_gather_object(values, value)
    return values

def after(call, tensor):
    call(tensor)
    return tensor.tolist()

mine = torch.tensor([float(rank)])
shares = torch.arange(8.0) + 10 * rank
pair = dist.new_group([1, 4])
seen = {
    "weights": model.module.weight.sum().item(),
    "sum": after(dist.all_reduce, mine.clone()),
    "pair's most": after(lambda t: dist.all_reduce(t, dist.ReduceOp.MAX, pair), mine.clone()),
    "objects": gathered("x" * rank),
    "gather": after(lambda t: dist.all_gather_into_tensor(t, mine), torch.empty(8)),
    "broadcast": after(lambda t: dist.broadcast(t, 4), mine.clone()),
    "scatter": after(lambda t: dist.scatter(t, list(shares.split(1)) if rank == 4 else None, 4), mine.clone()),
    "mean": after(lambda t: dist.reduce_scatter_tensor(t, shares, dist.ReduceOp.AVG), mine.clone()),
    "swap": after(lambda t: dist.all_to_all_single(t, shares), torch.empty(8)),
    "sent": after(lambda t: dist.send(t, 1) if rank == 4 else dist.recv(t, 4), mine.clone()),
}
json.dump(seen, open(f"{sys.argv[1]}/{rank}.json", "w"))
"""


def script(folder, *parts):
    (folder / "train.py").write_text("\n".join(map(textwrap.dedent, (START, *parts))))
    return [sys.executable, folder / "train.py", folder]


def none_left(folder):
    pids = [int(path.read_text()) for path in folder.glob("*.pid")]
    return pids and not any(map(psutil.pid_exists, pids))


def test_what_ifs_under_torchrun(cli, cluster_file, tmp_path):
    command = [
        "torchrun",
        "--nnodes=2",
        "--nproc-per-node",
        "4",
        *script(tmp_path, "STEPS = 10**9", TRAIN)[1:],
    ]
    options = ["--world-size", 8, "--cluster", cluster_file, "--bandwidth", "50Mbit/s,1GB/s", "--steps", 3]
    result = cli.json("emulate", *options, "--allow-writes", tmp_path, "--", *command)
    slow, fast = result["cases"]
    assert slow["steps"] == 3
    assert slow["by_collective"][0]["time_ms"] == pytest.approx(1.002e6 * 1.75 / (4 * 6.25e6) * 1e3, rel=0.01)
    assert result["step_ms"] == slow["step_ms"] > 70 > fast["by_collective"][0]["time_ms"]
    assert slow["compute_ms"] + slow["exposed_communication_ms"] == pytest.approx(slow["step_ms"])
    assert "mean nothing" in result["warnings"][0]
    assert none_left(tmp_path)


def test_two_real_ranks_among_eight_exchange_data(cli, cluster_file, tmp_path):
    options = [
        "--world-size",
        8,
        "--cluster",
        cluster_file,
        "--real-ranks",
        "1,4",
        "--allow-writes",
        tmp_path,
    ]
    shown = cli("emulate", *options, "--", *script(tmp_path, "STEPS = 5", TRAIN, EXCHANGE)).stdout
    assert "among 8 ranks" in shown
    one, four = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (1, 4))
    assert (one.pop("scatter"), four.pop("scatter")) == ([41], [44])
    assert (one.pop("mean"), four.pop("mean")) == ([26], [29])
    assert (one.pop("swap")[1::3], four.pop("swap")[1::3]) == ([11, 41, 11], [14, 44, 14])
    assert one == four
    assert (one["sum"], one["pair's most"], one["broadcast"], one["sent"]) == ([20], [4], [4], [4])
    assert one["gather"] == [1, 1, 1, 1, 4, 1, 1, 1]
    assert one["objects"][1::3] == ["x", "xxxx", "x"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("os.kill(os.getpid(), 9) if rank else dist.barrier()", "rank 1: .* was killed by a signal"),
        (
            "dist.all_reduce(torch.ones(rank + 1))",
            "rank 0 called all_reduce of 4 bytes .* rank 1 .* of 8 bytes",
        ),
        ("time.sleep(600) if rank else dist.barrier()", "rank 0's .* waited 3 s for another real rank"),
    ],
)
def test_faults_of_real_ranks_end_in_an_error(cluster_file, tmp_path, fault, message):
    with pytest.raises(TorchtwinError, match=message):
        emulate(
            script(tmp_path, fault),
            world_size=8,
            cluster=cluster_file,
            real_ranks=[0, 1],
            timeout=3,
            allow_writes=tmp_path,
        )
    assert none_left(tmp_path)


def test_a_script_with_no_steps_still_runs_and_spares_old_checkpoints(cluster_file, tmp_path):
    (tmp_path / "best.pt").write_bytes(b"good\0weights")
    saving = """
        os.chdir(sys.argv[1])
        for name in ("best.pt", "new.pt"):
            torch.save(torch.ones(3), name)
        assert torch.load("best.pt").sum() == 3
    """
    result = emulate(script(tmp_path, saving), world_size=1024, cluster=cluster_file)
    assert (tmp_path / "best.pt").read_bytes() == b"good\0weights"
    assert not (tmp_path / "new.pt").exists()
    assert result.held_back == [str(tmp_path / name) for name in ("0.pid", "best.pt", "new.pt")]
    assert result.step_ms is None
    assert "no step was found" in result.warnings[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--real-ranks", "8"], "whose ranks are 0 to 7"),
        (["--bandwidth", "100"], "has no unit"),
        (["--straggler", "0.2"], "factor of 1 or more"),
        (["--peers", "absent.twin"], "absent.twin"),
    ],
)
def test_bad_options_are_refused_before_the_script_starts(cli, options, message):
    assert message in cli.error(
        "emulate", "--world-size", 8, "--cluster", "dgx-h100", *options, "--", "false"
    )


@pytest.mark.parametrize(
    ("command", "alone"),
    [
        ("python train.py --nnodes 2", "train.py --nnodes 2"),
        ("torchrun --standalone --nproc_per_node 8 train.py -m x", "-u train.py -m x"),
        ("torchrun --rdzv-endpoint=host:1 -m pkg.train", "-u -m pkg.train"),
        ("python -O -m torch.distributed.run -r 3 train.py", "-O -u train.py"),
        ("torchrun --no-python bash run.sh", "run.sh"),
    ],
)
def test_torchrun_is_taken_off(command, alone):
    assert without_torchrun(command.split())[1:] == alone.split()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("while True: torch.optim.SGD([torch.ones(1)]).step()", "without calling .*init_process_group"),
        ("torch.ones(1).cuda()", "needs a GPU.* capture --fake --world-size 8"),
    ],
)
def test_scripts_that_are_not_for_emulation_get_advice(cluster_file, tmp_path, monkeypatch, source, message):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(TorchtwinError, match=message):
        emulate([sys.executable, "-c", f"import torch\n{source}"], world_size=8, cluster=cluster_file)


def test_a_script_that_spawns_its_ranks(cli):
    source = """if True:
        import torch
        def work(rank):
            torch.distributed.init_process_group("gloo", rank=rank, world_size=4)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            optimizer = torch.optim.SGD(model.parameters())
            while True:
                model(torch.ones(2)).sum().backward()
                optimizer.step()
        torch.multiprocessing.spawn(work, nprocs=4)
    """
    options = ["--world-size", 4, "--cluster", "dgx-h100", "--real-ranks", 3, "--steps", 2]
    result = cli.json("emulate", *options, "--", sys.executable, "-c", source)
    assert result["cases"][0]["steps"] == 2
    assert any("not on the cluster's h100" in warning for warning in result["warnings"])
