"""`diagnose` and `fix` on real processes."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.diagnosis.test_notebooks import notebook
from torchtwin.agent.script import Script
from torchtwin.api.diagnose import diagnose
from torchtwin.api.fix import fix
from torchtwin.diagnosis.proof import prove
from torchtwin.diagnosis.protocol import LOADER
from torchtwin.diagnosis.survey import survey
from torchtwin.diagnosis.trial import Trial
from torchtwin.errors import ScriptError

# Stepping by hand spares each launch the seconds that an optimizer takes to import its compiler.
INFERENCE = """\
import numpy as np
import torch
from data import batch

model = torch.nn.Linear(64, 2).requires_grad_(False)
for step in range(10**6):
    model(batch({}))
"""
DATA = """\
# coding: latin-1
import numpy as np
import torch

def batch(scale):
\trows = list(np.random.rand(128, 64).astype("float32") * scale)
\treturn torch.tensor(rows)  # données
"""


def project(folder, main, data=DATA):
    (folder / "main.py").write_text(main)
    (folder / "data.py").write_bytes(data.replace("\n", "\r\n").encode("latin-1"))
    return [sys.executable, str(folder / "main.py")]


def test_fix_proves_a_rewrite_and_writes_only_that(tmp_path, cli):
    command = project(tmp_path, INFERENCE.format(1))
    before = (tmp_path / "data.py").read_bytes()
    result = cli.json("fix", "--write", "--seconds", 0, "--", *command, cwd=tmp_path)
    assert [(each["rule"], each["file"], each["line"]) for each in result["applied"]] == [
        ("tensor-from-list", "data.py", 7)
    ]
    assert result["identical"]
    assert "+\treturn torch.from_numpy(np.array(rows))" in result["diff"]
    assert (tmp_path / "data.py").read_bytes() == before.replace(
        b"torch.tensor(rows)", b"torch.from_numpy(np.array(rows))"
    )
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.py", "main.py"]


def test_a_script_that_is_not_repeatable_gets_no_fix(tmp_path):
    command = project(tmp_path, INFERENCE.format("np.random.default_rng().random()"))
    before = (tmp_path / "data.py").read_bytes()
    result = fix(command, write=True, seconds=0)
    assert (result.repeatable, result.applied, result.diff) == (False, [], "")
    assert "not repeatable" in result.rejected[0].reason
    assert "+\treturn torch.from_numpy" in result.rejected[0].unproved_diff
    assert (tmp_path / "data.py").read_bytes() == before


RACING = """\
import os, queue, threading
import numpy as np
import torch

def produce():
    while True:
        batches.put(np.frombuffer(os.urandom(8192), "uint8").reshape(128, 64).astype("float32"))

batches, model = queue.Queue(50), torch.nn.Linear(64, 2).requires_grad_(False)
threading.Thread(target=produce, daemon=True).start()
while True:
    model(torch.tensor(list(batches.get())))
"""


def test_batches_that_differ_in_every_run_are_recorded_for_the_proof(tmp_path):
    result = fix(project(tmp_path, RACING), seconds=0)
    assert [(each.rule, each.line) for each in result.applied] == [("tensor-from-list", 12)]
    assert result.identical and "recorded-batches" in result.warning_codes


INSTALLED = """\
import time
import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(300_000, 16)

    def forward(self, ids):
        rows = self.table(ids)
        for row in rows[:8]:
            torch.histc(row.detach()).repeat_interleave(torch.ones(100, dtype=torch.long, device=row.device))
        return rows.sum()

def fetch():
    time.sleep(0.03)
"""
CELLS = [
    "%env MODE=fast\nimport os, time, torch, package\nassert os.environ['MODE'] == 'fast'",
    """\
class Batches(torch.utils.data.DataLoader):
    def __init__(self):
        super().__init__(range(10**6), batch_size=16, collate_fn=lambda ids: time.sleep(0.03) or torch.tensor(ids))""",
    "model = package.Model().to('cuda' if torch.cuda.is_available() else 'cpu')\n"
    "torch.autograd.set_detect_anomaly(True)",
    """\
