"""However a router finds each expert's tokens, they are the ones that it was made to choose."""

import math

import pytest
import torch
from torch.nn.functional import one_hot

from torchtwin.fake_cuda.device import FakeDevice


def spread(scores, chosen, values):
    return torch.zeros_like(scores).scatter(1, chosen, values)


def by_assignment(scores, best, chosen):
    gates = torch.zeros_like(scores)
    gates[torch.arange(len(scores), device=scores.device)[:, None], chosen] = best
    return gates


WAYS = {
    "indices": lambda s, best, chosen: spread(s > 9, chosen, True),
    "scores": lambda s, best, chosen: spread(s, chosen, best) > 0,
    "renormalised": lambda s, best, chosen: (spread(s, chosen, best) / best.sum(1, True)).bfloat16() != 0,
    "nonzero": lambda s, best, chosen: spread(s, chosen, best.softmax(1)),
    "softmax": lambda s, best, chosen: torch.full_like(s, -math.inf).scatter_(1, chosen, best).softmax(1) > 0,
    "assigned": by_assignment,
    "threshold": lambda s, best, chosen: s >= best[:, -1:],
    "mirrored": lambda s, best, chosen: best.min(1, keepdim=True).values <= s,
    "strict": lambda s, best, chosen: s > s.topk(3).values[:, 2, None],
    "sorted": lambda s, best, chosen: s >= s.sort(descending=True).values[:, 1:2],
    "filled": lambda s, best, chosen: s.masked_fill(s < best[:, -1:], 0).bool(),
    "where": lambda s, best, chosen: ~(torch.where(s >= best[:, -1:], s, 0) == 0),
    "product": lambda s, best, chosen: (s * spread(s, chosen, 1.0)).T.contiguous().T > 0,
    "one_hot": lambda s, best, chosen: (one_hot(chosen, s.shape[1]) * best[..., None]).sum(1) > 0,
}


def loads(way, tokens, experts, device):
    scores = torch.rand(tokens, experts, device=device, requires_grad=True).add(1).softmax(1)
    routed = way(scores, *scores.topk(2))
    return [len(routed[:, expert].nonzero()) for expert in range(experts)]


@pytest.mark.parametrize("name", WAYS)
def test_each_token_goes_to_its_two_experts(name):
    assert sum(loads(WAYS[name], 16, 8, "cpu")) == 32
    with FakeDevice():
        assert loads(WAYS[name], 64, 16, "cuda") == [8] * 16
        assert loads(WAYS[name], 8192, 16, "cuda") == [1024] * 16


def test_masks_too_large_to_be_computed_are_followed_too():
    """As the experts of transformers find their tokens, and as Megatron counts them."""
    with FakeDevice():
        scores = torch.rand(32768, 256, device="cuda", requires_grad=True)
        chosen = scores.topk(2).indices
        mask = one_hot(chosen, 257).permute(2, 1, 0)
        assert len(torch.greater(mask.sum((-1, -2)), 0).nonzero()) == 256
        assert len(torch.where(mask[7])[0]) == 256
        assert spread(scores, chosen, 1).bool().sum(0).tolist() == [256] * 256
