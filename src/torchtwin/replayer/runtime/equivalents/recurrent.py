"""Recurrent layers. Their saved state is private to each library, so a backward pass runs forward again."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_CUDNN_MODES: tuple[Any, ...] = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)
_LSTM = 2


def _gradients(run: Callable[..., Sequence[Any]], inputs: Sequence[Any], grads: Sequence[Any]) -> list[Any]:
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        pairs = [(out, grad) for out, grad in zip(run(*leaves), grads, strict=False) if grad is not None]
        torch.autograd.backward([out for out, _ in pairs], [grad.view_as(out) for out, grad in pairs])
    return [None if leaf is None else leaf.grad for leaf in leaves]


def _one_lstm_layer(input: Tensor, *weights_and_state: Tensor) -> Any:
    *weights, hidden, cell = weights_and_state
    has_biases = weights[2].dim() == 1
    state = (hidden[None], cell[None])
    output, hidden, cell = torch.lstm(
        input, state, weights[: 2 + 2 * has_biases], has_biases, 1, 0.0, True, False, False
    )
    return output, hidden[0], cell[0]


def mkldnn(*args: Any) -> Any:
    return *_one_lstm_layer(*args[:7]), None


def mkldnn_backward(*args: Any) -> Any:
    return _gradients(_one_lstm_layer, args[:7], args[10:13])


def _whole_rnn(
    input: Tensor, hidden: Tensor, cell: Any, weights: Sequence[Tensor], settings: Sequence[Any]
) -> Any:
    mode, _, _, layers, batch_first, dropout, train, both_ways, batch_sizes = settings
    has_biases = any(weight.dim() == 1 for weight in weights)
    common = (
        (hidden, cell) if mode == _LSTM else hidden,
        list(weights),
        has_biases,
        layers,
        dropout,
        train,
        both_ways,
    )
    if batch_sizes:
        return _CUDNN_MODES[mode](input, torch.tensor(batch_sizes), *common)
    return _CUDNN_MODES[mode](input, *common, batch_first)


def cudnn(
    input: Tensor, weights: list[Tensor], _: int, buffer: Any, hidden: Tensor, cell: Any, *args: Any
) -> Any:
    output, *state = _whole_rnn(input, hidden, cell, weights, args[:9])
    return output, state[0], state[1] if len(state) > 1 else None, None, buffer


def cudnn_backward(input: Tensor, weights: list[Tensor], *args: Any) -> Any:
    def run(input: Tensor, hidden: Tensor, cell: Any, *weights: Tensor) -> Any:
        return _whole_rnn(input, hidden, cell, weights, args[8:17])

    grads = _gradients(run, [input, *args[2:4], *weights], args[5:8])
    return *grads[:3], grads[3:]


def lstm_cell(input_gates: Tensor, hidden_gates: Tensor, cell: Tensor, *biases: Tensor | None) -> Any:
    gates = sum((bias for bias in biases if bias is not None), input_gates + hidden_gates).sigmoid()
    admit, forget, candidate, emit = gates.chunk(4, 1)
    cell = forget * cell + admit * (2 * candidate - 1)
    return emit * cell.tanh(), cell, gates


def lstm_cell_backward(
    hidden_grad: Any, cell_grad: Any, old: Tensor, new: Tensor, gates: Tensor, _: bool
) -> Any:
    admit, forget, candidate, emit = gates.chunk(4, 1)
    hidden_grad, squashed = torch.zeros_like(new) if hidden_grad is None else hidden_grad, new.tanh()
    total = hidden_grad * emit * (1 - squashed**2) + (0 if cell_grad is None else cell_grad)
    grads = (
        torch.cat((total * candidate, total * old, total * admit, hidden_grad * squashed), 1)
        * gates
        * (1 - gates)
    )
    return grads, total * forget, grads.sum(0)


def gru_cell(input_gates: Tensor, hidden_gates: Tensor, hidden: Tensor, *_: Any) -> Any:
    (reset, update, new), (old_reset, old_update, old_new) = input_gates.chunk(3, 1), hidden_gates.chunk(3, 1)
    reset, update = (reset + old_reset).sigmoid(), (update + old_update).sigmoid()
    new = (new + reset * old_new).tanh()
    return torch.lerp(new, hidden, update), torch.cat((reset, update, new, hidden, old_new), 1)


def gru_cell_backward(grad: Tensor, saved: Tensor, _: bool) -> Any:
    reset, update, new, hidden, old_new = saved.chunk(5, 1)
    new_grad = grad * (1 - update) * (1 - new**2)
    gates = (new_grad * old_new * reset * (1 - reset), grad * (hidden - new) * update * (1 - update))
    inputs, hiddens = torch.cat((*gates, new_grad), 1), torch.cat((*gates, new_grad * reset), 1)
    return inputs, hiddens, grad * update, inputs.sum(0), hiddens.sum(0)


def pack(input: Tensor, lengths: Tensor, batch_first: bool) -> Any:
    return torch.ops.aten._pack_padded_sequence(input, lengths.cpu(), batch_first)
