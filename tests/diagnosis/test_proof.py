"""The proof's decisions."""

import numpy as np
import pytest

from torchtwin.diagnosis import ab_test
from torchtwin.diagnosis.candidates import find_candidates
from torchtwin.diagnosis.comparison import Comparison, changed_line, compare
from torchtwin.diagnosis.patch import Patch
from torchtwin.diagnosis.protocol import Frame, Outcome, Profile
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.files import SourceFile
from torchtwin.diagnosis.source.project import Project

SLOW = "import torch\nclass Net:\n    def forward(self, x):\n        return torch.zeros(3).cuda()  # é"
SAME = Comparison(None, 10, True)


def outcomes(loss=1.0, weight=0.0, from_step=0):
    return {
        step: Outcome(
            step,
            [loss if step >= from_step else 1.0],
            [],
            np.array([step + weight * (step >= max(from_step, 2)), 1.0]).tobytes() if step <= 10 else None,
        )
        for step in range(1, 30)
    }


def fixes_in(folder, *names):
    for name in names:
        (folder / name).write_text(SLOW, encoding="utf-8")
    return find_candidates(Facts(Project(SourceFile(folder / name) for name in names)))


def test_rounding_passes_and_a_real_change_does_not():
    assert compare(outcomes(), outcomes()) == (None, 29, True)
    assert compare(outcomes(), outcomes(loss=1 + 2e-7)) == (None, 10, False)
    assert "loss of step 1" in compare(outcomes(), outcomes(loss=1.0001)).difference
    assert "loss of step 20" in compare(outcomes(), outcomes(loss=1.001, from_step=20)).difference
    assert "parameters" in compare(outcomes(), outcomes(weight=0.1)).difference
    assert "NaN" in compare(outcomes(loss=np.nan), outcomes(loss=np.nan)).difference
    assert "no loss" in compare({}, {}).difference


def test_a_printed_figure_must_stay_unless_it_is_a_time():
    assert "hits 4" in changed_line(["hits 3"], ["hits 3"], ["hits 4"])
    assert changed_line(["took 3 s", "a 1"], ["took 3 s", "a 2"], ["took 1 s", "a 3"]) is None


def test_a_slower_step_is_told_from_noise():
    assert "slows the step by 20%" in ab_test.timed(SAME, [(10, 12)] * 8, 0.02, by_total=False).fault
    assert not ab_test.timed(
        SAME, [(10, 11), (10, 9), (10, 10.5), (10, 9.5)] * 2, 0.02, by_total=False
    ).is_slower
    assert ab_test.timed(SAME, [(10, 8)] * 7 + [(10, 90)], 0.02, by_total=True).is_slower


def test_the_noise_is_the_spread_of_the_rounds():
    assert ab_test.timed(SAME, [(10, 5)] * 4, 0.02, by_total=False).noise_percent == 0
    noisy = ab_test.timed(SAME, [(10, 8), (8, 10)] * 2, 0.02, by_total=False)
    assert noisy.noise_percent == pytest.approx(26, abs=1)


def test_a_rewrite_that_slows_its_own_lines_is_caught_behind_anothers_gain(tmp_path):
    fixes = fixes_in(tmp_path, "a.py", "b.py")
    profiles = (
        Profile(
            [Frame(-1, str(fix.file.path), 4, ms) for fix, ms in zip(fixes, times, strict=True)],
            0,
            0,
            0,
            0,
            1,
        )
        for times in ((9, 1), (1, 4))
    )
    run = ab_test.AbResult(SAME, original_ms=10, speedup=2)
    ab_test.share_gain(run, fixes, Patch(fixes), *profiles)
    assert (run.slowed, list(run.gains_ms.values())) == ([fixes[1]], [8, -3])
