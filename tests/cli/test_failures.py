"""A failure of the machine ends in a message, and only a missed threshold in status 1."""

import json
import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

import torchtwin
from tests.report.twins import twin_file
from tests.twin.samples import FIXTURES
from torchtwin.cli.main import main

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and a cap on memory")


@pytest.fixture
def twin(tmp_path):
    return twin_file(tmp_path / "job.twin", [("aten::mm", "Net.größe", 0.5)])


def shell(line, **variables):
    line = line.replace("TT", f"{shlex.quote(sys.executable)} -m torchtwin", 1)
    done = subprocess.run(line, shell=True, capture_output=True, env=os.environ | variables, timeout=120)
    assert b"Traceback" not in done.stderr and b"Exception ignored" not in done.stderr, done.stderr
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@needs_linux
@pytest.mark.parametrize("words", ["--help", "show {}", "show {} --json"])
def test_full_output(words, twin):
    status, _, said = shell(f"TT {words.format(twin)} >/dev/full")
    assert status == 2 and "No space left on device" in said


@needs_linux
@pytest.mark.parametrize("redirection", [">&-", "2>&-", "<&- >&- 2>&-", "2>/dev/full"])
def test_the_work_is_done_with_streams_closed(redirection, twin, tmp_path):
    assert shell(f"TT show {twin} --json --html {tmp_path}/a.html {redirection}")[0] == 0
    assert (tmp_path / "a.html").read_text().startswith("<!doctype html>")


@needs_linux
def test_an_error_keeps_its_status_when_it_cannot_be_told():
    assert shell("TT show none.twin 2>/dev/full")[:2] == (2, "")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_reader_that_has_gone_is_no_missed_threshold(flags, twin):
    reading, writing = os.pipe()
    os.close(reading)
    words = [sys.executable, "-m", "torchtwin", "show", twin, *flags]
    done = subprocess.run(words, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_an_ascii_locale(twin):
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    status, text, _ = shell(f"TT show {twin}", **ascii_only)
    assert status == 0 and text.isascii() and r"gr\xf6\xdfe" in text
    shown = json.loads(shell(f"TT show {twin} --json", **ascii_only)[1])
    assert "Net.größe" in [each["name"] for each in shown["by_module"]]


@needs_linux
def test_a_name_that_is_no_text(twin, tmp_path):
    words = [sys.executable, "-m", "torchtwin", "report", twin, "-o", os.fsencode(tmp_path) + b"/\xff.html"]
    assert rb"\udcff.html" in subprocess.check_output(words)
    assert json.loads(subprocess.check_output([*words, "--json", "--force"]))["output"].endswith(
        r"\udcff.html"
    )


@pytest.mark.parametrize(
    ("package", "source"),
    [("msgspec", "import no_such_part"), ("numpy", "raise RuntimeError('built for another CPU')")],
)
def test_a_broken_package_is_named(package, source, twin, tmp_path):
    (tmp_path / f"{package}.py").write_text(source)
    search_path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    status, _, said = shell(f"TT show {twin}", PYTHONPATH=search_path)
    assert status == 2 and f"cannot import {package}" in said


@pytest.mark.parametrize(
    ("fault", "status", "told"),
    [
        (lambda: np.empty(2**60, np.uint8), 2, "not enough memory"),
        (lambda: open("/no/such/file"), 2, "cannot use /no/such/file: No such file"),  # noqa: PTH123, SIM115
        (lambda: __import__("no_such_package"), 2, "cannot import no_such_package"),
        (lambda: sys.exit(1), 2, "asked to exit"),
        (lambda: {}["\x1b[2J"], 70, "this is a bug in torchtwin"),
        (lambda: __import__("torchtwin.no_such_module"), 70, "this is a bug in torchtwin"),
    ],
)
def test_the_machines_failures_are_told_from_our_bugs(fault, status, told, monkeypatch, capsys):
    monkeypatch.setattr("torchtwin.api.show.read_inputs", lambda *_, **__: fault())
    assert main(["show", "job.twin"]) == status
    said = capsys.readouterr().err
    assert told in said and ("Traceback" in said) == (status == 70) and "\x1b" not in said


def test_json_has_null_for_what_is_no_number(twin):
    result = torchtwin.show(twin)
    result.step_ms, result.by_phase[0].time_ms, result.ops = float("nan"), np.float32("inf"), np.int64(3)
    shown = json.loads(result.to_json(), parse_constant=pytest.fail)
    assert (shown["step_ms"], shown["by_phase"][0]["time_ms"], shown["ops"]) == (None, None, 3)


def test_figures_stay_readable_on_an_ascii_terminal(cli):
    twin, ascii_only = FIXTURES / "v1-single.twin", os.environ | {"PYTHONIOENCODING": "ascii"}
    printed = cli("estimate", twin, "--target", "l4", env=ascii_only).stdout
    assert " us " in printed and "+-" in printed and "\\x" not in printed
