"""What --anonymize lets through, on every way out."""

import re

import pytest
import torch
import zstandard
from torch.nn import functional

import torchtwin
from tests.support import recorded, replayed_here
from tests.twin.fuzzing import document_of, packed
from tests.twin.samples import FIXTURES, program_of, twin_of
from torchtwin.ops import Call, TensorSpec, Unknown
from torchtwin.twin import file
from torchtwin.twin.passes import Part, anonymize, select

SECRET = "Quokka"
PUBLIC_KEYS = {"origin", "type", "kind", "role", "dtype", "device", "layout", "reduction", "writer"}
PUBLIC_KEYS |= {"cpu", "device_name", "switches", "overload"}


def marked(node, key=None):
    """Every text that is not PyTorch's own word or the hardware's name gets the secret."""
    if isinstance(node, list):
        return [marked(item, key) for item in node]
    if isinstance(node, dict) and key != "switches" and node.get("type") != "symbol":
        extra = {"unknown": {"kind": SECRET}}.get(node.get("type"), {})
        extra |= {"type": SECRET} if key == "scopes" else {}
        return {name: marked(item, name) for name, item in node.items()} | extra
    if isinstance(node, str) and key not in PUBLIC_KEYS and not node.startswith(("c10d::", "cuda::")):
        return f"{node} {SECRET}"
    return node


def unpacked(path):
    """With the twins that ride inside other files."""
    data = path.read_bytes()
    starts = [match.end() + 4 for match in re.finditer(re.escape(file.SIGNATURE), data)]
    return data + b"".join(
        zstandard.ZstdDecompressor().decompressobj().decompress(data[at:]) for at in starts
    )


@pytest.mark.parametrize("way", ["twin", "chakra", "perfetto", "fleet"])
def test_no_text_of_the_owners_gets_out(tmp_path, way):
    source = tmp_path / SECRET / f"{SECRET}.twin"
    source.parent.mkdir()
    source.write_bytes(packed(marked(document_of((FIXTURES / "v1-every-field.twin").read_bytes()))))

    def tells(anonymous):
        folder = tmp_path / str(anonymous)
        folder.mkdir()
        if way == "fleet":
            torchtwin.fleet(source.parent, pick=1, output=folder / "out", anonymize=anonymous)
        else:
            torchtwin.convert(source, folder / "out", to=way, anonymize=anonymous)
        written = [path for path in folder.rglob("*") if path.is_file()]
        return any(SECRET.encode() in bytes(path) + unpacked(path) for path in written)

    assert (tells(False), tells(True)) == (True, False)


def test_ids_and_constants_are_blurred_and_the_step_still_runs(tmp_path):
    def step():
        ids = functional.pad(
            torch.randint(31_337, 31_340, (4,)) + torch.arange(1000)[:4], (0, 1), value=50_257
        )
        ids.index_fill(0, torch.zeros(1, dtype=torch.long), 48_813).eq(27_182).float().mul(0.577_215)
        torch._foreach_add([ids], [14_142])
        return torch.eye(100) @ torch.linspace(0, 16_180, 100)

    secrets = ["31337", "31340", "50257", "48813", "27182", "0.577215", "14142", "16180"]
    original = recorded(tmp_path, step, times=1, marked=False)
    torchtwin.convert(original, tmp_path / "anonymous.twin", anonymize=True)
    for path, expected in {original: secrets, tmp_path / "anonymous.twin": []}.items():
        calls = repr(file.load(path).rank().typical_step.program.calls)
        assert [secret for secret in secrets if secret in calls] == expected
    result = replayed_here(tmp_path / "anonymous.twin")
    assert result.ops_replayed == result.ops_total and not result.substituted


def test_what_item_returned_in_a_trace_is_dropped():
    program = program_of(Call("aten::_local_scalar_dense", "", (TensorSpec("int64", ()),), (8675309,)))
    assert anonymize(twin_of(program)).rank().typical_step.program[0].call.outputs == (Unknown("int"),)


def test_a_part_tells_nothing_of_the_rest():
    twin = file.load(FIXTURES / "v1-single.twin")
    program = anonymize(select(twin, Part(only="Sequential.9"))).rank().typical_step.program
    assert {scope for op in program for scope in program.scope_chain(op.scope)} == set(program.scopes)
    assert {op.content for each in program for op in each.inputs + each.outputs} == set(program.contents)


def test_the_work_and_its_order_stay():
    def work(twin):
        return [
            (
                op.call.name,
                op.call.input_tensors,
                op.phase,
                len(program.scope_chain(op.scope)),
                [each._replace(content=each.content.storage_bytes) for each in op.inputs + op.outputs],
            )
            for rank in twin.ranks
            for program in [rank.typical_step.program]
            for op in program
        ]

    for name in ("v1-single.twin", "v1-ranks.twin"):
        twin = file.load(FIXTURES / name)
        assert work(anonymize(twin)) == work(twin)
