import math
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest

from torchtwin.scoring.gate import Curve, check, curve_of
from torchtwin.scoring.protocol import CheckedStep


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ways")
    script = Path(__file__).with_name("scripts") / "many_ways.py"
    done = subprocess.run([sys.executable, "-B", script, folder], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    shape = dict[str, list[CheckedStep]]
    ranks = [msgspec.json.decode((folder / f"{rank}.json").read_bytes(), type=shape) for rank in (0, 1)]

    def against_baseline(name):
        baseline = ranks[0]["single, clipped" if "clipped" in name else "single"]
        return check(curve_of([baseline]), curve_of([rank[name] for rank in ranks]), 0.01, 2)

    return against_baseline


@pytest.mark.parametrize(
    "name", ["ddp", "zero", "fsdp", "fsdp, clipped", "tensor", "sequence", "pipeline", "halved and summed"]
)
def test_correct_strategies_pass(gate, name):
    verdict = gate(name)
    assert verdict.equivalent, verdict
    assert verdict.steps == 3
    assert max(verdict.loss_difference, verdict.gradient_norm_difference) < 1e-4


@pytest.mark.parametrize("name", ["summed", "summed, clipped"])
def test_summed_gradients_fail_though_adamw_hides_them_from_the_loss(gate, name):
    verdict = gate(name)
    assert verdict.equivalent is False
    assert verdict.loss_difference < 1e-3
    assert "2 times the baseline's" in verdict.reason


@pytest.mark.parametrize("name", ["never shared", "same half twice"])
def test_other_bugs_fail(gate, name):
    assert gate(name).equivalent is False


def test_nan_fails_and_what_cannot_be_seen_is_unchecked():
    good = Curve([[2.0, 1.0]], [3.0, 2.0])
    assert check(good, Curve([[2.0, math.nan]], [3.0, 2.0]), 0.01, 2).equivalent is False
    assert check(good, Curve([[2.0, 1.0]]), 0.01, 2).equivalent is None
    clipped = Curve([[2.0, 1.0]], [1.0, 1.0], unclipped_norms=[3.0, 2.0])
    assert check(clipped, Curve([[2.0, 1.0]], [1.0, 1.0]), 0.01, 2).equivalent is None
