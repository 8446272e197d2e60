"""Progress on a terminal and in a log, and completion in a real shell."""

import os
import pty
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pyte
import pytest

from torchtwin import progress
from torchtwin.cli.progress_bar import Stage

WORK = """
import sys, time
from torchtwin import progress
from torchtwin.cli import progress_bar

progress_bar._TICK_S = progress_bar._Bar.quiet_s = progress_bar._Lines.quiet_s = 0.02
with progress_bar.showing_progress("starting"):
    for done in range(4):
        progress.report("counting [b]sheep", done, 10)
        print("line", done, flush=True)
    print("Name: ", end="", flush=True)
    sys.stdin.readline()
"""


def test_time_left_follows_the_pace_of_the_stage():
    stage = Stage("starting", 0).after("reading", 10, 110, now=5)
    assert stage.figures(7) == "10/110, 2 s so far"
    stage = stage.after("reading", 30, 110, now=15)
    assert (stage.figures(15), stage.figures(25)) == ("30/110, 40 s left", "30/110, 30 s left")
    assert stage.after("reading", 120, 110, now=305).figures(305) == "120, 5 min so far"
    assert stage.after("reading", 0, 4, now=20).figures(21) == "0/4, 1 s so far"


def test_a_part_of_several_hides_its_own_stages():
    heard = []
    with progress.listening(lambda *said: heard.append(said)):
        for total in (3, 1):
            with progress.stage("outer", 0, total):
                progress.report("inner", 1, 2)
    assert heard == [("outer", 0, 3), ("outer", None, None), ("inner", 1, 2)]


def test_a_log_gets_plain_lines_on_stderr():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", WORK], text=True, **pipes) as work:
        line = next(line for line in work.stderr if "3/10" in line)
        output, rest = work.communicate("\n")
    assert line.startswith("Counting [b]sheep: 3/10, ") and "\x1b" not in line + rest
    assert output == "line 0\nline 1\nline 2\nline 3\nName: "


def test_a_terminal_gets_a_bar_that_leaves_output_and_prompts_alone():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (4, 70))
    stream = pyte.ByteStream(screen := pyte.Screen(70, 4))
    environment = os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", WORK], stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    ):
        os.close(theirs)
        while "3/10" not in screen.display[3] or "Name" not in screen.display[2]:
            stream.feed(os.read(ours, 4096))
        during = [line.rstrip() for line in screen.display]
        os.write(ours, b"me\n")
        with suppress(OSError):  # the end of a terminal
            while True:
                stream.feed(os.read(ours, 4096))
    os.close(ours)
    assert during[:3] == ["line 2", "line 3", "Name:"] and during[3].startswith("Counting [b]sheep ━")
    assert [line.rstrip() for line in screen.display] == ["line 3", "Name: me", "", ""]
    assert screen.margins in (None, (0, 3))


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("ser", ["serving"]),
        ("calibrate n", ["network"]),
        ("plan config.json --clu", ["--cluster"]),
        ("plan config.json --cluster dgx-h", ["dgx-h100", "dgx-h200"]),
        ("plan config.json --schedule z", ["zero-bubble"]),
        ("estimate job.twin --target l4,h100-s", ["l4,h100-sxm"]),
    ],
)
def test_bash_completes(typed, offered):
    shell = f"""eval "$(torchtwin completion bash)"
        COMP_WORDS=(torchtwin {typed}) COMP_CWORD={len(typed.split())}
        _torchtwin_completion torchtwin; echo "${{COMPREPLY[@]}}" """
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", shell], env=environment, text=True).split() == offered
