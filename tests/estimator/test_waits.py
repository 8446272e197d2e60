import pytest
import torch

from torchtwin.estimator import for_cuda, price
from torchtwin.estimator.simulator import Action
from torchtwin.hardware.gpus import catalog
from torchtwin.recorder.fake.in_process import record_rank

# Each takes values and small whole numbers, both on the GPU.
CASES = {
    "item": (lambda x, n: x.sum().item(), True),
    "mask": (lambda x, n: x[n > 1], True),
    "positions": (lambda x, n: x[n], False),
    "positions on the host": (lambda x, n: x[torch.arange(2)], True),
    "a number put at a mask": (lambda x, n: x.index_put_((n > 1,), torch.tensor(2.0)), False),
    "a tensor put at a mask": (lambda x, n: x.index_put_((n > 1,), x.sum()), True),
    "repeats by a number": (lambda x, n: x.repeat_interleave(2), False),
    "repeats by counts": (lambda x, n: x.repeat_interleave(n), True),
    "repeats of a known total": (lambda x, n: x.repeat_interleave(n, output_size=6), False),
    "unique": (lambda x, n: n.unique(), True),
    "a copy to the host": (lambda x, n: x.cpu(), True),
    "a tensor from a list": (lambda x, n: torch.tensor([1, 2], device="cuda"), True),
    "one that stays on the host": (lambda x, n: (x.relu(), torch.tensor([1, 2])), False),
    "print": (lambda x, n: str(x), True),
    "a copy that does not block": (lambda x, n: x.to("cpu", non_blocking=True), False),
}


def tensors():
    return torch.ones(4, device="cuda"), torch.arange(4, device="cuda")


@pytest.mark.parametrize(("use", "waits"), CASES.values(), ids=CASES)
def test_the_estimate_waits_where_the_host_needs_a_value_or_a_size(use, waits):
    def build():
        given = tensors()
        return lambda: use(*given)

    twin = record_rank(build, skip=0)
    actions = price(for_cuda(twin, twin.rank().typical_step), catalog.gpu("h100-sxm")).schedule.action
    assert (Action.HOST_WAITS_FOR_STREAM in actions) == waits


@pytest.mark.gpu
@pytest.mark.parametrize(("use", "waits"), CASES.values(), ids=CASES)
def test_pytorch_waits_in_the_same_places(use, waits, recwarn):
    given = tensors()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        use(*given)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert any("called a synchronizing" in str(warning.message) for warning in recwarn) == waits
