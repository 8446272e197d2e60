import ast
import sys
import textwrap
import warnings
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pytest
import torch

from torchtwin.diagnosis.candidates import find_candidates
from torchtwin.diagnosis.inside import values
from torchtwin.diagnosis.patch import Patch, compatible
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.files import SourceFile
from torchtwin.diagnosis.source.project import Project
from torchtwin.fake_cuda.device import FakeDevice

HEADER = """\
import math
import numpy as np
import torch
import torch as th
from torch import cat, nn
from torch import tensor as T
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
import helpers

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
"""
INPUTS = """\
    h = torch.randn(8, 5, 3, device=device, requires_grad=True)
    index = torch.randint(5, (8, 4), device=device)
    lengths = torch.randint(1, 6, (8,), device=device)
    arrays = list(np.random.rand(8, 6).astype("float32"))
"""
STEPS = 3


@dataclass
class Examined:
    candidates: list
    lines: list
    fixed: str
    syncs: tuple = ()
    """On a real GPU, PyTorch's own count for one step, before the rewrites and after."""

    def of(self, rule):
        return [each for each in self.candidates if each.rule.name == rule]

    def assert_found(self, rule):
        """On the line that is marked `# here`."""
        marked = [(file, number) for file, number, text in self.lines if "# here" in text]
        assert [(each.file.path.name, each.line) for each in self.of(rule)] == marked

    def assert_fixed(self, rule):
        self.assert_found(rule)
        assert all(each.edits for each in self.of(rule)), [each.obstacle for each in self.of(rule)]

    def assert_left_alone(self, rule, reason):
        self.assert_found(rule)
        assert [reason in (each.obstacle or "") for each in self.of(rule)] == [True], self.of(rule)[
            0
        ].obstacle


@contextmanager
def counting_syncs(counts):
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    counts.append(sum("synchronizing CUDA operation" in str(each.message) for each in caught))


def run(files, *, watch, gpu, syncs=None):
    """The results of a few calls of `step`. `gpu` is True for the fake device, or "real"."""
    torch.manual_seed(0)
    np.random.seed(0)
    results = []
    with (
        FakeDevice(real_values=True) if gpu is True else nullcontext(),
        pytest.MonkeyPatch.context() as patch,
    ):
        for path, data in files.items():
            tree, module = ast.parse(data), ModuleType(path.stem)
            patch.setitem(sys.modules, path.stem, module)
            exec(compile(values.watched(tree, str(path)) if watch else tree, path, "exec"), vars(module))
        for _ in range(STEPS):
            values.begin_step()
            with nullcontext() if syncs is None else counting_syncs(syncs):
                result = module.step()
            values.end_step()
            results.append(plain(result))
    return results


def plain(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.device.type, value.requires_grad, value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else (type(value), repr(value))


@pytest.fixture
def examine(tmp_path, monkeypatch):
    """Runs the rules on the body of a step. Every rewrite is run too, and must give the very same results."""
    monkeypatch.setattr(values, "_sites", [])
    monkeypatch.setattr(values, "_files", [])

    def examine(body, *, top="", helpers="", gpu=False, ran=True):
        step = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
        header = HEADER if gpu else HEADER.replace("torch.cuda.is_available()", "False")
        texts = {
            "helpers.py": f"import numpy as np\nimport torch\n{textwrap.dedent(helpers)}",
            "main.py": f"{header}{textwrap.dedent(top)}\n\ndef step():\n{INPUTS}{step}\n",
        }
        if not ran:
            texts["main.py"] += "for _ in range(9):\n    step()\n    loss.backward()\n"
        files = {tmp_path / name: text.encode() for name, text in texts.items()}
        project = Project(SourceFile(path, data) for path, data in files.items())
        lines = [(name, *line) for name, text in texts.items() for line in enumerate(text.splitlines(), 1)]
        if not ran:
            return Examined(find_candidates(Facts(project)), lines, "")
        before = run(files, watch=True, gpu=gpu)
        sightings = {name: dict(seen) for name, seen in values.sightings().items()}
        candidates = find_candidates(Facts(project, sightings, STEPS))
        fixed = files | Patch(compatible([each for each in candidates if each.edits])).contents()
        text = "".join(data.decode() for data in fixed.values())
        assert fixed == files or run(fixed, watch=False, gpu=gpu) == before, text
        assert "torchtwin" not in text.replace("# torchtwin:", "")
        assert text.count("#") == "".join(texts.values()).count("#"), text
        syncs = []
        for version in (files, fixed) if gpu == "real" else ():
            run(version, watch=False, gpu=gpu, syncs=syncs)
        return Examined(candidates, lines, text, tuple(syncs[STEPS - 1 :: STEPS]))

    return examine
