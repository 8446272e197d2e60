"""A twin from a stranger is refused quickly and clearly, or else every command can take it."""

import resource
import struct
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.twin import fuzzing
from tests.twin.extremes import EXTREMES, NEGATE
from tests.twin.samples import FIXTURES, SPEC, every_field, layered, program_of, twin_of
from torchtwin import TorchtwinError
from torchtwin.ops import Call, Collective, TensorSpec
from torchtwin.twin import Rank, Repeat, Scope, Step, Twin, file, lifetimes, limits

SOUND = (FIXTURES / "v1-every-field.twin").read_bytes()
HEADER = SOUND[:12]
EMPTY_CONTENTS = b"\x83\xa3ops\xc4\0\xa8operands\xc4\0\xa8contents\xdd\x02\0\0\0"
"""The start of a program, up to the first of its 2**25 contents."""


def repeated(*counts, call=NEGATE):
    """One op, in repeats inside one another."""
    program = program_of(call)
    steps = np.zeros_like(program.stored.ops), np.zeros_like(program.stored.operands)
    return replace(program, repeats=tuple(Repeat(0, 1, count, *steps) for count in counts))


def encoded(program):
    return file.encode(twin_of(program))


def zeros(gib, *, declared):
    """A Zstandard frame made by hand: each block of 4 bytes stands for 128 KiB."""
    start = b"\x28\xb5\x2f\xfd" + (b"\xc0\x38" + struct.pack("<Q", gib << 30) if declared else b"\x00\x38")
    return HEADER + start + b"\x02\x00\x10\x00" * ((gib << 13) - 1) + b"\x03\x00\x10\x00"


def many_programs():
    ranks = tuple(Rank(n, (Step(repeated(limits.MAX_OPS - n)),)) for n in range(6))
    return file.encode(Twin(ranks, "fake", 6))


def with_tensor(*shape):
    return encoded(
        replace(program_of(NEGATE), calls=(Call("aten::neg", "", (TensorSpec("float32", shape),), (SPEC,)),))
    )


PAST_A_LIMIT = {
    "declared size": (lambda: zeros(64, declared=True), "bytes when unpacked"),
    "hidden size": (lambda: zeros(3, declared=False), "bytes when unpacked"),
    "repeats that multiply": (lambda: encoded(repeated(*[16] * 16)), "operators in a step"),
    "many programs": (many_programs, "operators in repeats"),
    "within the limit, but not this memory": (lambda: encoded(repeated(4000, 4000)), "GiB of memory"),
    "empty records": (
        lambda: file.pack(b"\x81\xa8programs\x91" + EMPTY_CONTENTS + b"\x80" * 2**25),
        "GiB of memory",
    ),
    "nesting": (lambda: file.pack(b"\x81\xa1x" + b"\x91" * 1_000_000), "damaged"),
    "a length that lies": (lambda: file.pack(b"\x81\xa5notes\xdd\xff\xff\xff\xff"), "damaged"),
    "tensor bytes": (lambda: with_tensor(2**30, 2**30), "bytes in a tensor"),
}


@pytest.mark.parametrize("case", PAST_A_LIMIT)
def test_it_is_refused_in_little_memory_and_time(tmp_path, case):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    make, cause = PAST_A_LIMIT[case]
    (tmp_path / "job.twin").write_bytes(make())
    command = [sys.executable, "-m", "torchtwin", "show", tmp_path / "job.twin"]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap)
    assert done.returncode == 2 and cause in " ".join(done.stderr.split()), done.stderr


def scoped(*scopes):
    return encoded(replace(program_of(NEGATE), scopes=scopes))


def with_call(call):
    return encoded(replace(program_of(Call("aten::neg")), calls=(call,)))


REFUSED = {
    "repeats inside one another": lambda: encoded(repeated(*[1] * 17)),
    "operands in a step": lambda: encoded(repeated(10**7, call=Call("aten::cat", "", ((SPEC,) * 11,)))),
    "scopes inside one another": lambda: scoped(*(Scope("label", "x", n - 1) for n in range(2001))),
    "before its parent": lambda: scoped(Scope("label", "x", 0)),
    "letters in a name": lambda: scoped(Scope("label", "x" * 70_000)),
    "dimensions in a tensor": lambda: with_tensor(*[1] * 65),
    "elements in a tensor": lambda: with_tensor(0, 2**40, 2**40),
    "size is out of range": lambda: with_tensor(-1),
    "more ranks": lambda: file.encode(replace(every_field(), world_size=2**40)),
    "a time is out of range": lambda: file.encode(twin_of(layered(1, 1), step_ms=1e300)),
    "lacks its handle": lambda: with_call(Call("c10d::wait")),
    "wrong form": lambda: with_call(Call("aten::neg", collective=Collective("send", 0, 0, 0))),
    "lacks a process group": lambda: file.encode(
        replace(every_field(), ranks=(replace(every_field().ranks[0], groups=()),))
    ),
    "line endings": lambda: SOUND.replace(b"\r\n", b"\n"),
    "follows its end": lambda: SOUND + SOUND,
    "cut short": lambda: SOUND[:-1],
    "not a twin": lambda: b"PK\x03\x04",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_the_refusal_names_the_file_and_the_cause(cause):
    with pytest.raises(TorchtwinError, match=f"^job.twin .*{cause}"):
        file.decode(REFUSED[cause](), "job.twin")


def test_a_repeat_cannot_step_out_of_its_table():
    program = repeated(3)
    program.repeats[0].operand_steps[0, 3] = 1
    with pytest.raises(TorchtwinError, match="content number"):
        file.decode(encoded(program), "it")


def test_memory_does_not_wrap_around():
    huge = TensorSpec("uint8", (limits.MAX_TENSOR_BYTES,))
    with pytest.raises(TorchtwinError, match="add up"):
        lifetimes(program_of(Call("aten::cat", "", ((huge,) * 2**14,))))


@given(st.integers(0, len(SOUND) - 1), st.booleans())
def test_a_damaged_file_is_refused(position, is_cut):
    data = SOUND[:position] + (b"" if is_cut else bytes([SOUND[position] ^ 0xFF]) + SOUND[position + 1 :])
    with pytest.raises(TorchtwinError):
        file.decode(data, "it")


@settings(max_examples=300)
@given(st.randoms(use_true_random=False), st.binary(min_size=1, max_size=3), st.integers(0, 3))
def test_altered_bytes_under_a_sound_checksum_are_refused_or_usable(draw, inserted, removed):
    body = bytearray(zstandard.decompress(SOUND[12:]))
    position = draw.randrange(len(body))
    body[position : position + (removed or len(inserted))] = inserted
    try:
        twin = file.decode(file.pack(body), "it")
    except TorchtwinError as error:
        assert str(error).startswith("it ")
    else:
        program = twin.ranks[0].steps[0].program
        assert len(list(program)) == len(lifetimes(program).live_bytes("cuda")) == len(program)


@pytest.mark.parametrize("seed", range(12))
def test_every_command_takes_what_the_reader_lets_through(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    assert fuzzing.faults(fuzzing.hostile(seed)[0]) == {}


@pytest.mark.parametrize("make", EXTREMES)
def test_every_command_takes_odd_proportions(tmp_path, monkeypatch, make):
    monkeypatch.chdir(tmp_path)
    assert fuzzing.faults(file.encode(make(100))) == {}
