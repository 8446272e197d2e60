"""The private view, on real processes and files. None of them needs torch."""

import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import snapshot

SCRIPTS = Path(__file__).with_name("scripts")
SYSTEMS = {
    "whole": [],
    "no seccomp": [sys.executable, SCRIPTS / "on_a_lesser_system.py", "landlock"],
    "bare": [sys.executable, SCRIPTS / "on_a_lesser_system.py", "bare"],
}


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "out/deep").mkdir(parents=True)
    for name in ("notes.txt", "out/last.pt", "out/deep/1.pt"):
        (folder / name).write_text("old\n")
    (folder / "latest").symlink_to("out/last.pt")
    return folder


def in_view(folder, command, *allowed, system="whole", status=0, **variables):
    words = [sys.executable, "-c", textwrap.dedent(command)] if isinstance(command, str) else command
    done = subprocess.run(
        [*SYSTEMS[system], sys.executable, SCRIPTS / "in_a_view.py", *allowed, "--", *words],
        cwd=folder,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == status, done.stderr
    return done


@pytest.mark.parametrize(
    ("system", "seed"), [("whole", 1), ("whole", 2), ("no seccomp", 4), ("no seccomp", 5)]
)
def test_random_changes_look_as_they_would_for_real(tmp_path, system, seed):
    changes = [sys.executable, SCRIPTS / "random_changes.py"]
    subprocess.run([*changes, str(seed + 90), "100"], cwd=tmp_path, check=True, capture_output=True)
    before, command = snapshot(tmp_path), [*changes, str(seed), "150"]
    seen = in_view(tmp_path, command, system=system).stdout
    assert snapshot(tmp_path) == before
    real = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert seen.splitlines() == real.splitlines()
    assert snapshot(tmp_path) != before


SHELL = """
set -e
mkdir -p runs/1/logs && cp notes.txt runs/1/logs/ && ls runs/1 && cat runs/1/logs/notes.txt
echo new > out/last.pt && cat latest && cp latest best.pt && cat best.pt
touch notes.txt && chmod 600 notes.txt && stat -c %a notes.txt
sed -i s/old/edited/ notes.txt && gzip notes.txt && zcat notes.txt.gz && test ! -e notes.txt
ln -sf best.pt latest && readlink latest
mv out/deep kept && cat kept/1.pt && rm -r kept runs && test ! -e kept && test ! -e runs
echo 1 > out/new && rm out/last.pt && ls out && cp -r out copy && ls copy && rm -r out && test ! -e out
mkfifo pipe && (echo piped > pipe &) && cat pipe
"""


def test_other_programs_see_their_changes_too(project):
    (project / "out/old/inner").mkdir(parents=True)
    before = snapshot(project)
    done = in_view(project, ["sh", "-c", SHELL])
    assert done.stdout.split() == [
        "logs",
        "old",
        "new",
        "new",
        "600",
        "edited",
        "best.pt",
        "old",
        *["new", "old"] * 2,
        "piped",
    ]
    assert snapshot(project) == before


@pytest.mark.parametrize("system", ["whole", "no seccomp"])
def test_what_python_and_its_libraries_write_is_read_back(project, system):
    source = """
    import importlib, multiprocessing, os, pickle, shutil, sqlite3, subprocess, sys, tempfile
    import numpy as np
    from safetensors.numpy import load_file, save_file
    os.mkdir("new")
    save_file({"w": np.ones(1)}, "new/model.safetensors")
    os.rename("new", "done")
    assert load_file("done/model.safetensors")["w"] == 1
    sqlite3.connect("done/runs.db").executescript("create table t (x); insert into t values (7)")
    assert sqlite3.connect("file:done/runs.db?mode=ro", uri=True).execute("select x from t").fetchone() == (7,)
    np.memmap("out/last.pt", mode="r+").fill(65)
    assert subprocess.check_output([sys.executable, "-c", "print(open('latest').read())"]) == b"AAAA\\n"
    with open("made.py", "w") as file:
        file.write("x = 3")
    assert file.name == "made.py" and importlib.import_module("made").x == 3
    with tempfile.TemporaryDirectory() as folder, multiprocessing.Manager() as manager:
        shutil.move(shutil.copy("notes.txt", folder), "moved.txt")
    assert subprocess.check_output(["cat", "runs.db"], cwd="done").startswith(b"SQLite")
    os.rename("old.db", "done/renamed.db")
    assert sqlite3.connect("done/renamed.db").execute("select count(*) from t").fetchone() == (0,)
    assert pickle.loads(pickle.dumps([open, os.listdir])) == [open, os.listdir]
    print(*sorted(os.listdir()))
    """
    sqlite3.connect(project / "old.db").execute("create table t (x)").connection.close()
    before = snapshot(project)
    done = in_view(project, source, system=system)
    assert done.stdout.split() == ["done", "latest", "made.py", "moved.txt", "notes.txt", "out"]
    assert "held back: done out/last.pt made.py moved.txt" in done.stderr
    assert snapshot(project) == before


def test_a_file_of_a_data_set_is_seen_to_change(project):
    for number in range(600):
        (project / f"out/{number}.txt").write_text("old")
    source = """
    open("notes.txt", "w").close()
    read = lambda: {open(f"out/{number}.txt").read() for number in range(600)}
    assert read() == {"old"}
    open("out/599.txt", "w").write("new")
    assert read() == read() == {"old", "new"}
    """
    assert "out/599.txt" in in_view(project, source).stderr


@pytest.mark.parametrize("system", ["whole", "no seccomp"])
def test_allowed_paths_and_caches_write_through(project, tmp_path, system):
    source = """
    import os, pathlib
    for name in ("out/last.pt", "notes.txt", "draft", "results/a/1.txt", os.environ["HF_HOME"] + "/hub/x"):
        pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
        pathlib.Path(name).write_text("new")
    os.replace("draft", "out/deep/1.pt")
    os.symlink("../notes.txt", "out/escape")
    pathlib.Path("out/escape").write_text("newer")
    """
    in_view(project, source, "out", "results/a", system=system, HF_HOME=str(tmp_path / "hf"))
    written = {
        str(path.relative_to(tmp_path))
        for path in tmp_path.rglob("*")
        if path.is_file() and "new" in path.read_text()
    }
    assert written == {
        "hf/hub/x",
        *(f"project/{name}" for name in ("latest", "out/last.pt", "out/deep/1.pt", "results/a/1.txt")),
    }


def test_an_allowed_folder_can_be_removed_and_made_again(project):
    in_view(project, "import os, shutil; shutil.rmtree('out'); os.mkdir('out'); open('out/a', 'w')", "out")
    assert [path.name for path in (project / "out").iterdir()] == ["a"]


def test_a_link_in_an_allowed_folder_is_followed_to_where_it_now_leads(project):
    source = """
    import os
    for target in ("deep", ".."):
        os.symlink(target, "out/draft"), os.replace("out/draft", "out/now")
        open("out/now/notes.txt", "w").write(target)
        print(*sorted(os.listdir("out/now")))
    os.remove("out/now"), os.mkdir("out/now"), os.stat("out/now"), os.rmdir("out/now")
    os.symlink("..", "out/now"), open("out/now/notes.txt", "w")
    """
    assert in_view(project, source, "out").stdout == "1.pt notes.txt\nlatest notes.txt out\n"
    assert [(project / name).read_text() for name in ("out/deep/notes.txt", "notes.txt")] == ["deep", "old\n"]


def test_an_old_file_is_not_moved_out_of_an_allowed_path_to_be_lost(project):
    source = "import os; open('out/new', 'w'); os.rename('out/new', 'new'); os.rename('out', 'backup')"
    done = in_view(project, source, "out", status=1)
    assert "held back: new A write to backup could not be held back" in done.stderr
    assert (project / "out/last.pt").read_text() == "old\n"


def test_the_folder_around_an_allowed_path_can_be_made_again(project):
    source = """
    import os, shutil
    shutil.rmtree("out"), os.makedirs("out/deep"), open("out/a", "w")
    print(*sorted(os.listdir("out")))
    """
    assert in_view(project, source, "out/deep").stdout == "a deep\n"
    assert sorted(path.name for path in (project / "out").rglob("*")) == ["deep", "last.pt"]


def test_a_home_for_models_that_holds_other_work_is_not_a_cache(project, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    source = "import os; open('../project/notes.txt', 'w'); os.mkdir('../project/hub')"
    in_view(elsewhere, source, HF_HOME=str(project))
    assert (project / "notes.txt").read_text() == "old\n" and (project / "hub").is_dir()


def test_shared_memory_is_cleared_up_and_leads_nowhere(project):
    link = Path(f"/dev/shm/torchtwin-test-{os.getpid()}")
    in_view(project, f"import os; os.symlink(os.getcwd(), '{link}'); os.truncate('{link}/notes.txt', 0)")
    assert (project / "notes.txt").read_text() == "old\n" and not link.is_symlink()


def test_signals_do_not_make_changes_fail(project):
    source = """
    import os, signal
    signal.signal(signal.SIGALRM, lambda *_: None), signal.setitimer(signal.ITIMER_REAL, 1e-3, 1e-3)
    for number in range(1000):
        os.mkdir(f"out/{number}")
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(len(os.listdir("out")))
    """
    assert in_view(project, source).stdout == "1002\n"


def test_a_cache_that_holds_the_project_does_not_expose_it(project, tmp_path):
    source = "import os; open('notes.txt', 'w'); os.makedirs('../huggingface/hub')"
    in_view(project, source, XDG_CACHE_HOME=str(tmp_path))
    assert (project / "notes.txt").read_text() == "old\n" and (tmp_path / "huggingface/hub").is_dir()


def test_data_in_the_temporary_folder_is_seen_and_kept(project, tmp_path):
    source = """
    import os, shutil, tempfile
    assert open(os.environ["TMPDIR"] + "/notes.txt").read() == open(tempfile.gettempdir() + "/notes.txt").read()
    shutil.rmtree(tempfile.gettempdir() + "/out")
    assert not os.path.exists(os.environ["TMPDIR"] + "/out")
    """
    before = snapshot(project)
    in_view(tmp_path, source, TMPDIR=str(project))
    assert snapshot(project) == before


def test_a_write_that_cannot_be_held_back_is_refused_with_its_path_and_the_flag(project):
    source = "import socket; socket.socket(socket.AF_UNIX).bind('out/ipc')"
    done = in_view(project, source, status=1)
    assert "A write to out/ipc could not be held back" in done.stderr and "--allow-writes out" in done.stderr
    in_view(project, source, "out")
    assert (project / "out/ipc").is_socket()


def test_without_seccomp_other_programs_are_refused(project):
    before = snapshot(project)
    done = in_view(project, ["cp", "notes.txt", "out/last.pt"], system="no seccomp", status=1)
    assert "out/last.pt" in done.stderr and "--allow-writes" in done.stderr
    assert snapshot(project) == before


def test_with_no_guard_at_all_a_script_runs_only_when_asked_to(project):
    before, source = snapshot(project), "open('notes.txt', 'w').write('new'); print('ran')"
    done = in_view(project, source, system="bare", status=1)
    assert not done.stdout and "TORCHTWIN_UNGUARDED=1" in done.stderr
    done = in_view(project, source, system="bare", TORCHTWIN_UNGUARDED="1")
    assert done.stdout == "ran\n" and "other programs were real" in done.stderr
    assert snapshot(project) == before


def test_trackers_are_off_and_nothing_is_uploaded(project):
    source = """
    import os, huggingface_hub as hub
    assert os.environ["WANDB_MODE"] == "disabled" and os.environ["MLFLOW_TRACKING_URI"].startswith("sqlite:")
    repository = hub.create_repo("me/model", exist_ok=True).repo_id
    hub.HfApi().upload_folder(repo_id=repository, folder_path="out", run_as_future=True).result()
    print(repository)
    """
    # Offline, any request that was really made would raise.
    done = in_view(project, source, HF_HUB_OFFLINE="1", WANDB_MODE="online", MLFLOW_TRACKING_URI="databricks")
    assert done.stdout == "me/model\n" and done.stderr.rstrip().endswith("/me/model")


def test_a_renamed_checkpoint_is_not_copied(project):
    with (project / "out/last.pt").open("wb") as file:
        file.truncate(2 * shutil.disk_usage(project).total)
    source = "import os; os.rename('out', 'before'); print(os.path.getsize('before/last.pt'))"
    assert int(in_view(project, source).stdout) == (project / "out/last.pt").stat().st_size
