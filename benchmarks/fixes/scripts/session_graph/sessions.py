"""Click sessions, and the graph of each one."""

import numpy as np


def make_sessions(count, n_items, max_len):
    rng = np.random.RandomState(0)
    lengths = rng.randint(3, max_len + 1, count)
    sessions = [list(rng.zipf(1.3, n) % (n_items - 1) + 1) for n in lengths]
    return sessions, rng.randint(1, n_items, count)


class Data:
    def __init__(self, sessions, targets, max_len):
        self.targets = targets
        self.graphs = [self.build_graph(s, max_len) for s in sessions]

    def build_graph(self, session, max_len):
        padded = np.array(session + [0] * (max_len - len(session)))
        nodes, alias = np.unique(padded, return_inverse=True)
        edges = np.zeros((max_len, max_len))
        edges[alias[: len(session) - 1], alias[1 : len(session)]] = 1
        a_in = edges / np.maximum(edges.sum(0), 1)
        a_out = edges.T / np.maximum(edges.sum(1), 1)
        items = np.pad(nodes, (0, max_len - len(nodes)))
        return alias, np.concatenate([a_in, a_out]).T, items, (padded > 0).astype(int)

    def generate_batch(self, batch_size):
        order = np.random.permutation(len(self.targets))
        return np.split(order, len(order) // batch_size)

    def get_slice(self, index):
        alias_inputs, adjacency, items, mask = zip(*[self.graphs[i] for i in index], strict=True)
        return list(alias_inputs), list(adjacency), list(items), list(mask), self.targets[index]
