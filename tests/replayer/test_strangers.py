"""A twin is data: it cannot make a replay touch files, run text, or take all the memory."""

import subprocess
import sys

import pytest

import torchtwin
from torchtwin.twin import file
from torchtwin.twin.builder import ProgramBuilder
from torchtwin.twin.calls import Call, Symbol, TensorSpec
from torchtwin.twin.model import Environment, Rank, Step, Twin
from torchtwin.twin.program import Content, Op, Operand

SPEC = TensorSpec("float32", (4,))


def twin_of(folder, *calls, scope="block", environment=None):
    builder, number = ProgramBuilder(), 0
    for call in calls:
        specs = call.input_tensors + call.output_tensors
        operands = [Operand(number := number + 1, number, 0, Content(spec.nbytes)) for spec in specs]
        split = len(call.input_tensors)
        builder.add(
            Op(call, tuple(operands[:split]), tuple(operands[split:]), builder.scope("module", scope))
        )
    twin = Twin((Rank(0, (Step(builder.build()),)),), "capture", environment=environment or Environment())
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
        twin_of(tmp_path, *calls, scope=f"a.{text}", environment=environment), tmp_path / "out"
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
