"""Files of version 1 must open whole for ever. Nothing in fixtures/v1-* may be rewritten to make these pass."""

import dataclasses
import json
import struct
from collections import Counter

import msgspec
import numpy as np
import pytest

import torchtwin
from tests.twin.fuzzing import document_of, packed
from tests.twin.samples import FIXTURES, every_field
from torchtwin import TorchtwinError
from torchtwin.twin import Program, file
from torchtwin.twin.document import Document

TWINS = sorted(FIXTURES.glob("v1-*.twin"))
EVERY_FIELD = FIXTURES / "v1-every-field.twin"


def plain(value):
    """All that a twin holds, as values that compare exactly."""
    if isinstance(value, Program):
        return [repr((op, value.scope_chain(op.scope), value.sources)) for op in value]
    if dataclasses.is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return list(map(plain, value))
    return repr(value.tolist()) if isinstance(value, np.ndarray) else value


def stored_form(value):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value))


def rows_of(data, columns, code="q"):
    numbers = struct.unpack(f"<{len(data) // 8}{code}", data)
    return [list(numbers[row :: len(numbers) // columns]) for row in range(len(numbers) // columns)]


def operands_of(value):
    if isinstance(value, list):
        return sum(map(operands_of, value))
    return int(isinstance(value, dict) and value["type"] in ("tensor", "handle"))


def spelled_out(program):
    """Each op's row followed by its operands' rows. Written from the format's description, with none of our reader."""
    ops = rows_of(program["ops"], 6)
    widths = [operands_of([call.get("args", []), call.get("outputs", [])]) for call in program["calls"]]

    def joined(start, op_rows, operands):
        operands = iter(rows_of(operands, 5))
        return {
            n: np.concatenate([row, *(next(operands) for _ in range(widths[ops[n][0]]))])
            for n, row in enumerate(op_rows, start)
        }

    entries = list(joined(0, ops, program["operands"]).items())
    for repeat in sorted(program["repeats"], key=lambda repeat: repeat["stop"] - repeat["start"]):
        steps = joined(repeat["start"], rows_of(repeat["op_steps"], 6), repeat["operand_steps"])
        block = [(n, row) for n, row in entries if n in steps]
        passes = [(n, row + index * steps[n]) for index in range(repeat["count"]) for n, row in block]
        before = sum(n < repeat["start"] for n, _ in entries)
        entries[before : before + len(block)] = passes
    return [row.tolist() for _, row in entries]


@pytest.mark.parametrize("path", TWINS, ids=lambda path: path.name)
def test_the_reader_gives_all_that_the_bytes_say(path):
    data = path.read_bytes()
    assert data[:12] == bytes.fromhex("89 54 57 49 4E 0D 0A 1A 01 00 00 00")
    document, twin = document_of(data), file.load(path)
    for key in ("origin", "world_size", "environment", "dataflow_inferred"):
        assert stored_form(getattr(twin, key)) == document[key]
    assert list(twin.notes) == document["notes"]
    for rank, stored_rank in zip(twin.ranks, document["ranks"], strict=True):
        assert rank.rank == stored_rank["rank"]
        assert stored_form(rank.groups) == [document["groups"][n] for n in stored_rank.get("groups", [])]
        for step, number in zip(rank.steps, stored_rank["steps"], strict=True):
            stored_step = document["steps"][number]
            stored_program, table = document["programs"][stored_step["program"]], step.program.table
            for key in ("calls", "scopes", "sources", "contents"):
                assert stored_form(getattr(step.program, key)) == stored_program[key]
            operands = np.split(table.operands, table.bounds[1:-1])
            rows = [[*op, *own.ravel()] for op, own in zip(table.ops, operands, strict=True)]
            assert rows == spelled_out(stored_program)
            for key in ("step_ms", "peak_memory_bytes", "page_faults", "start_us"):
                assert getattr(step, key) == stored_step.get(key)
            assert stored_form(step.unseen) == stored_step.get("unseen", [])
            if "host_times" in stored_step:
                times = np.transpose([step.host.start_us, step.host.duration_us, step.host.gap_us])
                np.testing.assert_array_equal(times, rows_of(stored_step["host_times"], 3, "d"))
                assert step.host.tail_us == stored_step.get("tail_us", 0)
            kernels = stored_step.get("kernels", {"names": [], "numbers": b"", "times": b""})
            pairs = zip(rows_of(kernels["numbers"], 4), rows_of(kernels["times"], 2, "d"), strict=True)
            expected = [(kernels["names"][name], *rest, *times) for (name, *rest), times in pairs]
            assert [step.kernels[n] for n in range(len(step.kernels))] == expected


@pytest.mark.parametrize("path", TWINS, ids=lambda path: path.name)
def test_it_survives_being_written_again(path):
    twin = file.load(path)
    assert plain(file.decode(file.encode(twin), "it")) == plain(twin)
    assert file.encode(file.decode(file.encode(twin), "it")) == file.encode(twin)


def test_every_field_keeps_its_meaning():
    assert plain(file.load(EVERY_FIELD)) == plain(every_field())


def test_a_captured_step_is_the_one_that_ran():
    """An embedding of 100 by 8, eight layers of LayerNorm, Linear and GELU, and a head; 64 ids; AdamW."""
    shown = torchtwin.show(FIXTURES / "v1-single.twin")
    assert (shown.ranks, shown.ops, shown.kernels, shown.collectives) == (1, 209, 0, 0)
    assert shown.flops == 3 * 2 * 64 * (8 * 8 * 8 + 8 * 100)
    assert shown.step_ms == 10.650539001289872
    assert shown.memory_bytes_by_role["parameter"] == 4 * (100 * 8 + 8 * (16 + 72) + 900)
    program = file.load(FIXTURES / "v1-single.twin").rank().typical_step.program
    by_phase = Counter((op.call.base_name, op.phase.name) for op in program)
    assert (by_phase["addmm", "FORWARD"], by_phase["mm", "BACKWARD"]) == (9, 18)
    assert (by_phase["gelu_backward", "BACKWARD"], by_phase["_foreach_addcdiv_", "OPTIMIZER"]) == (8, 1)
    head = [op for op in program if op.call.name == "aten::addmm"][-1]
    assert list(map(str, head.call.input_tensors)) == ["float32[100]", "float32[64,8]", "float32[8,100]"]
    assert [scope.name for scope in program.scope_chain(head.scope)][:3] == [
        "loss",
        "Sequential",
        "Sequential.9",
    ]
    assert msgspec.structs.astuple(program.sources[head.source]) == ("single.py", 11)


def test_captured_ranks_keep_their_collectives():
    """Rank 0 sends 16 by 8 floats to rank 1, both gather them, and DDP sums the gradients of a Linear(8, 4)."""
    twin = file.load(FIXTURES / "v1-ranks.twin")
    found = [
        [
            (each.kind, each.input_bytes, each.output_bytes, each.peer, rank.groups[each.group].ranks)
            for op in rank.typical_step.program
            if (each := op.call.collective)
        ]
        for rank in twin.ranks
    ]
    shared = [("all_gather", 512, 1024, None, (0, 1)), ("all_reduce", 144, 144, None, (0, 1))]
    assert found == [[("send", 512, 0, 1, (0, 1)), *shared], [("recv", 0, 512, 0, (0, 1)), *shared]]
    assert torchtwin.estimate(FIXTURES / "v1-ranks.twin", cluster="dgx-h100").step_ms > 0


def test_no_field_is_renamed_retyped_or_given_another_default():
    """A default is part of the format, since a key that holds it is left out. A new key needs one."""
    promised = json.loads((FIXTURES / "v1-twin-schema.json").read_text())
    today = schema()
    today["Scope"]["kind"]["enum"].remove("cuda_graph")  # from version 2
    for record, fields in promised.items():
        assert {name: today[record].get(name) for name in fields} == fields
        assert all("default" in today[record][name] for name in today[record].keys() - fields.keys())


def schema():
    records = msgspec.json.schema(Document)["$defs"]
    return json.loads(json.dumps({name: record["properties"] for name, record in records.items()}))


def with_keys_added(node):
    if isinstance(node, list):
        return list(map(with_keys_added, node))
    if not isinstance(node, dict):
        return node
    kept = {key: value if key == "switches" else with_keys_added(value) for key, value in node.items()}
    return {"from_the_future": {"anything": [1, b"2"]}, **kept}


def test_keys_from_a_later_release_are_passed_over():
    data = packed(with_keys_added(document_of(EVERY_FIELD.read_bytes())))
    assert plain(file.decode(data, "it")) == plain(every_field())


@pytest.mark.parametrize(
    ("writer", "message"),
    [("73.1.0rc1", r"written by torchtwin 73\.1\.0, .*Upgrade"), ("0.0.1", "damaged"), ("\x1b", "damaged")],
)
def test_what_cannot_be_read_of_a_later_release_asks_for_an_upgrade(writer, message):
    document = document_of(EVERY_FIELD.read_bytes()) | {"origin": "telepathy", "writer": writer}
    with pytest.raises(TorchtwinError, match=message):
        file.decode(packed(document), "it")


def test_a_later_version_asks_for_an_upgrade():
    with pytest.raises(TorchtwinError, match=r"version 3 .*Upgrade"):
        file.decode(file.SIGNATURE + struct.pack("<I", 3) + b"whatever comes", "it")
