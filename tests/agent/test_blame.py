"""Whose fault an exception inside a watched script is."""

import pytest
import torch

from tests.support import script
from torchtwin.agent.blame import is_our_fault
from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.recorder.writer import TapeWriter


class Failing(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return {}[index]


def ones(*shape):
    return torch.ones(*shape, device="cuda")


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ones(2, 3) @ ones(2, 3),
        lambda: ones(999, 999) @ ones(3, 3),
        lambda: torch.nn.Linear(3, 3).cuda()(),
        lambda: ones(2).numpy(),
        lambda: ones(2).to("cdua"),
        lambda: ones(2).__setitem__(5, 1),
        lambda: ones(2).backward(),
        lambda: torch.nn.functional.scaled_dot_product_attention(ones(2, 3), ones(2, 4), ones(2, 4)),
        lambda: torch.distributed.all_reduce("text"),
        lambda: torch.device.nothing,
        lambda: next(iter(torch.utils.data.DataLoader(Failing(), sampler=[0]))),
    ],
)
def test_a_mistake_of_the_script_is_not_ours(mistake):
    with pytest.raises(Exception) as raised:
        record_rank(lambda: mistake, skip=0)
    assert not is_our_fault(raised.value)


def test_a_slip_of_the_recorder_is_ours_though_a_library_wraps_it(monkeypatch):
    def step():
        try:
            ones(2)
        except TypeError as error:
            raise ValueError("the model cannot run") from error

    monkeypatch.setattr(TapeWriter, "written", None)
    with pytest.raises(ValueError, match="cannot run") as raised:
        record_rank(lambda: step, skip=0)
    assert is_our_fault(raised.value)


def test_a_module_may_have_a_list_named_buffers():
    def build():
        model = torch.nn.BatchNorm1d(4).cuda()
        model.buffers = []
        return lambda: model(ones(2, 4))

    assert "buffer" in {content.role for content in record_rank(build).ranks[0].steps[0].program.contents}


BREAKS_US = """
import torch, torchtwin.recorder.writer
torchtwin.recorder.writer.TapeWriter.written = None
model = torch.nn.Linear(2, 2)
for _ in range(9):
    model(torch.ones(2))
"""


def test_the_command_owns_up_with_its_frames(cli, tmp_path):
    result = cli("capture", "-o", tmp_path / "job.twin", "--", *script(tmp_path, BREAKS_US), status=70)
    assert "which is not at fault" in result.stderr and "recorder/operators.py" in result.stderr