optimizer = torch.optim.Adam(model.parameters())
for ids in Batches():
    package.fetch()
    model(ids.to(model.table.weight.device)).backward()
    optimizer.step()""",
]


def test_the_time_leads_to_lines_in_a_notebook_and_in_the_package_that_it_calls(tmp_path, monkeypatch):
    (tmp_path / "deps/package-1.dist-info").mkdir(parents=True)
    (tmp_path / "deps/package-1.dist-info/RECORD").write_text("package.py,,\n")
    (tmp_path / "deps/package.py").write_text(INSTALLED)
    (tmp_path / "work.ipynb").write_text(notebook(*CELLS))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "deps"), prepend=":")
    result = diagnose(command=[tmp_path / "work.ipynb"])
    found = {(each.rule, Path(each.file).name, each.cell, each.line): each for each in result.findings}
    assert found.keys() >= {
        ("slow-loader", "work.ipynb", 3, 3),
        ("debug-switch", "work.ipynb", 4, 2),
        ("host-wait", "package.py", None, 16),
        ("dense-table-update", "package.py", None, 7),
        ("data-dependent-shape", "package.py", None, 12),
    }
    assert not any(each.fixable for each in result.findings if each.cell is None)


def test_a_rewrite_that_changes_the_results_is_rejected(tmp_path):
    # The constant is changed where no reading of the source can see it.
    data = (
        "import torch\ndef batch(_):\n    x = torch.tril(torch.ones(64, 64))\n"
        "    eval('x.mul_(2)')\n    return x * torch.rand(1)\n"
    )
    result = fix(project(tmp_path, INFERENCE.format(1), data), seconds=0)
    assert result.applied == []
    assert [(each.rule, "changes the results" in each.reason) for each in result.rejected] == [
        ("rebuilt-constant", True)
    ]


def test_a_rewrite_that_only_a_gpu_would_show_to_be_wrong_is_rejected(tmp_path):
    data = (
        "import torch\ndevice = 'cuda' if torch.cuda.is_available() else 'cpu'\ndef batch(_):\n"
        "    x = torch.ones(int(torch.randint(1, 9, ())), 64)\n    y = x.to(device)\n"
        "    eval('x.numpy()')\n    return y.cpu()\n"
    )
    result = fix(project(tmp_path, INFERENCE.format(1), data), seconds=0)
    assert [(each.rule, "fails with it" in each.reason) for each in result.rejected] == [
        ("create-then-move", True)
    ]


NOISY = """\
import os, torch
torch.backends.cudnn.benchmark = True
steady = torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
"""


def test_a_script_that_fills_a_gpu_and_rounds_by_chance_is_proved_alone_and_deterministically(tmp_path):
    script = Script(project(tmp_path, NOISY + INFERENCE.format("steady or os.getpid()")), 2, None)
    found = survey(script, None)
    found.on_gpu = found.runs_alone = True
    [rewrite] = [each for each in found.candidates if each.edits]
    proof = prove(found, [rewrite], 0)
    # On a busy machine, two runs that are timed apart can differ by more than the rewrite wins.
    assert proof.applied == [rewrite] or "slows" in proof.rejected[rewrite]
    assert "deterministic algorithms" in proof.warnings[0]
    assert proof.repeatable


RANKS = """\
import itertools, torch, torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset
dist.init_process_group("gloo")
model = torch.nn.Linear(64, 2).requires_grad_(False)
loader = DataLoader(TensorDataset(torch.randn(4096, 64) + dist.get_rank()), 4096)
for (x,) in itertools.chain.from_iterable(itertools.repeat(loader)):
    dist.all_reduce(x[0])
    print(dist.get_rank(), model(x).sum(), flush=True)
"""


def test_the_first_of_two_ranks_is_timed_and_a_loaders_time_goes_to_the_line_that_made_it(tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    with Trial(Script([*command, project(tmp_path, RANKS)[1]], 2, None)) as trial:
        reply = trial.ask("trace", 3)
    frames = reply.profile.frames
    assert {frame.line for frame in frames if frames[frame.parent].file == LOADER and frame.own_ms} == {5}
    assert {line[0] for line in trial.printed if "tensor" in line} == {"0"}
    assert reply.runs_alone


TRAINING = """\
import logging, os, shutil, sqlite3, subprocess, sys
from pathlib import Path
import numpy as np
import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
kept = Path(sys.argv[1])
logging.basicConfig(filename="train.log", filemode="w", level=logging.INFO)
with open(kept / "history.txt", "a") as history:
    history.write("more")
