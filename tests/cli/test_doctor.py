"""`doctor`, on this machine and on ones that are broken on purpose."""

import os

import psutil
import pytest
import torch

import torchtwin
from torchtwin.calibration.doctor.trials import trials


@pytest.fixture
def install_torch(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "torch.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))

    return install


def test_it_tries_what_is_asked_and_what_that_needs(cli):
    shown = cli.json("doctor", "replay", "GPU")
    checks = {check["name"]: check for check in shown["checks"]}
    assert list(checks) == ["torch", "capture", "replay", "gpu"]
    assert checks["replay"]["works"] and shown["torch_version"] == torch.__version__
    assert checks["gpu"]["works"] == torch.cuda.is_available() == bool(shown["gpu_names"])
    assert checks["gpu"]["works"] or "capture --fake" in checks["gpu"]["remedy"]


@pytest.mark.gpu
def test_a_gpu_passes_every_check_that_needs_one():
    result = torchtwin.doctor(["gpu-replay", "energy", "nccl"])
    assert {check.name: check.detail for check in result.checks if not check.works} == {}


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise ModuleNotFoundError(\"No module named 'torch'\")", "No module named 'torch'"),
        ("import ctypes; ctypes.CDLL('libcudnn.so.99')", "libcudnn.so.99"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGILL)", "it crashed: Illegal instruction"),
        ("import os; os._exit(3)", "it ended with status 3"),
    ],
)
def test_a_missing_or_broken_torch(source, reason, install_torch):
    install_torch(source)
    result = torchtwin.doctor("gpu-replay")
    first, *others = result.checks
    assert reason in first.detail and "Install PyTorch" in first.remedy and result.torch_version is None
    assert {(check.works, check.tried, check.detail) for check in others} == {(False, False, "needs torch")}


def test_reading_still_works_without_torch(cli, install_torch):
    install_torch("raise ImportError('gone')")
    rows = {line.split()[0]: line for line in reversed(cli("doctor").stdout.splitlines()) if line.strip()}
    assert " yes " in rows["read"] and "ImportError: gone" in rows["torch"]


def test_a_check_that_hangs_is_ended(install_torch):
    install_torch("import time; time.sleep(600)")
    before = psutil.Process().children(recursive=True)
    assert "had not ended after" in torchtwin.doctor("torch", timeout=0.5).checks[0].detail
    assert set(psutil.Process().children(recursive=True)) <= set(before)


def test_an_unknown_check_is_refused():
    with pytest.raises(torchtwin.TorchtwinError, match="The checks are torch, read, "):
        torchtwin.doctor("tpu")


def test_each_check_comes_after_the_one_that_it_needs(tmp_path):
    earlier = {None}
    for trial in trials(tmp_path):
        assert trial.needs in earlier
        earlier.add(trial.name)
