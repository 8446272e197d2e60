"""Changes the working directory at random, and prints each outcome and all that it then finds: SEED COUNT."""

import os
import random
import shutil
import stat
import sys
from pathlib import Path

random.seed(int(sys.argv[1]))
TOP = Path.cwd()


def any_path():
    path = "/".join(random.choices("abc", k=random.choice((1, 1, 2, 2, 3))))
    return path if random.random() < 0.7 else f"{TOP}/{path}"


def write(path, mode):
    with Path(path).open(mode) as file:
        file.write(str(random.random())[2:5])


def visit(path):
    os.chdir(path)
    try:
        write("c", "a")
        return Path.cwd().relative_to(TOP), sorted(os.listdir())  # noqa: PTH208
    finally:
        os.chdir(TOP)


def contents(folder):
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        path = Path(entry.path)
        if entry.is_symlink():
            yield str(path), str(path.readlink()).replace(str(TOP), "TOP"), path.is_dir(), path.is_file()
        elif entry.is_dir():
            yield str(path), list(contents(path))
        else:
            yield str(path), path.read_text(), oct(stat.S_IMODE(entry.stat().st_mode))


ACTIONS = {
    "write": lambda one, _: write(one, random.choice(["w", "a", "x", "r+"])),
    "read": lambda one, _: Path(one).read_text(),
    "mkdir": lambda one, _: Path(one).mkdir(),
    "makedirs": lambda one, _: Path(one).mkdir(parents=True, exist_ok=True),
    "unlink": lambda one, _: Path(one).unlink(),
    "rmdir": lambda one, _: Path(one).rmdir(),
    "rmtree": lambda one, _: shutil.rmtree(one) if random.random() < 0.3 else None,
    "rename": lambda one, two: Path(one).replace(two) and None,
    "symlink": lambda one, two: Path(one).symlink_to(two),
    "copy": lambda one, two: shutil.copy2(one, two) and None,
    "truncate": lambda one, _: os.truncate(one, 1),
    "chmod": lambda one, _: Path(one).chmod(random.choice([0o700, 0o755])),
    "visit": lambda one, _: visit(one),
    "resolve": lambda one, _: os.path.relpath(os.path.realpath(one), TOP),
}
for _ in range(int(sys.argv[2])):
    name, paths = random.choice(list(ACTIONS)), (any_path(), any_path())
    try:
        outcome = ACTIONS[name](*paths)
    except OSError:
        outcome = "failed"
    print(name, [path.replace(str(TOP), "TOP") for path in paths], outcome, list(contents(".")))
