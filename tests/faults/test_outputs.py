"""What files/ promises, whatever happens to the writer."""

import json
import os
import subprocess
import sys

import pytest

from tests.faults import every_moment
from tests.faults.every_moment import OLD, contents_of, fill
from torchtwin import TorchtwinError
from torchtwin.files import atomic_file, atomic_folder, check_output, replace_files

MINE = {"out/mine/notes": "mine"}
PAIR = {"out/a.0": "new", "out/a.1": "new"}
NEW = {
    "file": OLD | {"out/a.0": "new"},
    "folder": MINE | PAIR | {"out/runtime/y": "new"},
    "new_folder": OLD | {f"out/fresh/{name}": "new" for name in ("a.0", "a.1", "runtime/y")},
    "siblings": MINE | PAIR | {"out/runtime/x": "old"},
    "sources": OLD | PAIR,
}


def outcomes(writer, fault, folder):
    """For each moment: the writer's status, the files in sight, and all files."""
    command = [sys.executable, every_moment.__file__, writer, fault, folder]
    lines = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    *found, last = map(json.loads, lines)
    assert last == [3, NEW[writer]] and len(found) > 5
    return [(status, {k: v for k, v in held.items() if ".draft" not in k}, held) for status, held in found]


@pytest.mark.parametrize(
    ("writer", "fault"),
    [*((writer, "full") for writer in NEW), ("folder", "interrupt"), ("sources", "interrupt")],
)
def test_an_error_at_any_moment_leaves_the_old_output_or_the_new(tmp_path, writer, fault):
    for status, seen, _ in outcomes(writer, fault, tmp_path):
        assert seen in ((OLD, NEW[writer]) if status else (NEW[writer],))


@pytest.mark.parametrize("writer", NEW)
def test_a_kill_at_any_moment_loses_nothing(tmp_path, writer):
    for _, seen, held in outcomes(writer, "kill", tmp_path):
        if seen in (OLD, NEW[writer]):
            continue
        assert writer in ("folder", "siblings", "sources")
        if writer == "sources":
            assert seen == OLD | {"out/a.0": "new"}
        else:
            assert MINE.items() <= seen.items()
            assert seen.items() <= OLD.items() or seen.items() <= NEW[writer].items()
            assert list(held.values()).count("old") >= 4


def test_the_second_of_two_writers_loses_unless_it_forces(tmp_path):
    with pytest.raises(TorchtwinError, match="--force"), atomic_file(tmp_path / "job", force=False) as second:
        second.write(b"second")
        with atomic_file(tmp_path / "job", force=False) as first:
            first.write(b"first")
    with (
        pytest.raises(TorchtwinError, match="--force"),
        atomic_folder(tmp_path / "out", force=False) as second,
    ):
        fill(second, {"b": "second"})
        with atomic_folder(tmp_path / "out", force=False) as first:
            fill(first, {"a": "first"})
    assert contents_of(tmp_path) == {"job": "first", "out/a": "first"}


def test_a_link_is_written_through_and_permissions_stay(tmp_path):
    fill(tmp_path, {"store/job": "old", "store/out/run": "old"})
    for name, mode in {"job": 0o600, "out/run": 0o750, "out": 0o710}.items():
        (tmp_path / "store" / name).chmod(mode)
    for name in ("job", "out"):
        (tmp_path / name).symlink_to(f"store/{name}")
    with atomic_file(tmp_path / "job", force=True) as stream:
        stream.write(b"new")
    replace_files({tmp_path / "job": b"newer"})
    with atomic_folder(tmp_path / "out", force=True) as draft:
        fill(draft, {"run": "new"})
    assert contents_of(tmp_path / "store") == {"job": "newer", "out/run": "new"}
    assert (tmp_path / "job").is_symlink() and (tmp_path / "out").is_symlink()
    assert [(tmp_path / name).stat().st_mode & 0o777 for name in ("job", "out/run", "out")] == [
        0o600,
        0o750,
        0o710,
    ]


def test_a_link_in_the_folder_does_not_lead_the_output_elsewhere(tmp_path):
    fill(tmp_path, {"elsewhere/x": "mine", "out/notes": "mine"})
    (tmp_path / "out/runtime").symlink_to("../elsewhere")
    with atomic_folder(tmp_path / "out", force=True) as draft:
        fill(draft, {"runtime/x": "new"})
    assert contents_of(tmp_path) == {"elsewhere/x": "mine", "out/notes": "mine", "out/runtime/x": "new"}


def test_a_shell_in_the_folder_stays_in_it(tmp_path, monkeypatch):
    fill(tmp_path, {"out/a": "old"})
    monkeypatch.chdir(tmp_path / "out")
    with atomic_folder(".", force=True) as draft:
        fill(draft, {"a": "new"})
    assert os.path.samefile(".", tmp_path / "out") and contents_of(tmp_path) == {"out/a": "new"}  # noqa: PTH121


def test_a_folder_of_the_users_is_never_replaced_by_a_file(tmp_path):
    fill(tmp_path, {"out/a/notes": "mine"})
    with (
        pytest.raises(TorchtwinError, match="in the way"),
        atomic_folder(tmp_path / "out", force=True) as draft,
    ):
        fill(draft, {"a": "new"})
    assert contents_of(tmp_path) == {"out/a/notes": "mine"}


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("input", "also uses"),
        ("link", "also uses"),
        ("hard", "also uses"),
        ("missing/job", "does not exist"),
        (".", "not a regular file"),
        ("pipe", "not a regular file"),
        ("x" * 300, "too long"),
        ("new/", "name of a file"),
    ],
)
def test_not_even_force_allows(tmp_path, output, cause):
    fill(tmp_path, {"input": "mine"})
    (tmp_path / "link").symlink_to("input")
    (tmp_path / "hard").hardlink_to(tmp_path / "input")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(TorchtwinError, match=cause):
        check_output(f"{tmp_path}/{output}", force=True, keep=[tmp_path / "input", "-c\0", "x" * 5000])


def test_a_folder_holds_its_own_draft_since_it_may_be_a_mounted_volume(tmp_path):
    (tmp_path / "out").mkdir()
    with atomic_folder(tmp_path / "out", force=False) as draft:
        assert draft.is_relative_to(tmp_path / "out")
        fill(draft, {"a": "new"})
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "a"]
