"""Next-item recommendation on session graphs."""

import numpy as np
import torch
from model import SessionGraph, forward, trans_to_cuda
from sessions import Data, make_sessions

N_ITEMS, MAX_LEN, BATCH, TOP_K = 2000, 20, 100, 20


def count_hits(top_items, targets):
    hits = 0
    for b in range(len(targets)):
        for k in range(TOP_K):
            if top_items[b, k].item() == targets[b] - 1:
                hits += 1
    return hits


def main():
    torch.manual_seed(0)
    np.random.seed(0)
    data = Data(*make_sessions(2000, N_ITEMS, MAX_LEN), MAX_LEN)
    model = trans_to_cuda(SessionGraph(N_ITEMS, 64))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    for epoch in range(200):
        total_loss, hits = 0.0, 0
        for index in data.generate_batch(BATCH):
            optimizer.zero_grad()
            targets, scores = forward(model, index, data)
            loss = torch.nn.functional.cross_entropy(scores, trans_to_cuda(torch.from_numpy(targets)) - 1)
            loss.backward()
            optimizer.step()
            total_loss += loss.item()
            hits += count_hits(scores.topk(TOP_K)[1], targets)
        print(f"epoch {epoch}: loss {total_loss:.6f}, {hits} hits")


if __name__ == "__main__":
    main()
