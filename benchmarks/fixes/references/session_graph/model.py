"""A gated graph network that scores the next item of a session."""

import numpy as np
import torch
from torch import nn


def trans_to_cuda(variable):
    if torch.cuda.is_available():
        return variable.cuda()
    return variable


class SessionGraph(nn.Module):
    def __init__(self, n_items, size):
        super().__init__()
        self.embedding = nn.Embedding(n_items, size)
        self.edge_in, self.edge_out = nn.Linear(size, size), nn.Linear(size, size)
        self.cell = nn.GRUCell(2 * size, size)
        self.query, self.key = nn.Linear(size, size), nn.Linear(size, size)
        self.weight, self.mix = nn.Linear(size, 1, bias=False), nn.Linear(2 * size, size)

    def forward(self, items, adjacency):
        hidden = self.embedding(items)
        n = adjacency.shape[1]
        incoming = adjacency[:, :, :n] @ self.edge_in(hidden)
        outgoing = adjacency[:, :, n:] @ self.edge_out(hidden)
        return self.cell(torch.cat([incoming, outgoing], 2).flatten(0, 1), hidden.flatten(0, 1)).view_as(
            hidden
        )

    def compute_scores(self, hidden, mask):
        last = hidden.gather(1, (mask.sum(1) - 1).view(-1, 1, 1).expand(-1, 1, hidden.size(2))).squeeze(1)
        alpha = self.weight(torch.sigmoid(self.query(last).unsqueeze(1) + self.key(hidden)))
        interest = (alpha * hidden * mask.unsqueeze(-1).float()).sum(1)
        return self.mix(torch.cat([interest, last], 1)) @ self.embedding.weight[1:].t()


def forward(model, index, data):
    *arrays, targets = data.get_slice(index)
    alias_inputs, adjacency, items, mask = (trans_to_cuda(torch.from_numpy(np.stack(a))) for a in arrays)
    adjacency = adjacency.float()
    hidden = model(items, adjacency)
    seq_hidden = hidden.gather(1, alias_inputs.unsqueeze(2).expand_as(hidden))
    return targets, model.compute_scores(seq_hidden, mask)
