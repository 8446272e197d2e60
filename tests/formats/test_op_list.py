import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from torchtwin.errors import TorchtwinError
from torchtwin.formats.inputs import read_inputs
from torchtwin.ops import flops
from torchtwin.twin import file, lifetimes

NORM = [{"batch": 512, "dim": 64, "prec": "bf16"}, ["layernorm", "bf16"]]
LINEAR = [{"batch": 1, "dimM": 256, "dimN": 512, "dimK": 64, "precM": "bf16"}, ["gemm", "tc", "bf16_bf16"]]
SCORES = [{"batch": 8, "dimM": 32, "dimN": 32, "dimK": 16, "precM": "bf16"}, ["gemm"]]
ADD = [{"dim": 8 * 32 * 32, "op": "pointwise_add", "prec": "bf16"}, ["elementwise"]]


def read_text(text, encoding="utf-8"):
    with TemporaryDirectory() as folder:
        (path := Path(folder, "model.json")).write_text(text, encoding)
        return read_inputs(path)


def read(entries, encoding="utf-8"):
    return read_text(json.dumps(entries, indent=1), encoding)


def program(entries):
    return read(entries).rank().typical_step.program


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_entry_is_one_op_and_the_twin_can_be_saved(encoding):
    twin = file.decode(file.encode(read([NORM, LINEAR, SCORES, ADD, NORM], encoding)), "saved")
    ops = list(twin.rank().typical_step.program)
    assert [op.call.base_name for op in ops] == ["native_layer_norm", "mm", "bmm", "add", "native_layer_norm"]
    assert sum(flops(op.call) for op in ops) == 2 * (256 * 512 * 64 + 8 * 32 * 32 * 16)


def test_the_weight_is_the_side_that_was_not_computed():
    found = lifetimes(program([NORM, LINEAR]))
    weights = [size for size, role in zip(found.nbytes, found.role, strict=True) if role == "parameter"]
    assert max(weights) == 256 * 64 * 2


def test_what_is_added_to_scores_is_a_shared_mask():
    assert program([SCORES, ADD])[1].call.args[1].shape == (8, 1, 32)
    assert program([NORM, ADD])[1].call.args[1].shape == (8 * 32 * 32,)


def test_an_unknown_kind_is_kept_and_noted():
    twin = read([[{"dim": 100, "prec": "fp16"}, ["mystery"]]])
    assert "mystery" in twin.notes[0]
    assert len(twin.rank().typical_step.program) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [({"dimK": None}, "dimK is missing"), ({"dimM": -4}, "dimM is -4"), ({"precM": "bf17"}, "bf17")],
)
def test_a_bad_entry_is_named(change, message):
    with pytest.raises(TorchtwinError, match=f"model.json, operator 2: .*{message}"):
        read([NORM, [LINEAR[0] | change, LINEAR[1]]])


def test_keys_and_numbers_as_people_type_them():
    typed = [{"Batch Size": "8", "dim_m": 32.0, "DIMN": "32", "dimk": 16, "precm": " torch.BFloat16"}, "GEMM"]
    assert list(program([typed])) == list(program([SCORES]))
    assert "softplus" in read([[ADD[0] | {"op": "softplus"}, ADD[1]]]).notes[0]


def test_a_cut_file_is_an_error_and_other_json_is_not_recognised():
    with pytest.raises(TorchtwinError, match="not a whole op list"):
        read_text(json.dumps([NORM, NORM])[:-9])
    with pytest.raises(TorchtwinError, match="not in a format"):
        read([[1, 2]])


def test_the_published_lists_keep_their_flops(data):
    for path in sorted((data / "gpu/oplists").glob("*b8*")):
        queries = [query for query, _ in json.loads(path.read_text()) if "dimM" in query]
        listed = sum(2 * query["batch"] * query["dimM"] * query["dimN"] * query["dimK"] for query in queries)
        ops = read_inputs(path).rank().typical_step.program
        assert sum(flops(op.call) for op in ops) == listed