assert (kept / "history.txt").read_text() == "preciousmore"
shutil.rmtree(kept / "old")
assert not (kept / "old").exists() and "old" not in os.listdir(kept)
os.makedirs("runs/1")
sqlite3.connect("runs/1/log.db").execute("create table t (x)")
subprocess.run(f"echo lost > {kept}/native.txt", shell=True)
model = torch.nn.Linear(64, 2).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
total = 0.0
for step in range(10**6):
    x = torch.tensor(list(np.random.rand(256, 64).astype("float32")), device=device)
    loss = model(x + torch.zeros(64).to(device)).square().mean()
    loss.backward()
    optimizer.step()
    total += loss.item()
    logging.info(step)
    if step % 4 == 0:
        torch.save(model.state_dict(), kept / "draft.pt")
        os.replace(kept / "draft.pt", kept / "model.pt")
        torch.save(model.state_dict(), "model.pt")
        torch.load(kept / "model.pt")
        np.save("weights.npy", np.zeros(2))
"""


def test_diagnose_ranks_findings_and_leaves_the_users_files_alone(tmp_path, cli):
    work, kept = tmp_path / "work", tmp_path / "kept"
    names = [
        "work/train.log",
        "work/model.pt",
        "work/weights.npy",
        "kept/history.txt",
        "kept/model.pt",
        "kept/old/1.pt",
        "kept/native.txt",
    ]
    for path in (tmp_path / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("precious")
    (work / "train.py").write_text(TRAINING)

    def contents():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = contents()
    result = cli.json(
        "diagnose", "--fail-over", 0.01, "--", sys.executable, "train.py", kept, cwd=work, status=1
    )
    assert contents() == before
    found = {each["rule"]: (each["file"], each["line"], each["provenance"]) for each in result["findings"]}
    assert found == {
        "tensor-from-list": ("train.py", 21, "measured"),
        "create-then-move": ("train.py", 22, "estimated"),
        "scalar-readback": ("train.py", 25, "estimated"),
    }
    assert result["findings"][0]["rule"] == "tensor-from-list"
    assert (result["gpu_view"]["uploads"], result["gpu_view"]["downloads"]) == (2, 1)


def test_inference_that_only_speaks_of_training_is_diagnosed(tmp_path):
    source = INFERENCE.format(1).replace("10**6", "60") + "def train(): pass\n"
    assert [each.rule for each in diagnose(command=project(tmp_path, source)).findings] == [
        "tensor-from-list"
    ]


def test_a_failing_script_is_shown_with_its_own_error(tmp_path):
    command = project(tmp_path, "import torch\nif True print(1)\n")
    with pytest.raises(ScriptError, match=r"(?s)main.py.*line 2.*SyntaxError"):
        diagnose(command=command)


def test_a_trial_of_a_module_runs_the_changed_file(tmp_path, monkeypatch):
    (tmp_path / "main.py").write_text("raise SystemExit(3)")
    monkeypatch.chdir(tmp_path)
    changed = {
        tmp_path / "main.py": b"import torch\nnet = torch.nn.Linear(1, 1)\nwhile True: net(torch.ones(1))"
    }
    with Trial(Script([sys.executable, "-m", "main"], 2, None), changed) as trial:
        assert len(trial.ask("run", 3).step_ms) == 3


@pytest.mark.gpu
def test_transfer_rewrites_are_measured_on_a_gpu(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[2] / "benchmarks/fixes/scripts/wide", tmp_path / "copy")
    result = fix([sys.executable, folder / "train.py"])
    assert {"blocking-upload", "scalar-readback"} <= {each.rule for each in result.applied}
    assert {each.provenance for each in result.applied} == {"measured"}
    assert result.identical
