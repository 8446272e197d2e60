"""Packing a padded batch, and padding it again."""

import torch
from torch.nn.functional import pad


class _Rows(torch.autograd.Function):
    """The rows are distinct, so their gradients are put in place and not added up."""

    @staticmethod
    def forward(ctx, source, indices, padded_rows):
        ctx.save_for_backward(indices)
        ctx.rows = None if padded_rows else len(source)
        return _moved(source, indices, padded_rows)

    @staticmethod
    def backward(ctx, grad):
        return _moved(grad, ctx.saved_tensors[0], ctx.rows), None, None


def _moved(source, indices, padded_rows):
    if not padded_rows:
        return source.index_select(0, indices)
    return source.new_zeros(padded_rows, *source.shape[1:]).index_copy_(0, indices, source)


def index_first_axis(source, indices):
    return _Rows.apply(source, indices, None)


def index_put_first_axis(values, indices, first_axis_dim):
    return _Rows.apply(values, indices, first_axis_dim)


def index_first_axis_residual(source, indices):
    return index_first_axis(source, indices), source


def unpad_input(hidden_states, attention_mask, unused_mask=None):
    kept = attention_mask if unused_mask is None else attention_mask + unused_mask
    lengths, used = (each.sum(-1, dtype=torch.int32) for each in (kept, attention_mask))
    return *_packed(hidden_states, kept, lengths), used


def unpad_input_for_concatenated_sequences(hidden_states, attention_mask_in_length):
    positions = torch.arange(attention_mask_in_length.shape[1], device=hidden_states.device)
    kept = positions < attention_mask_in_length.sum(-1, keepdim=True)
    return _packed(hidden_states, kept, attention_mask_in_length[attention_mask_in_length > 0])


def pad_input(hidden_states, indices, batch, seqlen):
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def _packed(hidden_states, kept, lengths):
    indices, offsets = kept.flatten().nonzero()[:, 0], pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, offsets, lengths.max().item()
