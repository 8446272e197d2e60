"""Every command that runs a script, over a folder that the script changes in every way."""

import subprocess
import sys

import pytest

from tests.support import script, snapshot

WRITING = """
import logging, mmap, os, shutil, sqlite3, subprocess, zipfile
from pathlib import Path
import numpy as np
import torch
from safetensors.numpy import save_file

ways = {
    "saved": lambda path: torch.save(torch.ones(4), path),
    "safetensors": lambda path: save_file({"w": np.ones(4)}, path),
    "array.npy": lambda path: np.save(path, np.ones(4)),
    "memmap": lambda path: np.memmap(path, mode="r+").fill(7),
    "mapped": lambda path: mmap.mmap(os.open(path, os.O_RDWR), 0).write(b"new"),
    "opened": lambda path: os.write(os.open(path, os.O_WRONLY | os.O_TRUNC), b"new"),
    "cut": lambda path: os.truncate(path, 1),
    "replaced": lambda path: (Path("draft").write_text("new"), os.replace("draft", path)),
    "copied": lambda path: shutil.copy2(__file__, path),
    "zipped": lambda path: zipfile.ZipFile(path, "a").writestr("new", "new"),
    "by_cp": lambda path: subprocess.run(["cp", __file__, path], check=True),
    "by_shell": lambda path: os.system(f"chmod 600 {path}; touch {path}; echo new >> {path}"),
    "appended": lambda path: print("new", file=open(path, "a"), flush=True),
    "logged": lambda path: logging.FileHandler(path, "w"),
    "linked": lambda path: (os.remove(path), os.symlink("saved", path)),
    "hard_linked": lambda path: (os.link(path, "other"), Path("other").write_text("new")),
    "runs.db": lambda path: (os.truncate(path, 0), sqlite3.connect(path).executescript("create table t (x)")),
}
if "--prepare" in os.sys.argv:
    for path in map(Path, [*(f"state/{name}" for name in ways), "old/deep/1.pt", "moved/1.pt"]):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("precious")
    raise SystemExit
for name, write in ways.items():
    write(f"state/{name}")
    assert Path("state", name).read_bytes() != b"precious", name
shutil.rmtree("old")
os.rename("moved", "old")
assert os.listdir("old") == ["1.pt"] and not os.path.exists("moved")

if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
torch.manual_seed(0), np.random.seed(0)
model = torch.nn.Linear(64, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(200):
    rows = list(np.random.rand(64, 64).astype("float32"))
    model(torch.tensor(rows)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 10 == 0:
        os.makedirs(f"checkpoints/{step}")
        torch.save(model.state_dict(), f"checkpoints/{step}/model.pt")
"""
COMMANDS = {
    "capture": "capture -o ../job.twin -- python train.py",
    "fake": "capture --fake -o ../job.twin -- python train.py",
    "verify": "verify --seconds 0 -- python train.py",
    "emulate": "emulate --world-size 8 --cluster dgx-h100 -- python train.py",
    "diagnose": "diagnose -- python train.py",
    "fix": "fix --seconds 0 -- python train.py",
    "compare": "compare suite.toml",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outer") / "project"
    folder.mkdir()
    subprocess.run([*script(folder, WRITING), "--prepare"], cwd=folder, check=True)
    (folder / "suite.toml").write_text('baseline = "one"\n[strategy.one]\ncommand = "python train.py"\n')
    return folder


@pytest.mark.parametrize("name", COMMANDS)
def test_the_folder_is_as_it_was(cli, folder, name):
    (folder.parent / "job.twin").unlink(missing_ok=True)
    before = snapshot(folder)
    done = cli(*(sys.executable if word == "python" else word for word in COMMANDS[name].split()), cwd=folder)
    assert snapshot(folder) == before
    assert done.stderr.splitlines()[-1].startswith("held back: the script's changes to state/saved, ")
