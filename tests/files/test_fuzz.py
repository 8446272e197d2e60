"""Whatever a typed file holds, it is refused with a message, or else gives figures that can be used."""

import json
import math
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from torchtwin.api.collectives import collectives
from torchtwin.api.targets import targets
from torchtwin.calibration.nccl_logs import read_log
from torchtwin.errors import TorchtwinError
from torchtwin.files import units
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.hardware.gpus.files import load_target
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.scoring.cells import Machine, RunPlan
from torchtwin.scoring.runs import parts_of
from torchtwin.scoring.suite import read_suite
from torchtwin.strategies.config import read_config

FIXTURES = Path(__file__).parents[1] / "fixtures"
CONFIG = {"model_type": "qwen3", "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIG |= {"num_hidden_layers": 2, "intermediate_size": 96, "vocab_size": 99, "rms_norm_eps": 1e-6}
CONFIG |= {"hidden_act": "silu", "tie_word_embeddings": True, "rope_parameters": {"rope_theta": 1e4}}
LOG = """# Collective test starting: all_gather_perf
#  Rank  0 Group  0 Pid 7 on a device  0 [0x07] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid 8 on b device  0 [0x07] NVIDIA H100 80GB HBM3
     1000000   125000  float  none  -1   100.00  10.00   5.00  0   100.00  10.00   5.00  0
# Avg bus bandwidth    : 5
     8000000  2000000  float   sum  -1   400.00  20.00  30.00  0   400.00  20.00  30.00  0
"""
NUMBERS = [
    "0",
    "-1",
    "1",
    "2",
    "0.5",
    "1e-300",
    "1e-9",
    "1e9",
    "1e23",
    "1e300",
    "nan",
    "inf",
    "9" * 30,
    "9" * 5000,
]
VALUES = [
    *NUMBERS,
    "0x" + "f" * 5000,
    '""',
    '" "',
    '"\\u0000"',
    '"~none/a.toml"',
    f'"{"a" * 300}"',
    '"A=1"',
    "true",
]
VALUES += [
    "null",
    "[]",
    "[[]]",
    "[[0, 1]]",
    "[[0, 1], [1, 2]]",
    '[""]',
    "{}",
    "{ a = 1 }",
    "2026-01-05",
    '"²"',
]
NUMBER = re.compile(r"\d+(?:\.\d+)?(?:e-?\d+)?")
VALUE = re.compile(r"(?<=[=:] )[^\n]*[^,\n]")
LINE = re.compile(r"(?m)^.+$")


def use_cluster(path):
    load_cluster(path)
    for op, ranks, per_node in (
        ("all_reduce", 16, 8),
        ("all_gather", 3, 8),
        ("sendrecv", 2, 1),
        ("alltoall", 9, 4),
    ):
        for row in collectives(path, op=op, ranks=ranks, per_node=per_node, bytes=[0, 1, 2**30]).rows:
            yield from (row.time_us, row.bus_gb_per_s)


def use_target(path):
    if isinstance(load_target(path), Gpu):
        (facts,) = targets(path).targets
        yield from (facts.idle_w, facts.memory_bytes, facts.host_us, *facts.peak_tflops.values())


def use_suite(path):
    for run in RunPlan(read_suite(path), Machine(2, False), load_cluster("dgx-h100")).runs():
        parts_of(run.words)
        yield run.ranks


def use_config(path):
    yield read_config(path).parameters


def use_log(path):
    for sample in read_log(path).samples:
        yield from (sample.seconds, sample.nbytes / sample.seconds, sample.layout.ranks - 2)


USES = {
    "cluster-typed.toml": use_cluster,
    "cluster-calibrated.toml": use_cluster,
    "target-typed.toml": use_target,
    "target-calibrated-gpu.toml": use_target,
    "target-calibrated-cpu.toml": use_target,
    "suite.toml": use_suite,
    "config.json": use_config,
    "nccl.log": use_log,
}


def sound(name):
    inline = {"config.json": json.dumps(CONFIG, indent=1), "nccl.log": LOG}
    return inline.get(name) or (FIXTURES / name).read_text(encoding="utf-8")


@st.composite
def damaged(draw, text):
    for _ in range(draw(st.integers(1, 3))):
        pattern, new = draw(
            st.tuples(st.just(NUMBER), st.sampled_from(NUMBERS))
            | st.tuples(st.just(VALUE), st.sampled_from(VALUES))
            | st.tuples(st.just(LINE), st.sampled_from(["", *text.splitlines()]) | st.text(max_size=8))
        )
        if places := list(pattern.finditer(text)):
            place = draw(st.sampled_from(places))
            text = text[: place.start()] + new + text[place.end() :]
    return text.encode()[: draw(st.none() | st.none() | st.integers(0, len(text)))]


@pytest.mark.parametrize("name", USES)
def test_the_sound_files_are_read(tmp_path, name):
    (tmp_path / name).write_text(sound(name), encoding="utf-8")
    assert all(0 <= figure < math.inf for figure in USES[name](tmp_path / name))


@pytest.mark.parametrize("name", USES)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(data=st.data())
def test_damaged_files(tmp_path, name, data):
    (tmp_path / name).write_bytes(data.draw(damaged(sound(name))))
    try:
        figures = list(USES[name](tmp_path / name))
    except TorchtwinError as error:
        assert name in str(error)
        assert len(str(error)) < 1200
    else:
        assert all(0 <= figure < math.inf for figure in figures)


@given(st.text("0123456789.,_e+- ²٣kMGibBits/µuhz%x", max_size=12) | st.floats() | st.integers())
def test_any_spelling(value):
    for parse in (
        units.parse_number,
        units.parse_count,
        units.parse_bandwidth,
        units.parse_bytes,
        units.parse_seconds,
    ):
        with suppress(units.UnitError):
            assert 0 <= parse(value) < math.inf


CAPPED = """
import resource, sys
from pathlib import Path
from torchtwin.calibration.nccl_logs import read_log
from torchtwin.errors import TorchtwinError
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.strategies.config import read_config

pages = int(Path("/proc/self/statm").read_text().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**29,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    for read in (load_cluster, read_config, read_log):
        try:
            read(path)
        except TorchtwinError as error:
            print(str(error)[:300].splitlines()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_huge_and_deep_files_are_refused_quickly_in_little_memory(tmp_path):
    million = 10**6
    texts = [
        "a = " + "[" * million,
        '{"a":' * 200_000,
        "a." * 500_000 + "a = 1",
        " " * million + "x",
        "a" * million,
    ]
    texts += ['\\"' * 500_000, "/*" * 500_000, "," + " " * million, "1 " * 500_000, "a = " + "9" * million]
    paths = [tmp_path / f"{number}.txt" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    with (tmp_path / "weights.bin").open("wb") as stream:
        stream.truncate(2**33)
    paths.append(tmp_path / "weights.bin")
    done = subprocess.run([sys.executable, "-c", CAPPED, *paths], capture_output=True, text=True, timeout=300)
    messages = done.stdout.splitlines()
    assert (done.returncode, len(messages)) == (0, 3 * len(paths)), done.stderr
    assert all("is larger than" in message for message in messages[-3:])
