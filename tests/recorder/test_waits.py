"""Streams, events and waits that no dispatch mode sees. The fake device stands for the GPU."""

import pytest
import torch

from torchtwin.fake_cuda.device import FakeDevice
from torchtwin.recorder.fake.operators import FakeRecorder
from torchtwin.replayer.probes.memory import PeakMeter, live_tensor_bytes
from torchtwin.replayer.runtime.clock import StepClock

EVERYWHERE = pytest.mark.parametrize("fake", [True, pytest.param(False, marks=pytest.mark.gpu)])


@pytest.fixture
def gpu(fake):
    if fake:
        with FakeDevice(real_values=True):
            yield
    else:
        torch.cuda.init()
        yield


def entries_of(step):
    recorder = FakeRecorder()
    try:
        step()
    finally:
        recorder.stop()
    return recorder.writer.tapes[0].entries


def names_and_streams(entries):
    return [(entry.call.base_name, entry.place.stream) for entry in entries]


@EVERYWHERE
@pytest.mark.parametrize("generic", [False, True])
def test_each_stream_call_is_recorded_once(gpu, generic):
    classes, functions = (torch, torch.accelerator) if generic else (torch.cuda, torch.cuda)
    side, main, event = classes.Stream(), functions.current_stream(), classes.Event()

    def step():
        side.wait_stream(main)
        event.record(side)
        event.wait()
        event.synchronize()
        main.wait_event(side.record_event())
        side.synchronize()
        functions.synchronize()

    entries = entries_of(step)
    assert names_and_streams(entries) == [
        *(("record_event", 0), ("stream_wait_event", 1)),
        *(("record_event", 1), ("stream_wait_event", 0), ("synchronize_event", 0)),
        *(("record_event", 1), ("stream_wait_event", 0)),
        *(("synchronize_stream", 1), ("synchronize_device", 0)),
    ]
    for record, wait in ((0, 1), (2, 3), (2, 4), (5, 6)):
        assert entries[wait].inputs == entries[record].outputs


@EVERYWHERE
def test_the_events_that_time_a_step_are_not_in_it(gpu):
    clock = StepClock(True)
    assert entries_of(lambda: clock.elapsed_ms(clock.mark(), clock.mark())) == []


def test_the_generic_classes_are_watched_and_put_back():
    before = [dict(vars(kind)) for kind in (torch.Stream, torch.Event)]
    host, device = torch.Stream("cpu"), torch.Stream("meta")

    def step():
        for _ in range(100):  # enough for the interpreter to cache the method
            host.synchronize()
        device.synchronize()

    step()
    assert [entry.call.name for entry in entries_of(step)] == ["cuda::synchronize_stream"]
    step()
    assert [dict(vars(kind)) for kind in (torch.Stream, torch.Event)] == before


@EVERYWHERE
def test_a_tensor_made_from_data_is_a_blocking_upload(gpu, fake):
    made = torch.tensor([1, 2], device="cuda")

    def step():
        # On a GPU, that operator is all that a mode sees of `torch.tensor`.
        new = torch.ops.aten.lift_fresh(made) if fake else torch.tensor([1, 2], device="cuda")
        results.append(new + 1)

    results = []
    upload, add = entries_of(step)
    assert upload.call.name == "aten::_to_copy" and True not in upload.call.args
    assert [spec.device for spec in upload.call.input_tensors + upload.call.output_tensors] == ["cpu", "cuda"]
    assert add.inputs == upload.outputs
    assert results[0].tolist() == [2, 3]


@EVERYWHERE
def test_printing_a_tensor_waits_for_its_stream(gpu):
    on_gpu, on_host = torch.tensor(1, device="cuda"), torch.tensor(1)
    texts = []
    # `repr` comes to this function. The fake device's own downloads the tensor first.
    entries = entries_of(lambda: texts.extend(map(torch._tensor_str._str, (on_gpu, on_host))))
    assert names_and_streams(entries) == [("synchronize_stream", 0)]
    assert texts == ["tensor(1, device='cuda:0')", "tensor(1)"]


def test_peak_memory_is_of_the_named_gpu_and_without_workspaces(monkeypatch):
    used = {"cuda:1": {"tensors": 1000, "workspaces": 64}}
    answers = {
        "synchronize": used.__getitem__,
        "reset_peak_memory_stats": used.__getitem__,
        "memory_allocated": lambda device: sum(used[device].values()),
        "max_memory_allocated": lambda device: 500 + sum(used[device].values()),
    }
    with FakeDevice(count=2), monkeypatch.context() as patch:
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, answer)
        patch.setattr(
            torch._C, "_cuda_clearCublasWorkspaces", lambda: used["cuda:1"].update(workspaces=0), False
        )
        assert live_tensor_bytes("cuda:1") == 1000
        meter = PeakMeter("cuda:1")
        used["cuda:1"]["workspaces"] = 32
        meter.begin()
        assert meter.finish()[0] == 1500


@pytest.mark.gpu
def test_a_backward_thread_adds_nothing_to_peak_memory():
    weight = torch.ones(256, 256, device="cuda", requires_grad=True)
    others, meter = live_tensor_bytes("cuda"), PeakMeter("cuda")
    (weight @ weight).sum().backward()
    meter.begin()
    (weight @ weight).sum().backward()
    assert 0 < meter.finish()[0] - others < 8 * weight.nbytes
