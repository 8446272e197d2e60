"""Laying a profile over the recorded ops. A GPU's profile is made up, in the form that PyTorch gives."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._C._autograd import DeviceType

from torchtwin.ops import Call, calls
from torchtwin.recorder.profiled import ProfiledStep, measure
from torchtwin.recorder.tape import Entry, Place
from torchtwin.torch_private import profiler
from torchtwin.twin import Phase

MAIN, AUTOGRAD, OTHER = 1, 2, 3


def entry(call):
    is_operator = isinstance(call, str)
    place = Place((), None, Phase.FORWARD, 0, 0)
    name = (call, "") if is_operator else None
    return Entry(Call(call, "") if is_operator else call, [], [], place, dispatched_as=name)


def kineto_event(name, start_us, end_us, thread=MAIN):
    fields = {
        "name": name,
        "overload_name": "",
        "start_ns": profiler._EPOCH_NS + 1000 * start_us,
        "duration_ns": 1000 * (end_us - start_us),
        "device_type": DeviceType.CPU,
        "device_resource_id": threading.get_native_id() + thread - MAIN,
        "start_thread_id": thread,
        "is_user_annotation": False,
        "scope": 0,
        "sequence_nr": -1,
        "correlation_id": 0,
    }
    return SimpleNamespace(**{name: lambda value=value: value for name, value in fields.items()})


def measured(ops, *events, end_us=10_000):
    profile = profiler.Profiler(cuda=False).stop()
    profile._profile.kineto_results = SimpleNamespace(events=lambda: [kineto_event(*each) for each in events])
    return measure(list(map(entry, ops)), ProfiledStep(profile.events(), 0, end_us))


def test_the_wait_of_a_printed_tensor_goes_to_its_sync():
    found = measured(
        ["aten::mm", calls.SYNCHRONIZE_STREAM, "aten::relu"],
        ("aten::mm", 0, 10),
        ("aten::masked_select", 100, 8200),
        ("cudaMemcpyAsync", 110, 8110),
        ("cudaStreamSynchronize", 8120, 8130),
        ("aten::relu", 9000, 9010),
    )
    assert found.duration_us[:3].tolist() == [10, 8010, 10]
    assert found.gap_us.tolist() == [0, 0, 980, 990]
    assert (found.unseen, found.matched_share) == ([], 1)


def test_a_wait_with_no_op_is_not_host_work_and_its_operator_is_listed():
    found = measured(
        ["aten::mm", "aten::relu"],
        ("aten::mm", 0, 10),
        ("aten::_local_scalar_dense", 100, 8200),
        ("cudaStreamSynchronize", 110, 8110),
        ("aten::relu", 9000, 9010),
    )
    assert found.gap_us.tolist() == [0, 990, 990]
    assert [work.name for work in found.unseen] == ["aten::_local_scalar_dense"]


def test_a_wait_counts_once_and_only_where_the_host_blocks():
    found = measured(
        [
            "aten::mm",
            calls.STREAM_WAIT_EVENT,
            calls.SYNCHRONIZE_EVENT,
            calls.SYNCHRONIZE_DEVICE,
            "aten::relu",
        ],
        ("aten::mm", 0, 10),
        ("cudaEventSynchronize", 6000, 8000),
        ("aten::relu", 9000, 9010),
    )
    assert np.nan_to_num(found.duration_us[1:4]).tolist() == [0, 2000, 0]
    assert found.gap_us[4] == 6990


@pytest.mark.parametrize(
    "wait", [("cudaStreamSynchronize", 2000, 8000, OTHER), ("cudaStreamSynchronize", 5, 995, MAIN)]
)
def test_waits_of_other_threads_and_inside_ops_leave_the_gaps_alone(wait):
    found = measured(["aten::mm", "aten::relu"], ("aten::mm", 0, 1000), wait, ("aten::relu", 9000, 9010))
    assert found.gap_us.tolist() == [0, 8000, 990]


@pytest.mark.parametrize("wrapper", ["_c10d_functional::all_reduce", "Redistribute"])
def test_the_main_thread_is_kept_when_backward_has_its_own(wrapper):
    found = measured(
        ["aten::mm", "c10d::allreduce_", "aten::relu"],
        ("aten::mm", 0, 10),
        (wrapper, 20, 60),
        ("c10d::allreduce_", 30, 50),
        ("aten::copy_", 100, 400, OTHER),
        ("autograd::engine::evaluate_function: MmBackward0", 500, 600, AUTOGRAD),
        ("aten::relu", 510, 520, AUTOGRAD),
    )
    assert found.duration_us[:3].tolist() == [10, 20, 10]
    assert (found.unseen, found.matched_share) == ([], 1)


def test_a_real_profile_names_the_thread_that_started_it():
    found = []

    def profile():
        running = profiler.Profiler(cuda=False)
        torch.ones(2)
        found.append(running.stop().events().since(0))

    profile()
    thread = threading.Thread(target=profile)
    thread.start()
    thread.join()
    assert [{event.thread for event in each.host} for each in found] == [{each.main_thread} for each in found]
    assert found[0].main_thread != found[1].main_thread
