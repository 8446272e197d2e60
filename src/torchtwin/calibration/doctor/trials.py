"""The table of checks: what each runs, how its output is judged, and what to do if it fails."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Seen = Mapping[str, Any]

_OLDEST_TORCH = (2, 11)
_OP_LIST = '[[{"batch": 1, "dimM": 512, "dimN": 512, "dimK": 512, "precM": "bf16"}, ["gemm"]]]'
_REINSTALL = "Reinstall torchtwin with its dependencies; `pip check` names those that clash."


class CheckFailedError(Exception):
    """A trial ran to its end, and what it printed shows that the thing does not work."""


@dataclass(frozen=True)
class Trial:
    name: str
    ability: str
    words: Sequence[str]
    """What Python is given."""
    judge: Callable[[Seen], str]
    """Says what was seen, or raises `CheckFailedError`."""
    remedy: str
    needs: str | None = None
    on_gpu: bool = False


def trials(folder: Path) -> list[Trial]:
    """Each comes after the one that it needs. `folder` takes their files."""
    ops, cpu_twin, gpu_twin = (str(folder / name) for name in ("ops.json", "cpu.twin", "gpu.twin"))
    Path(ops).write_text(_OP_LIST)
    return [
        Trial(
            "torch",
            "Import PyTorch",
            _program("pytorch"),
            _judge_torch,
            "Install PyTorch 2.11 or newer for this Python: https://pytorch.org/get-started/locally",
        ),
        Trial(
            "read",
            "Read, estimate and report",
            _command("estimate", ops, "--target", "h100-sxm", "--html", str(folder / "page.html")),
            lambda _: "estimated an op list and drew its page; this needs no PyTorch",
            _REINSTALL,
        ),
        Trial(
            "capture",
            "Capture on the CPU",
            _command("capture", "-o", cpu_twin, *_script("cpu")),
            _judge_capture,
            "It needs a Unix socket in TMPDIR, and a Python that runs a sitecustomize on PYTHONPATH.",
            needs="torch",
        ),
        Trial(
            "replay",
            "Replay on the CPU",
            _command("replay", cpu_twin, "--iterations", "3"),
            _judge_replay,
            "Use PyTorch 2.11 to 2.14.",
            needs="capture",
        ),
        Trial(
            "fake",
            "Capture a GPU script with no GPU",
            _command("capture", "--fake", "-o", str(folder / "fake.twin"), *_script("cuda")),
            _judge_capture,
            "The fake device leans on PyTorch's internals. Use PyTorch 2.11 to 2.14.",
            needs="capture",
        ),
        Trial(
            "ranks",
            "Run several ranks",
            _torchrun("2", "cpu"),
            lambda seen: f"torchrun started {seen['ranks']} ranks, which talked through gloo",
            "This host's name must resolve, and its ports be open to itself. Try GLOO_SOCKET_IFNAME=lo.",
            needs="torch",
        ),
        Trial(
            "emulate",
            "Emulate a cluster",
            _command(
                "emulate", "--world-size=16", "--cluster=dgx-h100", "--steps=3", *_script("cpu", "ranks")
            ),
            _judge_emulation,
            "Use a build of PyTorch 2.11 to 2.14 that has torch.distributed.",
            needs="capture",
        ),
        Trial(
            "compile",
            "Replay with --compile",
            _program("compiler"),
            lambda seen: f"{seen['compiler']} compiles against Python's headers",
            "Install a C++ compiler and Python's headers (g++ and python3-dev), or set CXX.",
            needs="torch",
        ),
        Trial(
            "write-guard",
            "Keep a script from changing your files",
            _program("write_guard", str(folder)),
            lambda seen: f"a shell command's write was {'held back' if seen['held_back'] else 'refused'}",
            "It needs seccomp notifications (Linux 5.9) or Landlock (5.13). With TORCHTWIN_UNGUARDED=1, scripts "
            "run without them, and only Python's own writes are held back.",
        ),
        Trial(
            "gpu",
            "Compute on a GPU",
            _program("gpu"),
            lambda seen: _listed(seen["names"]),
            "Install a CUDA build of PyTorch that suits the driver, and see that nvidia-smi and "
            "CUDA_VISIBLE_DEVICES show the GPU. With no GPU, use `capture --fake` and `estimate`.",
            needs="torch",
            on_gpu=True,
        ),
        Trial(
            "gpu-capture",
            "Capture and time kernels on the GPU",
            _command("capture", "-o", gpu_twin, *_script("cuda")),
            _judge_kernels,
            "Kernels are timed by CUPTI, which serves one tool at a time. Leave Nsight and the like off, and "
            "install the nvidia-cuda-cupti package that this PyTorch asks for.",
            needs="gpu",
            on_gpu=True,
        ),
        Trial(
            "gpu-replay",
            "Replay on the GPU",
            _command("replay", gpu_twin, "--device", "cuda", "--iterations", "3"),
            _judge_replay,
            "Free some of the GPU's memory, and use PyTorch 2.11 to 2.14.",
            needs="gpu-capture",
            on_gpu=True,
        ),
        Trial(
            "energy",
            "Measure the GPU's power and energy",
            _program("energy"),
            lambda seen: f"NVML's energy counter gave {seen['power_w']:.0f} W under load",
            "It needs a whole NVIDIA GPU, Volta or newer, and the driver's libnvidia-ml. In a container, add "
            "`utility` to NVIDIA_DRIVER_CAPABILITIES. `estimate` gives power without it.",
            needs="gpu",
            on_gpu=True,
        ),
        Trial(
            "nccl",
            "Run collectives on GPUs",
            _torchrun("gpu", "cuda"),
            lambda seen: f"NCCL ran an all-reduce on {seen['ranks']} GPU{'s' * (seen['ranks'] > 1)}",
            "Run with NCCL_DEBUG=INFO for the cause. In a container, /dev/shm is often too small.",
            needs="gpu",
            on_gpu=True,
        ),
    ]


def _program(*words: str) -> list[str]:
    return ["-m", f"{__package__}.programs", *words]


def _script(*words: str) -> list[str]:
    return ["--", sys.executable, *_program("train", *words)]


def _command(name: str, *words: str) -> list[str]:
    return ["-m", "torchtwin", name, "--json", *words]


def _torchrun(ranks: str, device: str) -> list[str]:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    return [*launcher, *_program("train", device, "ranks")]


def _judge_torch(seen: Seen) -> str:
    if tuple(map(int, re.findall(r"\d+", seen["version"])[:2])) < _OLDEST_TORCH:
        raise CheckFailedError(f"PyTorch {seen['version']} is too old")
    return f"PyTorch {seen['version']}, built for {'GPUs' if seen['gpu_build'] else 'the CPU only'}"


def _judge_capture(seen: Seen) -> str:
    if not seen["flops"]:
        raise CheckFailedError("the recording lacks the script's GEMMs")
    return f"recorded {seen['ops']} operators of a training step"


def _judge_kernels(seen: Seen) -> str:
    if not seen["kernels"]:
        raise CheckFailedError("operators were recorded, but the profiler saw no kernels")
    return f"{_judge_capture(seen)}, and {seen['kernels']} kernels"


def _judge_replay(seen: Seen) -> str:
    if seen["ops_replayed"] < seen["ops_total"]:
        raise CheckFailedError(f"only {seen['ops_replayed']} of {seen['ops_total']} operators were replayed")
    return f"replayed all {seen['ops_total']} operators"


def _judge_emulation(seen: Seen) -> str:
    if seen["step_ms"] is None:
        raise CheckFailedError("the script ran, but no step was timed")
    return f"timed a script as one of {seen['world_size']} ranks"


def _listed(names: list[str]) -> str:
    return ", ".join(f"{names.count(name)} × {name}" for name in dict.fromkeys(names))
