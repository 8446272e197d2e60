"""Each stand-in computes what the operator that it stands for does, as far as that can be checked on a CPU."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from torchtwin.ops import operator_named
from torchtwin.replayer.runtime.equivalents import equivalent

aten = torch.ops.aten


def stand_in(name):
    return equivalent(name, "", operator_named(name).equivalent.function)


def attention_case(key_heads):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 5, 8, requires_grad=True) for heads in (4, key_heads, key_heads))
    expected = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3, enable_gqa=True)
    grad = torch.randn_like(expected)
    return (
        [each.detach() for each in (q, k, v)],
        expected,
        grad,
        torch.autograd.grad(expected, (q, k, v), grad),
    )


@pytest.mark.parametrize("kind", ["flash", "efficient", "cudnn"])
def test_fused_attention(kind):
    (q, k, v), expected, grad, expected_grads = attention_case(4)
    name = f"aten::_scaled_dot_product_{kind}_attention"
    out, sums, *rest = stand_in(name)(
        q, k, v, *([] if kind == "flash" else [None, True]), 0.0, True, scale=0.3
    )
    saved = {
        "flash": (out, sums, None, None, 5, 5, 0.0, True, None, None),
        "efficient": (None, out, sums, None, None, 0.0, [True] * 4, True),
        "cudnn": (out, sums, None, None, None, None, None, 5, 5, 0.0, True),
    }[kind]
    grads = stand_in(f"{name}_backward")(grad, q, k, v, *saved, scale=0.3)
    assert_close((out, *grads[:3]), (expected, *expected_grads))
    assert 2 + len(rest) == len(getattr(aten, name[6:]).default._schema.returns)


def test_grouped_query_attention():
    (q, k, v), expected, _, _ = attention_case(2)
    assert_close(
        stand_in("aten::_scaled_dot_product_flash_attention")(q, k, v, 0.0, True, scale=0.3)[0], expected
    )


def test_cudnn_batch_norm():
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((4, 3, 2, 2), (3,), (3,)))
    expected, grad = functional.batch_norm(x, None, None, weight, bias, True), torch.randn(4, 3, 2, 2)
    with torch.no_grad():
        out, mean, scale, reserve = stand_in("aten::cudnn_batch_norm")(
            x, weight, bias, None, None, True, 0.1, 1e-5
        )
        grads = stand_in("aten::cudnn_batch_norm_backward")(
            x, grad, weight, None, None, mean, scale, 1e-5, reserve
        )
    assert_close((out, *grads), (expected, *torch.autograd.grad(expected, (x, weight, bias), grad)))


def test_cudnn_lstm():
    lstm, x, state = torch.nn.LSTM(3, 4, 2), torch.randn(5, 2, 3, requires_grad=True), torch.zeros(2, 2, 4)
    expected, weights, settings = (
        lstm(x)[0],
        list(lstm.parameters()),
        (2, 4, 0, 2, False, 0.0, True, False, [], None),
    )
    with torch.no_grad():
        out = stand_in("aten::_cudnn_rnn")(x, weights, 4, None, state, state, *settings)[0]
        grads = stand_in("aten::_cudnn_rnn_backward")(
            x, weights, 4, None, state, state, out, out, None, None, *settings
        )
    assert_close((out, grads[0], *grads[3]), (expected, *torch.autograd.grad(expected, (x, *weights), out)))


def test_onednn_lstm_layer():
    lstm, x, state = torch.nn.LSTM(3, 4), torch.randn(5, 2, 3), torch.zeros(2, 4)
    assert_close(stand_in("aten::mkldnn_rnn_layer")(x, *lstm.parameters(), state, state)[0], lstm(x)[0])


def test_fused_gru_cell():
    cell, x, hidden = torch.nn.GRUCell(3, 4, bias=False), torch.randn(2, 3), torch.randn(2, 4)
    out, saved = stand_in("aten::_thnn_fused_gru_cell")(
        x @ cell.weight_ih.T, hidden @ cell.weight_hh.T, hidden
    )
    input_grad = stand_in("aten::_thnn_fused_gru_cell_backward")(torch.ones(2, 4), saved, False)[0]
    expected = cell(x, hidden)
    assert_close((out, input_grad.T @ x), (expected, *torch.autograd.grad(expected.sum(), cell.weight_ih)))


def test_table_lookup_and_its_update():
    weights, indices, offsets = torch.arange(24.0), torch.tensor([0, 2, 1, 1]), torch.tensor([0, 2, 2, 3, 4])
    tables, before = (2, 3, 4, 0, "sgd"), weights.view(6, 4).clone()
    pooled = stand_in("torchtwin::table_lookup")(weights, indices, offsets, None, None, *tables, 8, 0)
    assert_close(
        pooled,
        torch.stack([torch.cat((before[0] + before[2], before[4])), torch.cat((before[0] * 0, before[4]))]),
    )
    stand_in("torchtwin::table_lookup_backward")(
        torch.ones(2, 8), weights, indices, offsets, None, *tables, 0
    )
    assert_close((before - weights.view(6, 4))[:, 0], torch.tensor([0.01, 0, 0.01, 0, 0.02, 0]))


@pytest.mark.gpu
def test_cpu_attention_on_a_gpu():
    inputs, expected, grad, expected_grads = attention_case(4)
    inputs, name = [each.cuda() for each in inputs], "aten::_scaled_dot_product_flash_attention_for_cpu"
    out, sums = stand_in(name)(*inputs, 0.0, True, scale=0.3)
    grads = stand_in(f"{name}_backward")(grad.cuda(), *inputs, out, sums, 0.0, True, scale=0.3)
    assert_close((out, *grads), (expected, *expected_grads), check_device=False, atol=1e-2, rtol=1e-2)
