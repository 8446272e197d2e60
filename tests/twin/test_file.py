import dataclasses
import math
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.twin.samples import SPEC, layered, operand, twin_of
from torchtwin import TorchtwinError
from torchtwin.errors import Notice
from torchtwin.ops import Call, Complex, Symbol, Unknown
from torchtwin.twin import KEPT, Environment, Group, Op, ProgramBuilder, Rank, Step, Twin, file, lifetimes
from torchtwin.twin.folding import fold


def round_trip(twin):
    return file.decode(file.encode(twin), "it")


def test_arguments_come_back_exactly():
    arguments = [1, 1.0, True, -0.0, math.inf, 2**63 - 1, "é\n'", None, (1, (2, None)), Complex(0.0, 1.0)]
    arguments += [Symbol("dtype", "bfloat16"), Unknown("Generator")]
    builder = ProgramBuilder()
    for argument in arguments:
        builder.add(Op(Call("aten::full", "", (argument,))))
    program = round_trip(twin_of(builder.build())).ranks[0].steps[0].program
    assert [repr(op.call.args[0]) for op in program] == list(map(repr, arguments))


def test_layers_and_micro_batches_are_not_spelled_out():
    program = layered(32, 16)
    stored = round_trip(twin_of(program)).ranks[0].steps[0].program
    assert len(stored) == len(program) == 16 * (32 * 8 + 1)
    assert len(stored.stored) == 9
    assert list(stored) == list(program)


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(1, 12), st.integers(0, 3)), min_size=1, max_size=6))
def test_folding_loses_nothing(blocks):
    builder, fresh = ProgramBuilder(), 0
    for kinds, passes, stride in blocks:
        for index in range(kinds * passes * 3):
            fresh += 1
            call = Call("aten::add", "Scalar", (SPEC, index % kinds), (SPEC,))
            builder.add(Op(call, (operand(index // kinds * stride),), (operand(1000 + fresh),)))
    program = builder.build()
    assert fold(program).table.equals(program.table)


def test_a_huge_job_stays_small():
    folded = fold(layered(8, 4))
    repeats = tuple(dataclasses.replace(r, count=512 if r.start == 0 else r.count) for r in folded.repeats)
    step = Step(dataclasses.replace(folded, repeats=repeats))
    ranks = tuple(Rank(rank, (step,), (Group(tuple(range(rank % 8, 1024, 8))),)) for rank in range(1024))
    data = file.encode(Twin(ranks, "fake", 1024))
    twin = file.decode(data, "it")
    assert len(data) < 20_000
    assert [len(members) for members in twin.rank_classes()] == [1024]
    assert len(twin.ranks[777].steps[0].program) == 512 * 65
    assert twin.ranks[777].groups[0].ranks[0] == 1


def test_peak_memory_counts_what_the_script_still_holds():
    def peak(held):
        builder = ProgramBuilder()
        for number in (1, 2):
            call = Call("aten::neg", "", (SPEC,), (SPEC,))
            builder.add(Op(call, (operand(0),), (operand(number, held if number == 1 else 0),)))
        return lifetimes(builder.build()).peak_bytes("cpu") // 64

    assert [peak(0), peak(1), peak(KEPT), peak(3)] == [2, 3, 3, 4]


def test_it_is_read_without_torch(tmp_path):
    file.save(twin_of(layered(2, 1)), tmp_path / "job.twin")
    code = "import sys, torchtwin; assert torchtwin.show(sys.argv[1]).ops == 17; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, tmp_path / "job.twin"], check=True)


def test_a_path_that_is_not_utf_8_is_stored():
    builder = ProgramBuilder()
    builder.add(Op(Call("aten::neg"), source=builder.source("caf\udce9/é.py", 1)))
    twin = dataclasses.replace(twin_of(builder.build()), environment=Environment(command=("caf\udce9",)))
    twin = round_trip(twin)
    assert twin.environment.command == ("caf?",)
    assert twin.rank().typical_step.program.sources[0].file == "caf?/é.py"


def test_a_twin_that_packs_too_well_is_padded_and_still_opens():
    twin = dataclasses.replace(twin_of(layered(1, 1)), notes=(Notice("long", "a" * 20_000_000),))
    data = file.encode(twin)
    assert 80_000 < len(data) < 81_000
    assert file.decode(data, "it").notes == twin.notes


def test_a_twin_that_could_not_be_read_back_is_not_written(tmp_path):
    with pytest.raises(TorchtwinError, match=r"job.twin is not valid: a time"):
        file.save(twin_of(layered(1, 1), step_ms=math.nan), tmp_path / "job.twin")
    assert not list(tmp_path.iterdir())
