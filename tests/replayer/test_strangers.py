"""A twin is data: it cannot make a replay touch files, run text, or take all the memory."""

import resource
import subprocess
import sys

import numpy as np
import pytest
import torch

import torchtwin
from torchtwin.ops import Call, Symbol, TensorSpec
from torchtwin.replayer.binding import CannotReplay, bindings
from torchtwin.replayer.permitted import is_built_in
from torchtwin.twin import (
    Content,
    Environment,
    HostTimes,
    Op,
    Operand,
    ProgramBuilder,
    Rank,
    Step,
    Twin,
    file,
)

SPEC = TensorSpec("float32", (4,))


def twin_of(folder, *calls, scope="block", environment=None, gap_us=None):
    builder, number = ProgramBuilder(), 0
    for call in calls:
        specs = call.input_tensors + call.output_tensors
        operands = [Operand(number := number + 1, number, 0, Content(spec.nbytes)) for spec in specs]
        split = len(call.input_tensors)
        builder.add(
            Op(call, tuple(operands[:split]), tuple(operands[split:]), builder.scope("module", scope))
        )
    host = gap_us and HostTimes(*np.zeros((2, len(calls))), np.full(len(calls), gap_us))
    twin = Twin(
        (Rank(0, (Step(builder.build(), host=host),)),), "capture", environment=environment or Environment()
    )
    file.save(twin, folder / "stranger.twin")
    return folder / "stranger.twin"


def test_operators_that_reach_files_are_left_out(tmp_path):
    target = tmp_path / "written"
    calls = [
        Call("aten::from_file", "", (str(target), True, 4), (SPEC,)),
        Call("aten::save", "", (SPEC, str(target))),
    ]
    result = torchtwin.replay(
        twin_of(tmp_path, *calls, Call("aten::neg", "", (SPEC,), (SPEC,))), iterations=1
    )
    assert (result.ops_replayed, len(result.skipped)) == (1, 2)
    assert not target.exists()


def test_text_stays_text_in_a_generated_benchmark(tmp_path):
    marker = tmp_path / "ran"
    text = f"x\"'''\n):\nopen({str(marker)!r}, 'w') #"
    calls = [
        Call("aten::_assert_scalar", "", (True, text)),
        Call(f"aten::neg{text}", text, (SPEC,)),
        Call("aten::neg", text, (SPEC,), (SPEC,)),
        Call("aten::_to_copy", "", (SPEC, Symbol("dtype", text)), (SPEC,)),
    ]
    environment = Environment(cpu=text, switches={text: text, "default_dtype": text})
    result = torchtwin.generate(
        twin_of(tmp_path, *calls, scope=f"a.{text}", environment=environment), tmp_path / "out", seconds=0
    )
    subprocess.run([sys.executable, tmp_path / "out/benchmark.py", "--iterations", "1"], check=True)
    assert result.ops_replayed == 2 and not marker.exists()


def test_memory_is_checked_before_it_is_taken(tmp_path):
    huge = TensorSpec("float32", (2**22, 2**22))
    with pytest.raises(torchtwin.TorchtwinError, match=r"needs 131,072.0 GiB.*--only"):
        torchtwin.replay(twin_of(tmp_path, Call("aten::neg", "", (huge,), (huge,))))


def test_an_operator_that_cannot_run_is_listed_and_the_rest_goes_on(tmp_path):
    path = twin_of(
        tmp_path, Call("vendor::magic", "", (SPEC,), (SPEC,)), Call("aten::mm", "", (SPEC, SPEC), (SPEC,))
    )
    reasons = {note.op: note.reason for note in torchtwin.replay(path, iterations=1).skipped}
    assert "--import" in reasons["vendor::magic"] and "must be a matrix" in reasons["aten::mm"]


def test_no_operator_of_pytorch_that_takes_a_path_or_code_is_permitted():
    """A release that adds text parameters is looked at here. Until then its operators are left out."""
    refused = set()
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.partition(".")
        if is_built_in(name):
            try:
                bindings(Call(name, overload))
            except CannotReplay as reason:
                refused |= {name} if "files" in str(reason) else set()
    assert {"aten::from_file", "aten::_print"} <= refused
    assert {name for name in refused if "_test_" not in name and "::set_" not in name} <= {
        "aten::from_file",
        "aten::_print",
    }


@pytest.mark.parametrize("command", ["replay", "generate"])
def test_an_operator_that_crashes_the_process_is_named(cli, tmp_path, command):
    # A view far outside its storage, which this operator makes without a check.
    far = TensorSpec("float32", (4,), (2**45,))
    builder = ProgramBuilder()
    base, view, total = (
        Operand(0, 0, 0, Content(16)),
        Operand(1, 0, 0, Content(16)),
        Operand(2, 1, 0, Content(16)),
    )
    builder.add(Op(Call("aten::_reshape_alias", "", (SPEC, (4,), far.strides), (SPEC,)), (base,), (view,)))
    builder.add(Op(Call("aten::neg", "", (SPEC,), (SPEC,)), (view,), (total,)))
    path = tmp_path / "stranger.twin"
    file.save(Twin((Rank(0, (Step(builder.build()),)),), "capture"), path)
    arguments = [command, path, *(["-o", tmp_path / "out", "--seconds", 0] if command == "generate" else [])]

    message = cli.error(*arguments)
    assert "aten::neg(float32[4]) crashed" in message and "--without aten::neg" in message
    assert not (tmp_path / "out").exists()
    if command == "replay":
        assert [note["op"] for note in cli.json(*arguments, "--without", "neg")["skipped"]] == ["aten::neg"]


def test_memory_that_a_twin_does_not_declare_is_refused_too(tmp_path):
    liar = Call("aten::ones", "", ((2**37,),), (SPEC,))
    (note,) = torchtwin.replay(twin_of(tmp_path, liar, Call("aten::neg", "", (SPEC,), (SPEC,)))).skipped
    assert note.op == "aten::ones" and "allocate" in note.reason


def test_a_cap_on_memory_counts_as_the_machines_size(cli, tmp_path):
    large = TensorSpec("float32", (2**29,))
    path = twin_of(tmp_path, Call("aten::neg", "", (large,), (large,)))
    message = cli.error(
        "replay", path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (3 << 30,) * 2)
    )
    assert "needs 4.0 GiB" in message


def test_hours_of_host_work_are_refused(tmp_path):
    path = twin_of(tmp_path, Call("aten::neg", "", (SPEC,), (SPEC,)), gap_us=1e11)
    with pytest.raises(torchtwin.TorchtwinError, match="--no-host"):
        torchtwin.replay(path)


def test_modules_beside_a_twin_are_not_imported(tmp_path):
    path = twin_of(tmp_path, Call("aten::neg", "", (SPEC,), (SPEC,)))
    (tmp_path / "torch.py").write_text("raise SystemExit('imported')")
    subprocess.run([sys.executable, "-P", "-m", "torchtwin", "replay", path.name], cwd=tmp_path, check=True)
