"""Inputs past each limit are refused clearly, by a real process with little memory and time."""

import gzip
import json
import os
import resource

import pytest

from tests.formats.made_up import event, execution_trace, gpu_pair, node, operator, profiler_trace, tensor
from torchtwin.errors import TorchtwinError
from torchtwin.formats.chakra.writer import write_chakra
from torchtwin.formats.inputs import read_inputs
from torchtwin.formats.traces import events, node_tree
from torchtwin.selection.suite import MANIFEST

OPENING = b'{"traceEvents": [' + json.dumps(event("aten::mm", 0, 1)).encode()
OP_LIST = b'[[{"dim": 4, "op": "relu", "prec": "bf16"}, ["elementwise"]]'
HUGE_ROWS = {"batch": 1e9, "dim": 1e9, "prec": "bf16"}


def little_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (600 << 20,) * 2)


def bomb(start, filler):
    """Unpacks to 8 GiB."""
    return lambda path: path.write_bytes(
        gzip.compress(start) + gzip.compress(filler * (2**22 // len(filler))) * 2048
    )


def padded(start, size):
    def write(path):
        path.write_bytes(start)
        os.truncate(path, size)

    return write


def chakra_start(path):
    return write_chakra(read_inputs(gpu_pair(path.parent)), path.parent)[0].read_bytes()


def with_events(*listed, **header):
    return lambda path: profiler_trace(path, list(listed), **header)


def many_groups(path):
    groups = [{"Group_size": 2**19, "Global_rank_start": at, "Global_rank_stride": 1} for at in range(1000)]
    profiler_trace(
        path,
        [
            event("record_param_comms", at, 0.5, Collective_name="barrier", **own)
            for at, own in enumerate(groups)
        ],
    )


CASES = {
    "packed trace": (bomb(OPENING, b',{"ph":"M"}'), "200 times its size"),
    "packed op list": (bomb(OP_LIST, b" "), "200 times its size"),
    "packed Chakra": (lambda path: bomb(chakra_start(path), b"\0")(path), "200 times its size"),
    "long trace": (padded(OPENING, 65 << 30), "limit of 64 GiB"),
    "long op list": (padded(OP_LIST, 1 << 30), "limit of 256 MiB"),
    "long Chakra": (lambda path: padded(chakra_start(path), 5 << 30)(path), "limit of 4 GiB"),
    "Chakra beyond memory": (lambda path: padded(chakra_start(path), 1 << 30)(path), "more memory"),
    "long event": (padded(OPENING + b',{"name": "', 1 << 30), "limit of 64 MiB"),
    "long tail": (padded(OPENING + b",{},{}]", 1 << 30), "limit of 64 MiB"),
    "deep JSON": (lambda path: path.write_bytes(OPENING + b',{"a":' + b"[" * 10**6), "nests deeper"),
    "deep op list": (lambda path: path.write_bytes(OP_LIST + b"," + b"[" * 10**6), "not a whole op list"),
    "deep events": (with_events(*(event("f", at, 9000 - 2 * at) for at in range(2100))), "limit of 2,000"),
    "deep nodes": (
        lambda path: execution_trace(path, [node(at + 1, "label", parent=at) for at in range(1, 2100)]),
        "limit of 2,000",
    ),
    "dimensions": (with_events(operator("aten::relu", 0, 1, [2**61] * 100_000)), "limit of 64"),
    "tensor": (with_events(operator("aten::relu", 0, 1, [2**30, 2**30])), "bytes in a tensor than the limit"),
    "recorded tensor": (
        lambda path: execution_trace(path, [node(2, "my::op", [tensor(1, 2, 2**30, 2**30)])]),
        "bytes in a tensor than the limit",
    ),
    "listed tensor": (lambda path: path.write_text(json.dumps([[HUGE_ROWS, ["softmax"]]])), "1,024 TiB"),
    "ranks": (with_events(event("aten::mm", 0, 1), distributedInfo={"world_size": 2**40}), "more ranks"),
    "groups": (many_groups, "members of process groups"),
    "time": (with_events(event("aten::mm", 0, "nan")), "not a number"),
    "pipe": (os.mkfifo, "pipe or a device"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_refusal_names_the_file_and_the_limit(cli, tmp_path, case):
    write, message = CASES[case]
    write(tmp_path / "input")
    refusal = " ".join(cli.error("show", "input", cwd=tmp_path, timeout=60, preexec_fn=little_memory).split())
    assert "input" in refusal
    assert message in refusal


def test_salvage_gives_up_on_what_is_all_damage(tmp_path):
    (tmp_path / "t.json").write_bytes(OPENING + b',{"ts" 1}' * 100_000 + b"]}")
    with pytest.raises(TorchtwinError, match="limit of 1,000 places"):
        read_inputs(tmp_path / "t.json", salvage=True)


def test_counts_of_events(tmp_path, monkeypatch):
    """Lowered, because a file at these limits takes gigabytes."""
    pair = gpu_pair(tmp_path)
    for module in (events, node_tree):
        monkeypatch.setattr(module, "MAX_EVENTS", 1)
    for path in pair:
        with pytest.raises(TorchtwinError, match=rf"{path.name} .*the limit of 1\b"):
            read_inputs(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (padded(b"{", 8 << 30), "larger than 1 MiB"),
        (lambda path: path.write_text('{"version": 1, "x": ' + "[" * 100_000), "is damaged"),
        (
            lambda path: path.write_text(
                '{"version": 1, "jobs": [{"name": "a", "weight": 1, "file": "../a"}]}'
            ),
            "not a file in its folder",
        ),
    ],
)
def test_the_list_of_a_suite(cli, tmp_path, write, message):
    write(tmp_path / MANIFEST)
    assert message in " ".join(cli.error("replay", tmp_path, timeout=60, preexec_fn=little_memory).split())
