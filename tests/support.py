"""Helpers that many tests share."""

import sys
import textwrap
from collections import Counter

import pytest

import torchtwin
from torchtwin.replayer import isolation
from torchtwin.twin import file

TRAINING = """
import sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train_step():
    loss = model(torch.randn(4, 8)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()
"""


def script(folder, *parts, name="train.py"):
    """Write a script, and return the command that runs it."""
    path = folder / name
    path.write_text("\n".join(map(textwrap.dedent, parts)))
    return [sys.executable, str(path)]


def torchrun(ranks, command):
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={ranks}",
        *command[1:],
    ]


def recorded(folder, step, *, times=7, marked=True, name="job.twin", **options):
    """Record `step` in this process, and return the twin's path."""
    with torchtwin.record(folder / name, force=True, **options) as recording:
        for _ in range(times):
            step()
            if marked:
                recording.step()
    return folder / name


def trainer(model, loss_of, optimizer):
    def step():
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()

    return step


def program_of(path):
    return file.load(path).ranks[0].typical_step.program


def op_counts(path):
    return Counter(op.call.name for op in program_of(path))


def replayed_here(path, **options):
    """As for a notebook's own operators, which saves importing torch in another process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(isolation, "_needs_operators_of_this_process", lambda *_: True)
        return torchtwin.replay(path, **options)


def replayed_whole(path, **options):
    result = replayed_here(path, iterations=2, **options)
    assert [note for note in result.skipped if "profiler saw" not in note.reason] == []
    assert result.ops_replayed == result.ops_total > 0
    assert not [warning for warning in result.warnings if "NaN" in warning]
    return result


def snapshot(folder):
    """Everything about the folder's contents that a run could change."""

    def facts(path):
        status = path.lstat()
        content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        return content, status.st_mode, status.st_mtime_ns, status.st_ctime_ns

    return {path.relative_to(folder): facts(path) for path in folder.rglob("*")}
