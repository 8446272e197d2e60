"""The quick ones of `benchmarks.programs`, whole and in this process. Each trains for five steps."""

import runpy
import sys
import tempfile

import pytest

from benchmarks.programs.cases import CASES, SCRIPTS
from torchtwin.fake_cuda.rank_setup import RankSetup
from torchtwin.fake_cuda.weights.loaders import load_without_weights
from torchtwin.ops import flops
from torchtwin.patches import Patches
from torchtwin.recorder.fake.in_process import fake_job

NEEDS = {
    "lora": "peft",
    "mixtral": "accelerate",
    "lightning": "lightning",
    "diffusers": "diffusers",
    "timm": "timm",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NEEDS)
def test_flops_are_those_counted_by_hand(name, tmp_path, monkeypatch):
    pytest.importorskip(NEEDS[name])
    state = pytest.importorskip("accelerate.state")
    case = CASES[name]
    monkeypatch.setattr(sys, "argv", case.command.split()[1:])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.syspath_prepend(SCRIPTS)
    with fake_job(RankSetup(world_size=case.ranks)) as job, Patches() as patches:
        patches.callback(state.AcceleratorState._reset_state, reset_partial_state=True)
        load_without_weights(patches, job.device.gpus.notices, tmp_path, lambda path: False)
        twin = job.record(lambda: runpy.run_path(str(SCRIPTS / sys.argv[0])))
    counted = sum(flops(call) * count for call, count in twin.ranks[0].steps[0].program.counted_calls())
    assert counted == pytest.approx(5 * case.flops, rel=0.01)
