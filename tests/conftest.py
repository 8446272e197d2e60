import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Tests run side by side, and PyTorch's idle threads spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["TORCHTWIN_SHARED_MACHINE"] = "1"  # Tests run side by side.
# For the processes that tests start, and for this one's workers.
_STARTUP = str(Path(__file__).with_name("startup"))
if _STARTUP not in (_given := os.environ.get("PYTHONPATH", "")):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (_given, _STARTUP)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def data():
    """The folder of public traces and measurements."""
    folder = os.environ.get("TORCHTWIN_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set TORCHTWIN_DATA to the folder of public traces and measurements")
    return Path(folder)


class CommandLine:
    """Runs `torchtwin` as a user does, in a process of its own."""

    def __call__(self, *arguments, status=0, timeout=300, **options):
        command = [sys.executable, "-m", "torchtwin", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
        assert done.returncode == status, f"{done.stdout}\n{done.stderr}"
        return done

    def json(self, name, *arguments, **options):
        return json.loads(self(name, "--json", *arguments, **options).stdout)

    def error(self, *arguments, **options):
        message = self(*arguments, status=2, **options).stderr
        assert "Traceback" not in message
        return message


@pytest.fixture(scope="session")
def cli():
    return CommandLine()
