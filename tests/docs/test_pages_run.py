"""The commands and snippets that the manual shows work. pages.py has the convention."""

import os
import shutil
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.docs.pages import EXAMPLES, PAGES, blocks, code_spans

# Timings decide whether these are met, so either outcome is the command working.
THRESHOLDS = {"--max-error", "--max-slowdown", "--fail-over"}


def run(arguments, folder, where, *, may_miss=False):
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "XDG_CACHE_HOME": str(folder.parent / "cache"),
        "CUDA_VISIBLE_DEVICES": "",  # The pages promise to work on a CPU, and two ranks cannot share one GPU.
    }
    done = subprocess.run(arguments, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    missed = may_miss and done.returncode == 1 and "Traceback" not in done.stderr
    assert done.returncode == 0 or missed, f"{where}: {arguments[-1]}\n{done.stdout}\n{done.stderr}"


def follow(page, folder):
    for block in blocks(page):
        if block.title:
            (folder / block.title).write_text(block.text, encoding="utf-8")
        elif block.runs and block.language == "python":
            run([sys.executable, "-c", block.text], folder, block.where)
        elif block.runs:
            for command in block.commands:
                if command.runs:
                    may_miss = not THRESHOLDS.isdisjoint(command.words)
                    run(
                        ["bash", "-o", "pipefail", "-c", command.text], folder, block.where, may_miss=may_miss
                    )


@pytest.fixture(scope="session")
def prepared(tmp_path_factory):
    """The examples, with the twin and traces that their README makes. Nothing that a reader left there is used."""
    folder = tmp_path_factory.mktemp("docs") / "examples"
    folder.mkdir()
    for span in {span for span in code_spans(EXAMPLES / "README.md") if (EXAMPLES / span).is_file()}:
        shutil.copy(EXAMPLES / span, folder)
    follow(EXAMPLES / "README.md", folder)
    return folder


def has_something_to_run(page):
    return any(block.runs and block.language in ("sh", "python") for block in blocks(page))


@pytest.mark.parametrize("page", list(filter(has_something_to_run, PAGES)), ids=lambda page: page.stem)
def test_page(page, prepared, tmp_path):
    folder = shutil.copytree(prepared, tmp_path / "mes expériences")
    (folder / "examples").symlink_to(".")  # The README's reader is at the root.
    words = [word for block in blocks(page) for command in block.commands for word in command.words]
    first_mention = next((before for before, word in pairwise(words) if word == "job.twin"), None)
    if first_mention == "-o":  # The page makes its own.
        (folder / "job.twin").unlink()
    follow(page, folder)
