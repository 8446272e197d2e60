"""Which step is recorded, in jobs whose steps are not all alike."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

import torchtwin
from tests.support import TRAINING, script, torchrun
from torchtwin.recorder import observations, session
from torchtwin.twin import file

ROW = 2 * 8 * 8
"""The FLOPs of one row through one layer. Its weight's gradient takes as many, and so does its input's."""


def layers(count=1):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(count)))


def update(model, optimizer, rows=4):
    optimizer.zero_grad()
    model(torch.randn(rows, 8) if isinstance(rows, int) else rows).sum().backward()
    optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-4)


@pytest.fixture
def record(tmp_path):
    def run(job, **options):
        with torchtwin.record(tmp_path / "job.twin", force=True, **options) as recording:
            job()
        return recording.result

    return run


@pytest.mark.parametrize(("every", "first"), [(2, False), (2, True), (3, True), (7, False)])
@pytest.mark.parametrize("way", ["no_grad", "eval", "copy"])
def test_evaluation_is_left_out(record, every, first, way):
    def job():
        model = layers()
        optimizer, judged = sgd(model), layers(2) if way == "copy" else model
        for step in range(int(not first), 40):
            if step % every == 0:
                with torch.set_grad_enabled(way == "eval"):
                    judged.train(way != "eval")
                    sum(judged(torch.randn(50, 8)).square().mean().item() for _ in range(5))
                    judged.train()
            update(model, optimizer)

    result = record(job)
    assert result.flops == 4 * 2 * ROW
    assert result.step_rule == "an optimizer step" and "evaluation" in result.step_choice


@pytest.mark.parametrize("feeds", [False, True], ids=["validation", "a teacher that starts late"])
def test_what_follows_every_update_is_left_out_unless_it_feeds_the_next(record, feeds):
    def job():
        model, rows = layers(), torch.ones(4, 8)
        optimizer = sgd(model)
        for _ in range(20):
            update(model, optimizer, rows)
            with torch.no_grad():
                results = model(torch.ones(50, 8))
            rows = results[:4] if feeds else rows

    result = record(job)
    assert result.flops == (4 * 2 + 50 * feeds) * ROW
    assert ("also runs without gradients" if feeds else "left out: evaluation") in result.step_choice


def test_a_teacher_that_runs_in_every_step_is_part_of_it(record):
    def job():
        teacher, student = layers(3), layers()
        optimizer = sgd(student)
        for _ in range(6):
            with torch.no_grad():
                rows = teacher(torch.randn(4, 8))
            update(student, optimizer, rows)

    result = record(job)
    assert result.flops == 4 * (3 + 2) * ROW and "No other kind" in result.step_choice


@pytest.mark.parametrize("through", ["tensors", "numpy"])
def test_a_rollout_is_recorded_with_its_updates(record, through):
    def job():
        policy = layers()
        optimizer, states = sgd(policy), torch.zeros(10, 8)
        for _ in range(8):
            with torch.no_grad():
                for index in range(10):
                    action = policy(torch.ones(1, 8))
                    if through == "numpy":
                        action = torch.tensor(np.tanh(torch.distributions.Normal(action, 1).sample().numpy()))
                    states[index] = action[0]
            for rows in states.split(2):
                update(policy, optimizer, rows)

    result = record(job)
    assert (result.flops, result.step_rule) == (10 * 3 * ROW, "a rollout and its 5 optimizer steps")
    assert "No other kind" in result.step_choice and result.step_choice in result.warnings


@pytest.mark.parametrize("ratio", [1, 5, 12, 40])
def test_a_round_holds_all_of_a_critics_steps_and_the_generators(record, ratio):
    def job():
        critic, generator = layers(), layers(2)
        one, other = sgd(critic), sgd(generator)
        for _ in range(9):
            for _ in range(ratio):
                with torch.no_grad():
                    made = generator(torch.randn(4, 8))
                update(critic, one, made)
            update(generator, other)

    assert record(job).flops == 4 * (ratio * 4 + 5) * ROW


def test_a_regulariser_that_comes_every_few_steps_makes_a_cycle(record):
    def job():
        model = layers()
        optimizer = sgd(model)
        for step in range(50):
            if step % 4 == 3:
                model(torch.randn(1, 8)).sum().backward()
            update(model, optimizer)

    result = record(job)
    assert (result.flops, result.step_rule) == ((16 + 1) * 2 * ROW, "a cycle of 4 optimizer steps")


def test_an_epochs_short_last_step_is_passed_over(record):
    def job():
        model = layers()
        optimizer = sgd(model)
        for batches in [(4, 4, 4), (4, 4, 4), (4,), (4, 4, 4), (4, 4, 1)] * 5:
            for rows in batches:
                model(torch.randn(rows, 8)).sum().backward()
            optimizer.step()

    result = record(job)
    assert result.flops == 12 * 2 * ROW and "with 3 backward passes" in result.step_choice


@pytest.mark.parametrize(
    ("frozen", "steps", "options", "layer_passes"),
    [(10, 40, {}, 8), (150, 400, {}, 8), (50, 62, {}, 4), (10, 40, {"skip": 4}, 4)],
    ids=["thaws", "thaws late", "mostly frozen", "as told"],
)
def test_the_kind_that_lasts_is_recorded(record, frozen, steps, options, layer_passes):
    def job():
        model = layers(3)
        optimizer = sgd(model)
        for step in range(steps):
            model[:2].requires_grad_(step >= frozen)
            update(model, optimizer)

    assert record(job, **options).flops == 4 * layer_passes * ROW


def test_inputs_that_grow_for_good_are_a_new_phase(record):
    def job():
        model = layers()
        optimizer = sgd(model)
        for step in range(80):
            update(model, optimizer, 2 if step < 12 else 6)

    assert record(job).flops == 6 * 2 * ROW


@pytest.mark.parametrize(
    ("tokens", "requests", "rows", "words"),
    [(200, 1, 1, "left out: prefill"), (6, 12, 20 + 5, "a cycle of 6 calls")],
)
def test_generation_is_a_token_or_else_a_whole_short_request(record, tokens, requests, rows, words):
    def job():
        model = layers()
        with torch.inference_mode():
            for token in list(range(tokens)) * requests:
                model(torch.ones(1, 1 if token else 20, 8))

    result = record(job)
    assert result.flops == rows * ROW and words in result.step_choice


def test_a_model_that_takes_over_from_another_is_the_step(record):
    def job():
        first, second = layers(), layers(3)
        for _ in range(10):
            first(torch.ones(1, 8))
        with torch.no_grad():
            for _ in range(80):
                second(torch.ones(1, 8))

    assert record(job).flops == 3 * ROW


def test_updates_by_hand_are_told_from_evaluation(record):
    def job():
        model = layers()
        for step in range(60):
            model(torch.ones(4, 8)).sum().backward()
            with torch.no_grad():
                model[0].weight -= model[0].weight.grad
                for _ in range(30 * (step % 10 == 9)):
                    model(torch.ones(50, 8))

    result = record(job)
    assert result.flops == 4 * 2 * ROW and "evaluation" in result.step_choice


def test_validation_that_samples_is_no_rollout(record):
    def job():
        model = layers()
        optimizer = sgd(model)
        for step in range(60):
            with torch.no_grad():
                for _ in range(8 * (step % 10 == 0)):
                    torch.distributions.Normal(model.eval()(torch.ones(50, 8)), 1).rsample()
            update(model.train(), optimizer)

    assert record(job).flops == 4 * 2 * ROW


def test_a_cycle_that_is_found_too_late_is_not_claimed(record):
    def job():
        model = layers()
        other = layers(2)
        often, seldom = sgd(model), sgd(other)
        for step in range(1, 900):
            update(model, often)
            if step % 400 == 0:
                update(other, seldom)

    result = record(job)
    assert (result.flops, result.step_rule) == (4 * 2 * ROW, "an optimizer step")
    assert any("Later, a step was a round of all" in warning for warning in result.warnings)


def test_a_second_optimizer_that_joins_late_is_recorded_and_timed(record):
    def job():
        one, other = layers(), layers(2)
        first, second = sgd(one), sgd(other)
        for step in range(250):
            update(one, first)
            if step >= 150:
                update(other, second)
            if step % 20 == 11:
                with torch.no_grad():
                    one(torch.ones(50, 8))

    result = record(job)
    assert result.flops == 4 * (2 + 5) * ROW and result.step_ms


@pytest.fixture
def clock(monkeypatch):
    """Steps take what the test says, so that nothing here depends on the machine."""
    now = [0.0]
    monkeypatch.setattr(observations.StepClock, "mark", lambda *_: now[0])
    monkeypatch.setattr(observations.Observation, "wall_s", property(lambda each: each.step_ms / 1000))
    monkeypatch.setattr(observations.host, "unit_us", lambda: 0.3)
    return now


@pytest.mark.parametrize("slowness", [1, 1000])
def test_a_slow_start_is_not_timed_and_the_choice_is_the_same_on_any_machine(record, clock, slowness):
    def job():
        model = layers(2)
        optimizer = sgd(model)
        for step in range(150):
            model[0].requires_grad_(step >= 20)
            clock[0] += slowness * (0.2 if step < 60 else 0.01)
            update(model, optimizer)

    result = record(job)
    assert result.step_ms == pytest.approx(10 * slowness)
    assert result.step_choice.startswith("Recorded step 27 ") and "a slow start" in result.step_choice


def test_smaller_batches_are_no_slow_start(record, clock):
    def job():
        model = layers()
        optimizer = sgd(model)
        for rows in range(90, 0, -1):
            clock[0] += rows / 1000
            update(model, optimizer, rows)

    assert "slow start" not in record(job).step_choice


def test_training_in_another_module_is_awaited(tmp_path):
    script(tmp_path, TRAINING, "def go():\n    while True: train_step()", name="library.py")
    source = """
    import torch, library
    with torch.no_grad():
        [library.model(torch.ones(8)) for _ in range(300)]
    library.go()
    """
    assert torchtwin.capture(script(tmp_path, source), tmp_path / "job.twin").step_rule == "an optimizer step"


def test_on_a_gpu_steps_are_timed_before_the_profiler_and_on_the_scripts_own_gpu(record, monkeypatch):
    asked, profiled, counter = set(), [], itertools.count()

    class Event:
        def __init__(self, **_):
            self.record = self.synchronize = lambda *_: None
            self.at = next(counter)

        def elapsed_time(self, later):
            return 9.0 if profiled and later.at > profiled[0] else 1.0

    def profiler(*, cuda, real=session.profiler.Profiler):
        profiled.extend([next(counter)] * cuda)
        return real(cuda=False)

    properties = type("Properties", (), {"name": "second", "total_memory": 1})
    monkeypatch.setattr(session, "gpu_in_use", lambda: 1)
    monkeypatch.setattr(session, "_SLOW_START", float("inf"))  # or noise could have the steps timed again
    monkeypatch.setattr(session.Session, "cupti_is_attached", False)
    monkeypatch.setattr(session.profiler, "Profiler", profiler)
    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr("torchtwin.recorder.operators.watch_streams", lambda _: [])
    for name, answer in [
        ("current_stream", None),
        ("reset_peak_memory_stats", None),
        ("max_memory_allocated", 7),
        ("get_device_properties", properties),
    ]:
        monkeypatch.setattr(torch.cuda, name, lambda gpu, answer=answer: asked.add(gpu) or answer)
    model = layers()
    optimizer = sgd(model)
    result = record(lambda: [update(model, optimizer) for _ in range(30)])
    assert profiled and (result.step_ms, result.recorded_peak_memory_bytes, asked) == (1.0, 7, {1})


def test_a_gpu_that_holds_nothing_is_not_in_use(monkeypatch):
    reserved = [0, 0]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "memory_reserved", reserved.__getitem__)
    assert session.gpu_in_use() is None
    reserved[1] = 2**21
    assert session.gpu_in_use() == 1


def test_a_long_evaluation_is_sat_out_however_slow_it_is(tmp_path):
    loop = """
    import time
    real, time.monotonic = time.monotonic, lambda: 1e6 * real()
    with torch.no_grad():
        [model(torch.ones(64, 8)) for _ in range(400)]
    while True:
        train_step()
    """
    result = torchtwin.capture(script(tmp_path, TRAINING, loop), tmp_path / "job.twin")
    assert result.step_rule == "an optimizer step" and "400 calls of Sequential" in result.step_choice


def test_ranks_of_which_one_evaluates_are_captured_and_verified(tmp_path):
    loop = """
    torch.distributed.init_process_group("gloo")
    plain, model = model, nn.parallel.DistributedDataParallel(model)
    for step in range(10**6):
        train_step()
        if step % 2 and torch.distributed.get_rank() == 0:
            with torch.no_grad():
                plain(torch.ones(64, 8))
    """
    command = torchrun(2, script(tmp_path, TRAINING, loop))
    assert torchtwin.capture(command, tmp_path / "job.twin").ranks == 2
    assert len({len(rank.typical_step.program) for rank in file.load(tmp_path / "job.twin").ranks}) == 1
    assert "evaluation" in torchtwin.verify(command, seconds=0).step_choice


def test_a_script_that_fails_after_its_step_was_measured_still_gives_a_twin(tmp_path):
    command = script(tmp_path, TRAINING, "[train_step() for _ in range(90)]\nraise ValueError('late')")
    result = torchtwin.capture(command, tmp_path / "job.twin")
    assert result.step_ms and "failed with exit status 1" in result.warnings[0]
