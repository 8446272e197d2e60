"""The table of operators, against PyTorch's own."""

import pytest
import torch

from torchtwin.ops import Call, Family, moved_bytes, operator_named, tensor_spec
from torchtwin.ops.entries import TABLE
from torchtwin.ops.schemas import overloads, positions
from torchtwin.replayer.runtime.equivalents import equivalent


@pytest.mark.parametrize(
    "name", ["addmm", "convolution", "index_put_", "_embedding_bag", "native_layer_norm_backward"]
)
def test_arguments_are_found_where_pytorch_has_them(name):
    arguments = getattr(torch.ops.aten, name).default._schema.arguments
    found = positions(f"aten::{name}", "")
    assert [found[each.name] for each in arguments] == list(range(len(arguments)))


def test_every_equivalent_exists_and_stands_for_an_operator():
    named = {name: entry.equivalent for name, entry in TABLE.items() if entry.equivalent}
    assert all(callable(equivalent(name, "", each.function)) for name, each in named.items())
    assert [name for name in named if "::" not in name and not overloads(f"aten::{name}")] == [
        "cudnn_convolution_backward"
    ]


def test_an_operator_without_an_entry_is_unknown_and_not_free():
    call = Call("acme::mystery", "", (tensor_spec("float32", (256,), None, "cuda"),))
    assert operator_named(call.name).family is Family.OTHER and moved_bytes(call) == 2048
