"""Traces that the installed PyTorch writes, against what really ran."""

import pickle
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tests.formats import recording
from tests.formats.made_up import names, step_of
from tests.formats.recording import record, training_step
from torchtwin.formats.inputs import read_inputs
from torchtwin.formats.traces.names import ENUMS
from torchtwin.ops import Symbol, Unknown, schemas
from torchtwin.twin import Phase
from torchtwin.twin import file as twin_file


def convolutional():
    layers = (
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 5),
    )
    return training_step(nn.Sequential(*layers), torch.randn(2, 3, 8, 8))


def transformer():
    model = nn.Sequential(nn.Embedding(50, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    return training_step(model, torch.randint(50, (3, 5)))


@pytest.fixture(scope="module", params=[convolutional, transformer])
def job(request, tmp_path_factory):
    step = request.param()
    return step, *record(tmp_path_factory.mktemp("job"), step, steps=2, with_stack=True)


def test_ops_are_those_that_a_dispatch_mode_sees(job):
    seen = []

    class Listener(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func._schema.name)
            return func(*args, **(kwargs or {}))

    with Listener():
        job[0]()

    def counted(operators):
        # A mode itself makes autograd detach, add out of place, and view where it would alias.
        same = {"aten::add_": "aten::add", "aten::_reshape_alias": "aten::view"}
        return Counter(
            same.get(name, name) for name in operators if "aten::" in name and name != "aten::detach"
        )

    for paths in (job[1:], job[1:2], job[2:]):
        assert counted(names(step_of(*paths))) == counted(seen)


def test_inferred_results_are_the_recorded_ones(job):
    recorded, inferred = step_of(job[1]), step_of(job[2])
    for true, guessed in zip(recorded.program, inferred.program, strict=True):
        assert guessed.call.output_tensors == true.call.output_tensors, true.call.name
        shares = [
            {out.storage for out in op.outputs} <= {given.storage for given in op.inputs}
            for op in (true, guessed)
        ]
        assert shares[0] == shares[1], true.call.name


def test_a_pair_has_steps_phases_scopes_and_sources(job):
    twin = read_inputs(job[1:])
    assert (twin.origin, len(twin.rank().steps), twin.dataflow_inferred) == ("linked_traces", 2, False)
    assert read_inputs(job[2]).dataflow_inferred
    step = twin.rank().typical_step
    program = step.program
    assert {op.phase for op in program} == {Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER}
    product = next(op for op in program if op.call.name == "aten::addmm")
    chain = program.scope_chain(product.scope)
    assert (chain[0].kind, chain[0].type, chain[-1].name) == ("module", "Sequential", "aten::linear")
    assert program.sources[product.source].file.endswith("recording.py")
    assert 0 < step.host.gap_us.sum() + step.host.duration_us.sum() < step.step_ms * 1000


def test_a_twin_from_a_trace_can_be_saved_and_pickled(job):
    again = twin_file.decode(twin_file.encode(read_inputs(job[1:])), "job")
    copied = pickle.loads(pickle.dumps(read_inputs(job[1:])))
    assert list(again.rank().steps[1].program) == list(copied.rank().steps[1].program)


def test_inferred_flow_follows_a_chain(tmp_path):
    x, weights = torch.ones(3, 8), [torch.ones(8, 8), torch.ones(8, 8)]
    first, relu, second = step_of(record(tmp_path, lambda: (x @ weights[0]).relu() @ weights[1])[1]).program
    assert relu.inputs[0] == first.outputs[0]
    assert second.inputs[0] == relu.outputs[0]
    assert first.inputs[1].storage != second.inputs[1].storage


def test_lost_scalars_are_unknown_and_the_profiler_restores_small_ones(tmp_path):
    x = torch.ones(2, 4)
    pair = record(tmp_path, lambda: nn.functional.layer_norm(x.add(1e-8), [4], eps=1e-9).to(torch.bfloat16))
    add, norm, cast = (op.call for op in step_of(pair[0]).program)
    assert (add.args[1], norm.args[2:]) == (Unknown("float"), (None, None, Unknown("float")))
    assert cast.args[1] == Symbol("dtype", "bfloat16")
    assert step_of(*pair).program[1].call.args[-1] == 1e-9


def test_autocast_gives_the_operator_that_ran(tmp_path):
    x = torch.ones(2, 4, 4)

    def step():
        with torch.autocast("cpu", torch.bfloat16):
            torch.bmm(x, x)

    for path in record(tmp_path, step):
        products = [op.call for op in step_of(path).program if op.call.name == "aten::bmm"]
        assert [call.args[0].dtype for call in products] == ["bfloat16"]


@pytest.mark.parametrize("which", [0, 1])
def test_embedding_bags_keep_their_offsets_and_sparse_gradients(tmp_path, which):
    bag, indices, offsets = nn.EmbeddingBag(100, 4, sparse=True), torch.arange(12), torch.tensor([0, 5, 9])
    program = step_of(record(tmp_path, lambda: bag(indices, offsets).sum().backward())[which]).program
    lookup = next(op.call for op in program if op.call.name == "aten::_embedding_bag")
    assert list(map(str, lookup.args[:3])) == ["float32[100,4]", "int64[12]", "int64[3]"]
    made = next(spec for op in program for spec in op.call.output_tensors if spec.is_sparse)
    assert (made.nnz, made.dense_dims) == (12, 1)


def test_reused_addresses_give_distinct_tensors(tmp_path):
    def step():
        for _ in range(20):
            torch.ones(64).sin()

    ops = list(step_of(record(tmp_path, step)[0]).program)
    assert len({op.outputs[0].storage for op in ops}) == len({op.outputs[0].tensor for op in ops}) == 40
    assert all(sine.inputs == ones.outputs for ones, sine in zip(ops[::2], ops[1::2], strict=True))
    assert ops[0].outputs[0].content.storage_bytes == 256


@pytest.mark.parametrize("label", ['say "hi"', "C:\\data\\x", "a\nb", 'x", "y'])
def test_labels_that_break_the_json(tmp_path, label):
    def step():
        with torch.profiler.record_function(label):
            torch.ones(2)

    twin = read_inputs(record(tmp_path, step))
    assert [scope.name for scope in twin.rank().typical_step.program.scopes] == [label]
    assert any("not valid JSON" in note for note in twin.notes)


def test_the_tables_agree_with_pytorch():
    for name in ("addmm", "_to_copy", "_foreach_add_", "split", "index", "linear"):
        packet = getattr(torch.ops.aten, name)
        known = {schema.overload: schema for schema in schemas.overloads(f"aten::{name}")}
        for overload, schema in known.items():
            real = getattr(packet, overload or "default")._schema.arguments
            assert schema.writes == tuple(at for at, argument in enumerate(real) if argument.is_write)
            assert len(schema.arguments) == len(real)
    for number, symbol in enumerate(ENUMS["d"][:30]):
        if "q" not in symbol.name and "complex32" not in symbol.name:
            assert torch.ops.aten.empty.memory_format([0], dtype=number).dtype == getattr(torch, symbol.name)


@pytest.fixture(scope="module")
def gloo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gloo")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*torchrun, recording.__file__, folder], check=True, capture_output=True, timeout=120)
    return folder


@pytest.mark.parametrize("files", ["*", "*_et.json", "*_kineto.json"])
def test_two_gloo_ranks(gloo, files):
    twin = read_inputs(sorted(gloo.glob(files), reverse=True))
    assert ([rank.rank for rank in twin.ranks], twin.world_size) == ([0, 1], 2)
    for rank in twin.ranks:
        assert [(group.ranks, group.backend) for group in rank.groups] == [((0, 1), "gloo")]
        ops = list(rank.typical_step.program)
        found = [op.call.collective for op in ops if op.call.collective]
        assert [(each.kind, each.input_bytes, each.output_bytes, each.peer) for each in found] == [
            ("all_reduce", 144, 144, None),
            ("all_gather", 24, 48, None),
            ("all_gather", 20, 40, None),
            ("broadcast", 12, 12, 1),
            ("all_to_all", 32, 16 + 32 * rank.rank, None),
            ("recv", 0, 28, 0) if rank.rank else ("send", 28, 0, 1),
            ("all_reduce", 36, 36, None),
            ("all_reduce", 1 << 20, 1 << 20, None),
            ("barrier", 0, 0, None),
        ]
        assert found[4].input_splits == (2, 6)
        handles = [
            op.outputs[0].tensor for op in ops if op.call.collective and not op.call.collective.blocking
        ]
        assert sorted(op.inputs[0].tensor for op in ops if op.call.name == "c10d::wait") == handles
        order = names(rank.typical_step)
        assert "aten::cos" in order and {op.thread for op in ops} == {0}
        assert (
            order.index("aten::mm")
            < order.index("c10d::all_reduce")
            < order.index("c10d::wait")
            < order.index("aten::lerp_")
        )


def test_arguments_that_old_traces_lack_follow_from_the_shapes(job, tmp_path):
    old = tmp_path / "old.json"
    old.write_text(job[2].read_text().replace('"Concrete Inputs"', '"Absent"'))
    pairs = zip(step_of(job[2]).program, step_of(old).program, strict=True)
    wanted = ("aten::convolution", "aten::native_layer_norm", "aten::addmm")
    calls = [(true.call, guessed.call) for true, guessed in pairs if true.call.name in wanted]
    assert len(calls) >= 2
    for true, guessed in calls:
        assert guessed.outputs == true.outputs
        assert [a for a in guessed.args if isinstance(a, tuple)] == [
            a for a in true.args if isinstance(a, tuple)
        ]
