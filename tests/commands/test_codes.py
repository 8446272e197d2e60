"""Warnings and errors keep their codes in files, across processes and in JSON."""

import pytest
import torch

import torchtwin
from tests.twin.samples import FIXTURES


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    path, matrix = tmp_path_factory.mktemp("codes") / "job.twin", torch.ones(8, 8)
    with torchtwin.record(path):
        (matrix @ matrix).t()
    return path


def test_a_stored_warning_keeps_its_code(twin):
    shown = torchtwin.show(twin).to_dict()
    assert "not-profiled" in shown["warning_codes"] and len(shown["warning_codes"]) == len(shown["warnings"])


def test_a_warning_of_the_replays_process_keeps_its_code(twin):
    assert "ops-left-out" in torchtwin.replay(twin, without="t", iterations=1).warning_codes


def test_errors_have_codes(twin, tmp_path):
    (tmp_path / "taken.twin").write_text("mine")
    attempts = {
        "bad-input": lambda: torchtwin.show(tmp_path / "missing.twin"),
        "cannot-write": lambda: torchtwin.convert(twin, output=tmp_path / "taken.twin"),
        "usage": lambda: torchtwin.show(FIXTURES / "v1-single.twin", rank=7),
        "script-failed": lambda: torchtwin.capture(["false"], output=tmp_path / "new.twin"),
    }
    for code, attempt in attempts.items():
        with pytest.raises(torchtwin.TorchtwinError) as raised:
            attempt()
        assert raised.value.code == code
