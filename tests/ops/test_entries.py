"""The table of operators, against PyTorch's own."""

import pytest
import torch

from torchtwin.ops import Call, Family, flops, moved_bytes, operator_named, tensor_spec, uncounted_flops
from torchtwin.ops.entries import TABLE
from torchtwin.ops.schemas import overloads, positions
from torchtwin.replayer.runtime.equivalents import equivalent
from torchtwin.torch_private.operators import is_composite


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


def test_the_operators_of_this_pytorch_that_are_unknown_are_these():
    """One that a later release adds is unknown to users, and fails here until it has an entry."""
    names = (
        each.partition(".") for each in torch._C._dispatch_get_all_op_names() if each.startswith("aten::")
    )
    reached = {name for name, _, overload in names if not is_composite(name, overload)}
    unknown = {name[6:] for name in reached if operator_named(name).opaque and "::_test_" not in name}
    assert unknown <= {
        "_foobar",
        "_cslt_sparse_mm_search",  # It times an unknown number of kernels.
        "_spsolve",  # Its work depends on the fill-in.
        "quantized_gru",  # Their weights are inside objects.
        "quantized_lstm",
        "_lstm_mps",
        "lstm_mps_backward",
    }


@pytest.mark.parametrize(
    "name", ["aten::from_a_later_release", "acme::select", "acme::linear", "acme::fast_copy"]
)
def test_a_name_like_one_of_atens_does_not_make_an_operator_known(name):
    square = tensor_spec("float32", (64, 64))
    call = Call(name, "", (square, square), (square,))
    assert flops(call) == 0 and uncounted_flops(call) >= 2 * 64**3


def test_an_operator_without_an_entry_is_unknown_and_not_free():
    call = Call("acme::mystery", "", (tensor_spec("float32", (256,), None, "cuda"),))
    assert operator_named(call.name).family is Family.OTHER and moved_bytes(call) == 2048


def test_a_list_of_destinations_is_written_and_not_read():
    whole, half = tensor_spec("float32", (1024,)), tensor_spec("float32", (512,))
    call = Call("aten::split_with_sizes_copy", "out", (whole, (512, 512), 0, (half, half)), (), writes=(3,))
    assert moved_bytes(call) == 2 * whole.nbytes
