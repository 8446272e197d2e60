from itertools import groupby

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torchtwin
from tests.support import op_counts, program_of, recorded, replayed_whole, trainer
from torchtwin.twin import Phase, file, lifetimes


def small_training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.5), nn.Linear(16, 2))
    return model, trainer(model, lambda m: m(torch.randn(4, 8)).sum(), torch.optim.Adam(model.parameters()))


def test_recording_changes_no_result(tmp_path):
    watched, step = small_training()
    recorded(tmp_path, step, marked=False)
    plain, step = small_training()
    for _ in range(7):
        step()
    assert all(map(torch.equal, watched.parameters(), plain.parameters()))


def test_ops_know_their_module_phase_and_line(tmp_path):
    program = program_of(recorded(tmp_path, small_training()[1], marked=False))

    def modules(op):
        return [scope.name for scope in program.scope_chain(op.scope) if scope.kind == "module"]

    products = [(op.phase, modules(op)[-1]) for op in program if op.call.name in ("aten::addmm", "aten::mm")]
    assert products == [
        (Phase.FORWARD, "Sequential.0"),
        (Phase.FORWARD, "Sequential.2"),
        (Phase.BACKWARD, "Sequential.2"),
        (Phase.BACKWARD, "Sequential.2"),
        (Phase.BACKWARD, "Sequential.0"),
    ]
    assert {op.phase for op in program if op.call.name == "aten::addcdiv_"} == {Phase.OPTIMIZER}
    source = program.sources[next(op for op in program if op.call.name == "aten::randn").source]
    assert __file__.endswith(f"/{source.file}")
    assert source.line == small_training.__code__.co_firstlineno + 3
    assert set(lifetimes(program).role) == {None, "parameter", "gradient", "optimizer_state"}


def test_show_counts_flops_as_pytorch_does(tmp_path):
    _, step = small_training()
    with FlopCounterMode(display=False) as counter:
        step()
    result = torchtwin.show(recorded(tmp_path, step))
    assert result.flops == counter.get_total_flops() == result.by_module[0].flops
    assert result.step_ms > 0 and result.host_ms > 0
    assert sum(result.memory_bytes_by_role.values()) == result.peak_memory_bytes


def test_a_block_with_no_steps_is_one(tmp_path):
    with torchtwin.record(tmp_path / "job.twin") as recording:
        torch.ones(3, 3) @ torch.ones(3, 3)
    assert (recording.result.ops, recording.result.flops, recording.result.step_ms) == (3, 54, None)
    assert any("unknown" in warning for warning in recording.result.warnings)


def test_a_block_that_raises_leaves_nothing_behind(tmp_path):
    call = nn.Module.__call__
    with pytest.raises(ZeroDivisionError), torchtwin.record(tmp_path / "job.twin"):
        torch.ones(1).item() / 0
    assert not list(tmp_path.iterdir())
    assert torch._C._len_torch_dispatch_stack() == 0 and nn.Module.__call__ is call


def test_too_few_steps_say_so(tmp_path):
    with pytest.raises(torchtwin.TorchtwinError, match="3 whole steps, but 6 are needed"):
        recorded(tmp_path, small_training()[1], times=3, skip=5, marked=False)


def test_several_steps_say_when_their_shapes_vary(tmp_path):
    sizes, model = iter(range(1, 99)), nn.Linear(4, 4)
    step = trainer(model, lambda m: m(torch.ones(next(sizes), 4)).sum(), torch.optim.SGD(model.parameters()))
    path = recorded(tmp_path, step, steps=3, times=10, marked=False)
    twin = file.load(path)
    assert [step.program[0].call.args[0] for step in twin.ranks[0].steps] == [(3, 4), (4, 4), (5, 4)]
    assert any("Shapes vary" in note for note in twin.notes)
    assert not file.load(recorded(tmp_path, small_training()[1], steps=3, times=12, name="same.twin")).notes
    with pytest.raises(torchtwin.TorchtwinError, match="no step 4"):
        torchtwin.replay(path, step=4)


def test_steps_that_begin_inside_inference_mode(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))

    def step():
        with torch.inference_mode():
            scores = model(torch.ones(2, 4))
        scores.argmax()

    counts = op_counts(recorded(tmp_path, step, times=9, marked=False))
    assert counts == dict.fromkeys(
        ["aten::t", "aten::addmm", "aten::native_layer_norm", "aten::argmax", "aten::ones"], 1
    )


def test_the_record_has_the_path_that_an_unwatched_step_takes(tmp_path):
    table, weight = nn.Embedding(9, 4, sparse=True), nn.Parameter(torch.ones(2, 4))
    optimizer = torch.optim.SGD([table.weight, weight])

    def loss(_):
        hidden = table(torch.tensor([1, 2])) * weight
        return (hidden.sin() * hidden.cos()).sum()

    path = recorded(tmp_path, trainer(table, loss, optimizer))
    backward = [op.call.name for op in program_of(path) if op.phase == Phase.BACKWARD]
    assert "aten::add_" in backward and "aten::add" not in backward and "aten::clone" not in backward
    replayed_whole(path)


def test_work_that_bypasses_the_dispatcher_counts_against_coverage(tmp_path):
    class NumpySort(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            values = x.numpy().copy()
            values.sort(kind="stable")
            return torch.from_numpy(values)

    data = torch.randn(200_000)
    result = torchtwin.replay(recorded(tmp_path, lambda: NumpySort.apply(data).sum()), iterations=1)
    assert [note.op for note in result.skipped] == ["NumpySort"]
    assert result.time_coverage < 0.5


def test_a_script_keeps_its_own_profiler(tmp_path):
    _, step = small_training()
    with torchtwin.record(tmp_path / "job.twin") as recording:
        for _ in range(5):
            step()
        with torch.profiler.profile() as own:
            step(), step()
    assert sum(event.name == "aten::addmm" for event in own.events()) == 4
    assert any("its own profiler" in warning for warning in recording.result.warnings)


def test_values_stay_out_of_the_twin(tmp_path):
    secret, ids = torch.full((4,), 0.8765432), torch.tensor([31337, 31337])
    table = torch.zeros(40000, 4)
    text = repr(list(program_of(recorded(tmp_path, lambda: (table[ids] + secret).max().item()))))
    assert "8765" not in text and "31337" not in text


def test_clipping_counts_as_the_optimizers_work(tmp_path):
    model = nn.Linear(8, 2)
    optimizer = torch.optim.SGD(model.parameters())

    def step():
        optimizer.zero_grad()
        for _ in range(2):
            model(torch.randn(4, 8)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    phases = [phase.name for phase, _ in groupby(op.phase for op in program_of(recorded(tmp_path, step)))]
    assert phases == ["FORWARD", "BACKWARD", "FORWARD", "BACKWARD", "OPTIMIZER"]
