"""Twins whose container is sound and whose content is not, put through every command that reads one.

python -m tests.twin.fuzzing FIRST_SEED LAST_SEED [COMMAND...]
"""

import contextlib
import io
import math
import random
import signal
import struct
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import msgspec
import zstandard

from tests.twin.samples import FIXTURES, program_of, twin_of
from torchtwin import TorchtwinError
from torchtwin.cli.main import main
from torchtwin.ops import Call, TensorSpec, Unknown, entries
from torchtwin.twin import file

INTEGERS = [0, 1, 2, 3, -1, -2, 65, 60_000, 2**20, 2**31, 2**40, 2**62 - 1024, 2**64 - 1, -(2**63)]
FLOATS = [0.0, -1.0, 5e-324, 1e-5, 2.0, 9e9, 9e12, -9e12, 1e300, math.inf, -math.inf, math.nan]
TEXTS = [
    "",
    " ",
    "\0",
    "\x1b[2J\n",
    "[/red]{0}%s",
    "</script>",
    "../x",
    "é" * 300,
    "cpu",
    "cuda:9",
    "sparse_coo",
]
TEXTS += [
    "int64",
    "float64",
    "bool",
    "fake",
    "chakra",
    "send",
    "recv",
    "gather",
    "barrier",
    "c10d::all_gather",
]
OPERATORS = [f"aten::{name}" for name in sorted(entries.TABLE)]
OPERATORS += [
    "aten::max_pool2d",
    "aten::adaptive_avg_pool2d",
    "aten::upsample_nearest2d",
    "aten::_foreach_add_",
] * 3
OPERATORS += ["fbgemm::dense_embedding_codegen_lookup_function", "torchtwin::table_lookup"] * 5
COMMANDS = {
    "show": "show job.twin",
    "against": "show job.twin --against sound.twin --json",
    "anonymize": "convert job.twin -o out.twin --anonymize --force",
    "part": "convert job.twin -o out.twin --phase forward --force",
    "chakra": "convert job.twin -o out --to chakra --force",
    "perfetto": "convert job.twin -o out.pftrace --force",
    "estimate": "estimate job.twin --target h100-sxm --html out.html --force",
    "cluster": "estimate job.twin --cluster dgx-a100",
    "report": "report job.twin -o out.html --force",
    "diagnose": "diagnose job.twin",
    "fleet": "fleet jobs --pick 1",
}
SLOW_COMMANDS = {"generate": "generate job.twin -o benchmark --force --seconds 0"}
_HANG_S = 30


def document_of(data):
    return msgspec.msgpack.decode(zstandard.decompress(data[12:]))


def packed(document):
    return file.pack(msgspec.msgpack.encode(document))


def _places(node, path, found):
    """Grouped by their path without its positions, so that a rare field is drawn as often as a common one."""
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        own = f"{path}.{key}" if isinstance(node, dict) else f"{path}[]"
        found[own].append((node, key))
        if isinstance(child, dict | list):
            _places(child, own, found)
    return found


