"""The programs that checks run: `python -m torchtwin.calibration.doctor.programs NAME`.

Each prints one JSON object, or fails.
torch is imported inside each, since it is one of the things on trial.
"""

import json
import os
import shlex
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

from torchtwin.errors import first_line

Seen = dict[str, object]

_LOAD_S = 1.0


def pytorch() -> Seen:
    import torch

    assert (torch.ones(8, 8) @ torch.ones(8, 8)).sum().item() == 512, "a GEMM came out wrong"
    return {"version": str(torch.__version__), "gpu_build": bool(torch.version.cuda or torch.version.hip)}


def gpu() -> Seen:
    import torch

    torch.cuda.init()
    ones = torch.ones(8, 8, device="cuda")
    assert (ones @ ones).sum().item() == 512, "a GEMM came out wrong"
    return {"names": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]}


def energy() -> Seen:
    import torch

    from torchtwin.hardware.meters import Meter

    matrix = torch.randn(2048, 2048, device="cuda")
    (matrix @ matrix).sum().item()
    with Meter(torch.cuda.get_device_properties(0).uuid).measuring() as used:
        end = time.monotonic() + _LOAD_S
        while time.monotonic() < end:
            (matrix @ matrix).sum().item()
    if used.power_w is None:
        raise RuntimeError(used.reason)
    return {"power_w": used.power_w}


def train(device: str, ranks: str = "") -> Seen:
    """An ordinary training script, which knows nothing of torchtwin."""
    import torch
    from torch import distributed, nn

    if ranks:
        if device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        distributed.init_process_group("nccl" if device == "cuda" else "gloo")
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(40):
        loss = model(torch.randn(16, 64, device=device)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        if ranks:
            distributed.all_reduce(loss.detach())
        optimizer.step()
    if not ranks:
        return {}
    seen: Seen = {"ranks": distributed.get_world_size()}
    distributed.destroy_process_group()
    return seen


def compiler() -> Seen:
    """What `torch.compile` needs of the machine. Compiling a model would take half a minute."""
    words = shlex.split(os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++"))
    built = subprocess.run(
        [*words, "-std=c++17", "-fsyntax-only", f"-I{sysconfig.get_path('include')}", "-x", "c++", "-"],
        input="#include <Python.h>\n",
        capture_output=True,
        text=True,
    )
    if built.returncode:
        raise RuntimeError(first_line(built.stderr) or f"{words[0]} failed")
    return {"compiler": words[0]}


def write_guard(folder: str) -> Seen:
    from torchtwin.agent.job import Job
    from torchtwin.agent.script import Script

    kept = Path(folder, "kept")
    kept.write_text("old")
    script = Script(["sh", "-c", 'echo new > "$0" && grep -q new "$0"', str(kept)])
    with Job(script) as job:
        is_held_back = job.wait() == 0
    if kept.read_text() != "old":
        raise RuntimeError("a shell command changed a real file")
    return {"held_back": is_held_back}


_PROGRAMS: dict[str, Callable[..., Seen]] = {
    each.__name__: each for each in (pytorch, gpu, energy, train, compiler, write_guard)
}

if __name__ == "__main__":
    # One write, since ranks share this stream.
    sys.stdout.write(json.dumps(_PROGRAMS[sys.argv[1]](*sys.argv[2:])) + "\n")
