"""Batches take their time on any GPU. The scripts sleep, so a busy machine can only lengthen what is measured."""

import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import torchtwin
from torchtwin.recorder.loading import Intake, periodic_stalls
from torchtwin.twin import HostTimes, Loading, Phase, file

SCRIPT = """
import time
import torch
from torch.utils.data import DataLoader

class Batches:
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        time.sleep(0.04)
        return torch.ones(8, 8)

model = torch.nn.Linear(8, 1).cuda()
optimizer = torch.optim.SGD(model.parameters())
for step, batch in zip(range(12), DataLoader(Batches(), None, num_workers=4, pin_memory=True)):
    rows = [time.sleep(0.001) or row.cuda() for row in batch]
    time.sleep(0.012)
    model(torch.stack(rows)).sum().backward()
    optimizer.step()
"""


class Batches:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(8, 8)


def produce(line):
    for batch in map(Batches().__getitem__, range(8)):
        line.put(batch.numpy())


def answer(requests, answers):
    for index in iter(requests.get, None):
        answers.put(Batches()[index])


def recorded(path, batches, pause_s=0.0):
    model = torch.nn.Linear(8, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with torchtwin.record(path, skip=1):
        for batch in batches():
            time.sleep(pause_s)
            model(torch.as_tensor(batch)).sum().backward()
            optimizer.step()
    return torchtwin.estimate(path, "h100-sxm")


def test_a_fake_capture_keeps_the_scripts_own_work_and_its_workers(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    torchtwin.capture([sys.executable, tmp_path / "train.py"], tmp_path / "job.twin", fake=True)
    for where in ({"target": "h100-sxm"}, {"target": "h100-sxm", "host_us": 0}, {"cluster": "dgx-h100"}):
        result = torchtwin.estimate(tmp_path / "job.twin", **where)
        assert result.loading.workers == 4 and 5 < result.loading.workers_ms < 35
        assert 16 < result.loading.own_ms <= result.step_ms
        assert result.loading.ready_step_ms < 1 and result.kernel_ms < 0.1


def test_a_loader_without_workers_is_part_of_the_hosts_time(tmp_path):
    result = recorded(tmp_path / "job.twin", lambda: DataLoader(Batches(), None))
    assert 15 < result.loading.own_ms <= result.host_ms and result.loading.workers == 0


@pytest.mark.parametrize("start", ["thread", "fork", "spawn"])
def test_a_producer_is_timed_though_the_recorded_step_never_waits_for_it(tmp_path, start):
    def batches():
        context = None if start == "thread" else torch.multiprocessing.get_context(start)
        line = context.Queue(2) if context else queue.Queue(2)
        worker = (context.Process if context else threading.Thread)(target=produce, args=(line,))
        worker.start()
        yield from (line.get() for _ in range(8))
        worker.join()

    result = recorded(tmp_path / "job.twin", batches, pause_s=0.03)
    assert result.loading.workers == 1 and 8 < result.loading.workers_ms < 48


def test_a_pool_that_runs_ahead_is_timed(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        result = recorded(
            tmp_path / "job.twin", lambda: pool.map(Batches().__getitem__, range(8)), pause_s=0.03
        )
    assert result.loading.workers == 1 and 8 < result.loading.workers_ms < 48


def test_work_of_every_few_steps_is_averaged_and_what_came_once_is_not():
    shards = [Intake(loader_s=0.001 + 0.4 * (step % 8 == 0)) for step in range(64)]
    assert periodic_stalls(shards) == ((0, pytest.approx(50_000)),)
    assert periodic_stalls(shards[:14]) == ()


def test_the_wait_for_a_worker_that_answers_requests_stays_in_the_step(tmp_path):
    def batches():
        requests, answers = queue.Queue(), queue.Queue()
        threading.Thread(target=answer, args=(requests, answers)).start()
        for index in range(8):
            requests.put(index)
            yield answers.get()
        requests.put(None)

    assert recorded(tmp_path / "job.twin", batches, pause_s=0.02).step_ms > 30


@pytest.fixture(scope="module")
def twin(tmp_path_factory):
    """Two layers on activations of 4 MiB."""
    path, inputs = tmp_path_factory.mktemp("wide") / "job.twin", torch.ones(4096, 4)
    model = torch.nn.Sequential(torch.nn.Linear(4, 256), torch.nn.ReLU(), torch.nn.Linear(256, 4))
    with torchtwin.record(path):
        model(inputs).sum().backward()
    return file.load(path)


def estimate_with(twin, path, gaps, durations_us=10.0, loading=None):
    host = HostTimes(np.zeros(len(gaps)), np.full(len(gaps), durations_us), np.array(gaps, float))
    file.save(twin.map_steps(lambda step: replace(step, host=host, loading=loading)), path, force=True)
    return torchtwin.estimate(path, "h100-sxm")


def test_the_wait_for_workers_gives_way_to_their_own_pace(twin, tmp_path):
    gaps = [40_000] + [0] * (len(twin.rank().typical_step.program) - 1)
    result = estimate_with(twin, tmp_path / "job.twin", gaps, loading=Loading(10_000, 8, waited_us=40_000))
    assert (result.step_ms, result.bound) == (10, "host")
    assert result.host_ms < 1 and result.loading.ready_step_ms < 1


def test_cold_caches_and_freed_pages_are_not_the_scripts_work_but_a_long_pause_is(twin, tmp_path):
    program, path = twin.rank().typical_step.program, tmp_path / "job.twin"
    after_relu = [op.call.name for op in program].index("aten::threshold_backward") + 1
    gaps = np.full(len(program), 400.0)
    gaps[after_relu] = 3000
    assert program[after_relu].phase == Phase.BACKWARD
    assert estimate_with(twin, path, gaps, durations_us=50_000).host_ms < 0.3
    gaps[0] = 30_000
    paused = estimate_with(twin, path, gaps, durations_us=50_000, loading=Loading())
    assert paused.loading.own_ms == pytest.approx(30, rel=0.01)


def test_compiling_again_for_a_new_shape_is_no_loading(tmp_path):
    (tmp_path / "job.py").write_text(
        """
import time, torch
def slowly(graph, inputs):
    time.sleep(0.2)
    return graph
model = torch.nn.Linear(8, 1).cuda()
optimizer, compiled = torch.optim.SGD(model.parameters()), torch.compile(model, backend=slowly, dynamic=False)
for step in range(8):
    compiled(torch.ones(step + 2, 8).cuda()).sum().backward()
    optimizer.step()
"""
    )
    torchtwin.capture([sys.executable, str(tmp_path / "job.py")], tmp_path / "a.twin", fake=True)
    loading = file.load(tmp_path / "a.twin").rank().typical_step.loading
    assert sum(stall_us for _, stall_us in loading.stalls) < 100_000