def _altered(value, path, draw):
    if path.endswith("calls[].name"):
        return draw.choice(OPERATORS + TEXTS)
    if isinstance(value, bytes) and value:
        is_time = path.endswith("times")
        cell = (
            struct.pack("<d", draw.choice(FLOATS))
            if is_time
            else struct.pack("<q", draw.choice(INTEGERS[:-2]))
        )
        first, count = draw.randrange(len(value) // 8), draw.choice([1, 1, 1, 4, 1000])
        return (value[: 8 * first] + cell * count + value[8 * (first + count) :])[: len(value)]
    if isinstance(value, list):
        return draw.choice(
            [[], value[1:], value[:-1], value[::-1], value * 2, [*value, draw.choice(INTEGERS)]]
        )
    if isinstance(value, dict):
        dropped = draw.choice([*value, None])
        return {key: item for key, item in value.items() if key != dropped}
    if isinstance(value, bool):
        return not value
    choices = {int: INTEGERS, float: FLOATS, str: TEXTS}.get(type(value))
    return draw.choice(choices if choices and draw.random() < 0.9 else [None, [], *INTEGERS, *FLOATS, *TEXTS])


def _argument(draw, device, depth=0):
    kind = draw.choice(["tensor"] * 5 + ["list", "list", "integer", "integer", "other"])
    if kind == "tensor":
        sizes = draw.choice([[0, 1, 2, 3], [1, 8, 64], [1, 4, 4096]])
        shape = tuple(draw.choices(sizes, k=draw.randint(0, 4 - (4096 in sizes))))
        strides = draw.choice([None, None, tuple(draw.choices([0, 1, 7], k=len(shape)))])
        layout = draw.choice(["strided"] * 9 + ["sparse_coo", "nested"])
        return TensorSpec(
            draw.choice(["float32", "bfloat16", "int64", "bool", "?"]), shape, strides, device, layout
        )
    if kind == "list" and not depth:
        items = draw.choice([lambda: draw.choice(INTEGERS), lambda: _argument(draw, device, 1)])
        return tuple(items() for _ in range(draw.choice([0, 1, 2, 3, 64])))
    return draw.choice(INTEGERS if kind == "integer" else [None, True, Unknown(), *FLOATS, "mean"])


def _misused_operators(draw):
    """Operators that we know, with arguments that they never take."""
    calls, device = [], draw.choice(["cpu", "cuda"])
    for name in draw.sample(OPERATORS, 150):
        name += draw.choice(["", "", "_"])
        args, outputs = (
            tuple(_argument(draw, device) for _ in range(draw.choice(n)))
            for n in ((0, 1, 2, 3, 16), (0, 1, 3))
        )
        calls.append(
            Call(name, draw.choice([None, "", "out"]), args, outputs, (0,) * (bool(args) and name[-1] < "d"))
        )
    return file.encode(twin_of(program_of(*calls)))


def hostile(seed):
    """A twin that the reader lets through, and what was done to it."""
    draw = random.Random(seed)
    if seed % 3 == 0:
        return _misused_operators(draw), ["misused operators"]
    data = (FIXTURES / draw.choice(["v1-every-field.twin", "v1-single.twin", "v1-ranks.twin"])).read_bytes()
    changes = []
    for _ in range(draw.randint(5, 50)):
        document = document_of(data)
        places = _places(document, "", defaultdict(list))
        favoured = [
            path for path in places if path.endswith(("calls[].name", "shape", "shape[]", "ops", "operands"))
        ]
        path = draw.choice([*places, *favoured * 3])
        holder, key = draw.choice(places[path])
        holder[key] = _altered(holder[key], path, draw)
        with contextlib.suppress(TorchtwinError):
            file.decode(packed(document), "it")
            data = packed(document)
            changes.append(f"{path} = {holder[key]!r:.60}")
    return data, changes


def _hang(*_):
    raise AssertionError("it hangs")


def faults(data, commands=COMMANDS):
    """What each command printed if it met a bug or let a control character through. Writes in this folder."""
    Path("jobs").mkdir(exist_ok=True)
    for name in ("job.twin", "jobs/job.twin"):
        Path(name).write_bytes(data)
    for name in ("sound.twin", "jobs/sound.twin"):
        Path(name).write_bytes((FIXTURES / "v1-every-field.twin").read_bytes())
    found = {}
    before = signal.signal(signal.SIGPROF, _hang)
    try:
        for name, line in commands.items():
            printed = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
            signal.setitimer(signal.ITIMER_PROF, _HANG_S)
            with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
                status = main(line.split())
            text = printed.buffer.getvalue().decode()
            if status not in (0, 2) or any(
                sign in text for sign in ("Traceback", "Warning:", "\x1b", "not enough memory")
            ):
                found[name] = text
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    return found


if __name__ == "__main__":
    first, last, *names = sys.argv[1:]
    chosen = {name: (COMMANDS | SLOW_COMMANDS)[name] for name in names or COMMANDS}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for seed in range(int(first), int(last) + 1):
            data, changes = hostile(seed)
            for name, text in faults(data, chosen).items():
                print(f"== seed {seed}, {name}: {changes}\n{text[-1500:]}", flush=True)
