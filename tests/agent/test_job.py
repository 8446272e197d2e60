"""A job's terminal, its end, and what it does when the private view is in the way."""

import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

import torchtwin
from tests.support import script

FAMILY = """
import os, subprocess, sys, time
worker = subprocess.Popen(["sleep", "600"], start_new_session=True)
orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, text=True)
open("checkpoint", "w").write("held back")
print(os.environ["TORCHTWIN_JOB"], os.getpid(), worker.pid, int(orphan), flush=True)
time.sleep(600)
"""
INFERENCE = """
import torch
model = torch.nn.Linear(8, 8)
for _ in range(10**6):
    model(torch.ones(8))
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["alone", "with its group"])
def test_when_torchtwin_is_killed_the_job_and_its_folder_go(tmp_path, kill):
    command = [
        sys.executable,
        "-m",
        "torchtwin",
        "capture",
        "-o",
        "job.twin",
        "--",
        *script(tmp_path, FAMILY),
    ]
    with subprocess.Popen(
        command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, process_group=0
    ) as process:
        folder, *family = process.stdout.readline().split()
        assert Path(folder).is_dir() and all(psutil.pid_exists(int(each)) for each in family)
        kill(process.pid, signal.SIGKILL)
    wait_until(lambda: not Path(folder).exists())
    assert not any(psutil.pid_exists(int(each)) for each in family)


def test_a_question_is_shown_on_the_terminal_and_asked_once(tmp_path):
    asks = "import sys\nassert sys.stdin.isatty() and sys.stdout.isatty() and input('Go on? ') == 'y'"
    command = [sys.executable, "-m", "torchtwin", "diagnose", "--", *script(tmp_path, asks, INFERENCE)]
    ours, theirs = pty.openpty()
    shown = bytearray()

    def has_shown(text):
        shown.extend(os.read(ours, 4096) if select.select([ours], [], [], 0)[0] else b"")
        return text in shown

    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)
    try:
        wait_until(lambda: has_shown(b"Go on? "))
        os.write(ours, b"y\n")
        wait_until(lambda: has_shown(b"\0") or process.poll() is not None)
    finally:
        process.kill()
    assert process.wait() == 0 and shown.count(b"Go on? y") == 2


@pytest.mark.parametrize(
    "saving",
    [
        "import torch; torch.save(torch.ones(2**21), 'model.pt')",
        "import numpy, safetensors.numpy as s; s.save_file({'w': numpy.ones(2**20)}, 'model.pt')",
        "open('model.pt', 'ab')",
    ],
    ids=["torch", "safetensors", "appending"],
)
def test_a_checkpoint_too_large_for_the_temporary_folder(tmp_path_factory, saving):
    small, folder = tmp_path_factory.mktemp("t"), tmp_path_factory.mktemp("project")
    mounting = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=4m none "$TMPDIR" && exec "$@"', "-"]
    variables = {**os.environ, "TMPDIR": "/mnt" if len(str(small)) > 50 else str(small)}
    if subprocess.run([*mounting, "true"], env=variables, capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a small disk")
    (folder / "model.pt").write_bytes(b"old" * 2**21)
    command = [sys.executable, "-m", "torchtwin", "capture", "-o", "job.twin", "--", *script(folder, saving)]
    done = subprocess.run([*mounting, *command], cwd=folder, env=variables, capture_output=True, text=True)
    error = done.stderr.rpartition("\nerror: ")[2]
    assert done.returncode == 2 and "there is no room for" in error
    assert "TMPDIR" in error and "--allow-writes" in error
    assert (folder / "model.pt").read_bytes() == b"old" * 2**21


def test_a_data_set_that_native_code_reads_is_timed_without_the_supervisor(tmp_path):
    source = f"""
    import ctypes, torch
    print("started", file=open({str(tmp_path / "starts")!r}, "a"))
    libc, model = ctypes.CDLL(None), torch.nn.Linear(8, 8)
    while True:
        for _ in range(100):
            libc.close(libc.open(__file__.encode(), 0))
        model(torch.ones(8))
    """
    result = torchtwin.capture(
        script(tmp_path, source), tmp_path / "job.twin", allow_writes=tmp_path / "starts"
    )
    assert (tmp_path / "starts").read_text().split() == ["started"] * 2
    assert result.flops == 128 and result.warnings == []
