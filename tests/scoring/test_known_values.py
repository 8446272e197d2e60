from collections import Counter

import numpy as np
import pytest
import torch
from pytest import approx

from torchtwin.ops import Collective
from torchtwin.scoring import formulas
from torchtwin.scoring.code import read_code, source_files
from torchtwin.scoring.work import sent_bytes
from torchtwin.strategies.groups import Group
from torchtwin.strategies.layout import Layout
from torchtwin.strategies.weights import Weight, make_unit


def test_a_step_takes_as_long_as_its_slowest_rank():
    assert formulas.slowest_rank_ms([[1, 5, 2], [3, 1, 2]]) == [3, 5, 2]


def test_weak_scaling_of_torchtitan():
    assert formulas.speedup(1 / 5762, 1 / 5605, 128 / 8) / (128 / 8) == approx(0.973, abs=5e-4)


def test_serial_fraction():
    assert formulas.serial_fraction(4.71, 8) == approx(0.10, abs=5e-4)


def test_flop_utilization_of_palm():
    assert formulas.flop_utilization(6 * 540e9 * 238.3e3, 1000, 6144, 275e12) == approx(0.457, abs=5e-4)


@pytest.mark.parametrize(
    ("shard", "gigabytes"), [("none", 120), ("optimizer", 31.4), ("gradients", 16.6), ("full", 1.9)]
)
def test_the_reference_strategies_keep_what_zero_says(shard, gigabytes):
    ranks = Group()
    ranks.size = 64
    layout = Layout(batch=64, seq=1, micro_batch=1, dp=64, shard=shard, dtype="float16")
    unit = make_unit([Weight("all", (7_500_000_000,), Group())], ranks, layout, torch.device("meta"))
    buffers = sum(part.untyped_storage().nbytes() for part in (unit.owned, unit.owned_gradient, unit.master))
    assert (buffers + 2 * unit.master.nbytes) / 1e9 == approx(gigabytes, abs=0.05)


def test_exposed_communication():
    assert formulas.exposed_time([(0, 4)], [(2, 10)]) / 10 == approx(0.2)
    assert formulas.exposed_time([(0, 4), (1, 3), (9, 12)], [(2, 6), (5, 10)]) == 4


def test_bytes_sent():
    assert sent_bytes(Collective("all_reduce", 0, 10**9, 10**9), 8) == 1.75e9
    assert sent_bytes(Collective("all_gather", 0, 100, 800), 8) == 700
    assert sent_bytes(Collective("recv", 0, 0, 800), 8) == 0


def test_pipeline_bubble():
    assert formulas.pipeline_bubble(4, 8) == approx(0.273, abs=5e-4)


def test_load_balance():
    assert formulas.load_balance([8, 10]) == approx(0.9)


def test_portability():
    assert formulas.portability([1, 0.8, 0.5, 1, 0.2]) == approx((0.488, 0.70), abs=5e-4)
    assert formulas.portability([1, 0]) == (0, 0.5)


def test_code_divergence():
    assert formulas.code_divergence([Counter(range(24)), Counter(range(7, 31))]) == approx(0.45, abs=2e-3)


def test_intervals_hold_the_true_median_about_as_often_as_they_say():
    random = np.random.default_rng(0)
    draws = (formulas.resampled_medians([random.lognormal(0, 0.1, 20)], seed) for seed in range(100))
    assert 85 <= sum(low <= 1 <= high for low, high in map(formulas.interval, draws)) <= 99


def test_intervals_widen_when_launches_disagree():
    low, high = formulas.interval(formulas.resampled_medians([[10.0] * 9, [12.0] * 9, [11.0] * 9], 0))
    assert (low, high) == (10, 12)


def test_code_is_followed_through_local_imports_without_its_comments(tmp_path):
    (tmp_path / "net").mkdir()
    (tmp_path / "net" / "__init__.py").write_text("from . import layers\n")
    (tmp_path / "net" / "layers.py").write_text("class A:\n    def forward(self):\n        return '#'\n")
    (tmp_path / "unused.py").write_text("x = 1\n")
    script = '"""Trains."""\nimport os, net  # why\n\nfor a in b:\n    if a:\n        pass\n'
    (tmp_path / "train.py").write_text(script, encoding="utf-8-sig", newline="\r\n")
    files = source_files(["python", "train.py"], tmp_path)
    assert [file.name for file in files] == ["train.py", "__init__.py", "layers.py"]
    assert source_files(["python", "-m", "train"], tmp_path) == files
    code = read_code(files)
    assert (code.lines.total(), len(code.models), code.complexity) == (8, 1, 3)
    assert {"import os, net", "return '#'"} <= set(code.lines)
