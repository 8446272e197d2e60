"""Stops a writer at each of its calls to the system in turn, and prints what its folder then holds.

python every_moment.py WRITER FAULT FOLDER
"""

import errno
import json
import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

from torchtwin import TorchtwinError, files

OLD = {"out/a.0": "old", "out/a.1": "old", "out/a.2": "old", "out/runtime/x": "old", "out/mine/notes": "mine"}
FAULTS = {"full": OSError(errno.ENOSPC, "No space left on device"), "interrupt": KeyboardInterrupt()}


def fill(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def contents_of(folder):
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(path): (folder / path).read_text() for path in found}


def file(out):
    with files.atomic_file(out / "a.0", force=True) as stream:
        stream.write(b"new")


def folder(out):
    with files.atomic_folder(out, force=True, replaces=r"a\.\d") as draft:
        fill(draft, {"a.0": "new", "a.1": "new", "runtime/y": "new"})


def new_folder(out):
    folder(out / "fresh")


def siblings(out):
    with files.atomic_siblings(out / "a", force=True, replaces=r"a\.\d") as draft:
        fill(draft, {"a.0": "new", "a.1": "new"})


def sources(out):
    files.replace_files({out / "a.0": b"new", out / "a.1": b"new"})


def stopped(write, fault, moment):
    """Runs in a child. Its status says whether the writer finished, failed, or never met the fault."""
    calls = count(1)

    def hook(event, _):
        if event.startswith(("open", "os.", "fcntl.", "ctypes.")) and next(calls) == moment:
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise FAULTS[fault]

    sys.addaudithook(hook)
    try:
        write()
    except (TorchtwinError, KeyboardInterrupt):
        return 2
    return 0 if next(calls) > moment else 3


if __name__ == "__main__":
    writer, fault, root = globals()[sys.argv[1]], sys.argv[2], Path(sys.argv[3])
    for moment in count(1):
        shutil.rmtree(root, ignore_errors=True)
        fill(root, OLD)
        if not (child := os.fork()):
            os._exit(stopped(lambda: writer(root / "out"), fault, moment))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        print(json.dumps([status, contents_of(root)]), flush=True)
        if status in (1, 3):
            break
