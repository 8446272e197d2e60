import json
import subprocess
import sys

import pytest
import torch
import zstandard
from torch import nn

import torchtwin
from tests.support import op_counts, recorded, replayed_whole, trainer
from torchtwin.twin import file

SECRETS = ["Zanzibar", "quokka", "wombat", "narwhal", "31337", "73519", "test_handing_out"]


@torch.library.custom_op("narwhal::twist", mutates_args=())
def twist(x: torch.Tensor, mode: str) -> torch.Tensor:
    return x.flip(0)


class ZanzibarNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.quokka_table = nn.Embedding(40000, 8)
        self.quokka_head = nn.Linear(8, 4)
        self.gain = nn.Parameter(torch.tensor(0.73519))

    def forward(self, ids):
        with torch.profiler.record_function("wombat lookup"):
            hidden = self.quokka_table(ids) * (ids != 31337)[:, None] * 0.73519
        return self.quokka_head(hidden + twist(hidden.detach(), "narwhal")) * self.gain


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    model, ids = ZanzibarNet(), torch.tensor([31337, 5, 31337])
    step = trainer(model, lambda m: m(ids).sum(), torch.optim.Adam(model.parameters()))
    return recorded(tmp_path_factory.mktemp("Zanzibar"), step, marked=False)


def test_an_anonymous_benchmark_needs_only_torch_and_tells_nothing(twin, tmp_path):
    result = torchtwin.generate(twin, tmp_path / "out", anonymize=True, seconds=0.1)
    assert result.benchmark_ms > 0 and result.replay_ms > 0
    assert not list((tmp_path / "out").rglob("__pycache__"))
    assert [note.op for note in result.skipped] == ["custom::op1"]
    text = "".join(path.read_text() for path in (tmp_path / "out").rglob("*.*")).lower()
    assert [secret for secret in SECRETS if secret.lower() in text] == []
    without_us = "import runpy, sys; sys.modules.update(torchtwin=None, msgspec=None, numpy=None); "
    command = [
        sys.executable,
        "-c",
        without_us + "runpy.run_path('benchmark.py', run_name='__main__')",
        "--json",
    ]
    done = subprocess.run([*command, "--threads", "1"], cwd=tmp_path / "out", capture_output=True, check=True)
    assert json.loads(done.stdout)["step_ms"] > 0


def test_an_anonymous_twin_keeps_the_work_and_drops_the_names(twin, tmp_path):
    def contents(path):
        return zstandard.decompress(path.read_bytes()[12:]).decode("latin-1") + repr(
            list(file.load(path).ranks[0].steps[0].program)
        )

    torchtwin.convert(twin, tmp_path / "anonymous.twin", anonymize=True)
    assert [secret for secret in SECRETS if secret in contents(twin)] == SECRETS
    assert [secret for secret in SECRETS if secret in contents(tmp_path / "anonymous.twin")] == []
    environment = file.load(tmp_path / "anonymous.twin").environment
    assert (environment.host, environment.command) == (None, ())
    assert torchtwin.show(tmp_path / "anonymous.twin").flops == torchtwin.show(twin).flops


@pytest.mark.parametrize(
    ("part", "present", "absent"),
    [
        ({"only": "wombat lookup"}, "aten::embedding", "aten::embedding_dense_backward"),
        ({"only": "quokka_head"}, "aten::mm", "aten::embedding"),
        ({"only": "Linear", "phase": "forward"}, "aten::addmm", "aten::mm"),
        ({"ops": "*mm,embedding"}, "aten::embedding", "aten::t"),
        ({"phase": "backward"}, "aten::embedding_dense_backward", "aten::addmm"),
        ({"phase": "optimizer"}, "aten::addcdiv_", "aten::mm"),
    ],
)
def test_parts(twin, tmp_path, part, present, absent):
    saved = torchtwin.convert(twin, tmp_path / "part.twin", **part)
    assert present in op_counts(tmp_path / "part.twin") and absent not in op_counts(tmp_path / "part.twin")
    assert replayed_whole(twin, **part).ops_total == saved.ops < torchtwin.show(twin).ops


def test_a_misspelt_part_gets_the_near_names(cli, twin):
    assert "'wombat lookup'" in cli.error("replay", twin, "--only", "wombat lokup")


def test_each_distinct_call_is_timed_alone(twin):
    rows = replayed_whole(twin, ops="*mm", each_op=True).each_op
    assert sorted((row.op, row.flops) for row in rows) == [
        ("aten::addmm", 192),
        ("aten::mm", 192),
        ("aten::mm", 192),
    ]
    assert all(row.time_us > 0 and row.recorded_us > 0 for row in rows)


def test_a_swapped_dtype_changes_the_memory(twin):
    single, double = replayed_whole(twin), replayed_whole(twin, dtypes={"float32": "fp64"})
    assert double.peak_memory_bytes == pytest.approx(2 * single.peak_memory_bytes, rel=0.01)


def test_convert_to_other_formats(cli, twin, tmp_path):
    assert cli.json("convert", twin, "-o", tmp_path / "job.pftrace")["format"] == "perfetto"
    for output in ("folder", "one.et"):
        torchtwin.convert(twin, tmp_path / output, to="chakra")
        assert torchtwin.show(tmp_path / output).flops == torchtwin.show(twin).flops


def test_a_suite_replays_to_one_score(twin, tmp_path):
    torchtwin.fleet(twin.parent, pick=1, output=tmp_path / "suite")
    result = torchtwin.replay(tmp_path / "suite", iterations=2)
    assert result.score == pytest.approx(result.by_job[0].recorded_step_ms / result.step_ms)
