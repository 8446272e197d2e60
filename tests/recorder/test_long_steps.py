"""Steps of very many operators take short cuts, which must give the same twin and the same replay."""

import pytest
import torch
from torch import nn

from tests.support import recorded, replayed_whole, trainer
from torchtwin.recorder import session
from torchtwin.replayer import rehearsal
from torchtwin.twin import file, lifetimes


def captured(folder):
    folder.mkdir()
    model, kept = nn.Sequential(*(nn.Linear(8, 8) for _ in range(6))), [torch.zeros(4, 8)]

    def loss(model):
        result = model(torch.randn(4, 8)) + kept[0]
        kept[0] = result.detach()
        return result.sum()

    return recorded(folder, trainer(model, loss, torch.optim.Adam(model.parameters())), marked=False)


def test_a_step_that_is_not_profiled_or_followed_in_full_is_the_same_step(tmp_path, monkeypatch):
    usual = file.load(captured(tmp_path / "usual"))
    monkeypatch.setattr(session, "_MOST_OPS_TO_PROFILE", 10)
    monkeypatch.setattr(session, "_MOST_OPS_TO_FOLLOW", 3)
    monkeypatch.setattr(rehearsal, "_LONG_STEP_OPS", 10)
    long = file.load(path := captured(tmp_path / "long"))
    assert [note.code for note in long.notes] == ["not-profiled"]
    one, other = (twin.ranks[0].typical_step for twin in (usual, long))
    assert [op.call.name for op in one.program] == [op.call.name for op in other.program]
    for column in ("freed", "handed_on"):
        assert (getattr(lifetimes(one.program), column) == getattr(lifetimes(other.program), column)).all()
    assert (other.host.gap_us + other.host.duration_us).sum() == pytest.approx(other.step_ms * 1000, rel=0.01)
    replayed_whole(path)
