import copy
import pickle

import pytest
import torch
from torch import nn

from torchtwin.agent.steps import StepFinder


class Log(list):
    """Boundaries, among whatever the test appends."""

    def boundary(self, step):
        self.append(step.completed)

    def restart(self, change):
        self.append(change)


@pytest.fixture
def find():
    finders = []

    def start(**options):
        log = Log()
        finders.append(StepFinder(log, **options))
        log.finder = finders[-1]
        return log

    yield start
    for finder in finders:
        finder.close()


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1)


def backward(module):
    module(torch.ones(2)).sum().backward()


def test_accumulated_batches_are_one_step(find):
    log, model = find(), nn.Linear(2, 2)
    optimizer = sgd(model)
    for batch in range(6):
        backward(model)
        log.append("batch")
        if batch % 3 == 2:
            optimizer.step()
    assert log == [0, *["batch"] * 3, 1, *["batch"] * 3, 2]


def test_a_step_ends_when_every_optimizer_has_stepped(find):
    log = find()
    critic, generator = sgd(nn.Linear(2, 2)), sgd(nn.Linear(2, 2))
    for _ in range(2):
        for _ in range(5):
            critic.step()
        log.append("generator")
        generator.step()
    assert log == ["generator", 1, "generator", 2]


def test_optimizers_that_never_step_are_not_awaited_for_ever(find):
    log, model = find(), nn.Linear(2, 2)
    replaced, optimizer, unused = sgd(model), sgd(model), sgd(nn.Linear(2, 2))
    for _ in range(10):
        optimizer.step()
    assert log == [2, 3, 4]
    assert {replaced, unused} < set(log.finder.optimizers)


def test_an_update_that_the_scaler_skips_does_not_count(find):
    log, model = find(), nn.Linear(2, 2)
    optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu")
    for factor in (1, float("inf"), 1):
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(2)).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert log == [0, 1, 1, 2]


def test_optimizers_inside_the_backward_pass_end_the_step_after_it(find):
    log, model = find(), nn.Linear(2, 2)
    optimizers = {parameter: torch.optim.SGD([parameter], lr=0.1) for parameter in model.parameters()}

    def step_now(parameter):
        optimizers[parameter].step()
        log.append("hook")

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(step_now)
    backward(model)
    assert log == [0, "hook", "hook", 1]


def test_without_an_optimizer_the_repeated_model_is_the_step(find):
    log, encoder, decoder, loss = find(), nn.Linear(2, 2), nn.Bilinear(2, 2, 2), nn.MSELoss()
    x = encoder(encoder(torch.ones(2)))
    for _ in range(5):
        loss(x, x), loss(x, x), decoder(x, x)
    assert (log, log.finder.census().rule) == ([2, 3, 4], "a call of Bilinear")


def test_evaluation_before_training_is_forgotten(find):
    log, model = find(), nn.Linear(2, 2)
    for _ in range(4):
        model(torch.ones(2))
    sgd(model).step()
    assert log == [2, 3, "training", 1]


@pytest.mark.parametrize("name", ["Tanh", "inner.1", "ModuleDict.inner.1"])
def test_step_on_names_a_class_or_a_path(find, name):
    model = nn.ModuleDict({"inner": nn.Sequential(nn.Linear(2, 2), nn.Tanh())})
    model.forward = model["inner"].forward
    log, optimizer = find(step_on=name), sgd(model)
    for _ in range(3):
        model(torch.ones(2))
    optimizer.step()
    assert log == [0, 1, 2]


def test_inner_modules_run_unwatched_after_the_first_steps(find):
    call, log, model = nn.Module.__call__, find(), nn.Sequential(nn.Linear(2, 2))
    optimizer = sgd(model)
    for _ in range(6):
        backward(model)
        optimizer.step()
    assert nn.Module.__call__ is call and model[0]._compiled_call_impl is None
    assert log.finder.last.shapes == ((2,),) and b"torchtwin" not in pickle.dumps(model)


def test_a_watched_model_can_still_be_saved_and_copied(find):
    log, model = find(), nn.Linear(2, 2)
    for _ in range(3):
        model(torch.ones(2))
    assert b"torchtwin" not in pickle.dumps(model)
    copy.deepcopy(model)(torch.ones(2))
    assert log == [2]
