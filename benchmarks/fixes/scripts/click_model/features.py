"""Click logs, and the features that Python makes of them."""

import numpy as np
import torch

TABLES, HISTORY, DENSE, ROWS = 8, 12, 64, 5000


def make_log(count):
    rng = np.random.default_rng(0)
    return [
        {
            "dense": rng.random(DENSE, dtype=np.float32),
            "ids": rng.integers(ROWS, size=TABLES),
            "history": rng.integers(ROWS, size=HISTORY),
            "seen": int(rng.integers(1, HISTORY + 1)),
            "click": float(rng.random() < 0.25),
        }
        for _ in range(count)
    ]


def featurize(rows, device):
    dense = torch.tensor([np.log1p(row["dense"]) for row in rows]).to(device)
    ids = torch.LongTensor([row["ids"] for row in rows]).to(device)
    history = torch.tensor([row["history"] for row in rows])
    seen = torch.tensor([row["seen"] for row in rows])

    # One bag of recent items for each user, as EmbeddingBag wants them.
    recent = torch.empty(0, dtype=torch.long)
    offsets, start = [], 0
    for i in range(len(rows)):
        n = seen[i].item()
        recent = torch.cat([recent, history[i, :n]])
        offsets.append(start)
        start += n
    clicks = torch.tensor([row["click"] for row in rows]).to(device)
    return dense, ids, recent.to(device), torch.tensor(offsets).to(device), clicks
