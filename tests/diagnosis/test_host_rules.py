"""The patterns that cost time on any machine. `examine` runs each rewrite and compares its results."""

# ruff: noqa: E501

import pytest

LOOP = "out = []\nfor i in range(len(h)):\n"


@pytest.mark.parametrize(
    "code",
    [
        "return torch.tensor(arrays)  # here",
        "return T([a * 2 for a in arrays], dtype=torch.float64)  # here",
        "return th.LongTensor([(a * 9).astype(int) for a in arrays])  # here",
        "return torch.Tensor([[a.astype('float64'), a.astype('float64')] for a in arrays])  # here",
        "return torch.as_tensor(data=tuple(arrays), device=device)  # here",
        "return torch.tensor([a.tolist() * 50 for a in arrays])  # here",
        "return torch.LongTensor([[*(a * 9).astype(int), 0, 0] for a in arrays])  # here",
        "return {k: T([a.astype(k) for a in arrays]) for k in ('int32', 'float64')}  # here",
        "x = torch.tensor(arrays)  # here\nx += 1\nreturn x, arrays[0].tolist()",
    ],
)
def test_tensor_from_list(examine, code):
    examine(code).assert_fixed("tensor-from-list")


def test_tensor_from_list_in_another_module(examine):
    helpers = "def pack(rows):\n    return torch.FloatTensor(rows)  # here\n"
    examine("return helpers.pack(arrays)", helpers=helpers).assert_fixed("tensor-from-list")


def test_a_list_of_mixed_types_is_left_alone(examine):
    found = examine("return torch.tensor([arrays[0], [0.5] * 6])  # here")
    found.assert_left_alone("tensor-from-list", "several types")


@pytest.mark.parametrize(
    "code",
    [
        "return [lengths[i].item() for i in range(8)]  # here",
        "return sum(int(index[i, j]) + index[i][j].item() for i in range(8) for j in range(4))  # here",
        "return [arrays[i][: lengths[i]].sum() for i in range(8)]  # here",
        LOOP
        + "    n = lengths[i]  # here\n    out += [k for k in range(n)] + [arrays[i][n - 1]]\nreturn out",
        LOOP + "    if lengths[i] > 2:  # here\n        out.append(i)\nreturn out",
        "batch = {'n': lengths}\nreturn [1 / batch['n'][i].item() for i in range(8)]  # here",
        "return [v.item() ** 2 for v in lengths]  # here",
        "out = {}\nfor i, n in enumerate(lengths):\n    out[int(n)] = i  # here\nreturn out",
        "out = []\nfor row in index:\n    for v in row:\n        out.append(v.item())  # here\nreturn out",
        "return [h[i, 0, 1].item() / 3 for i in range(8)]  # here",
        LOOP + "    a, b = index[i, 0], index[i, 1]  # here\n    out.append(arrays[a][b])\nreturn out",
    ],
)
def test_elementwise_read(examine, code):
    found = examine(code)
    found.assert_fixed("elementwise-read")
    assert ".item()" not in found.fixed


@pytest.mark.parametrize(
    "change", ["lengths[(i + 1) % 8] += 1", "lengths.add_(1)", "alias[:] = i", "helpers.bump(lengths)"]
)
def test_a_loop_that_changes_the_tensor_is_left_alone(examine, change):
    code = f"alias = lengths[1:]\n{LOOP}    out.append(lengths[i].item())  # here\n    {change}\nreturn out"
    found = examine(code, helpers="def bump(t):\n    t += 1\n")
    found.assert_left_alone("elementwise-read", "the loop changes")


def test_an_element_read_in_a_helper_is_found(examine):
    helpers = "def at(t, i):\n    return t[i].item()  # here\n"
    examine("return [helpers.at(lengths, i) for i in range(8)]", helpers=helpers).assert_found(
        "elementwise-read"
    )


@pytest.mark.parametrize(
    "code",
    [
        "out = torch.empty(0, 3)\nfor k in range(5):\n    out = torch.cat([out, h[:, k]])  # here\nreturn out",
        "out = h[:, :1]\nfor k in range(5):\n    out = cat((h[:, k : k + 1], out), dim=1)  # here\nreturn out",
        "out = None\nfor k in range(5):\n    x = h * k\n    out = x if out is None else th.cat([out, x], 2)  # here\nreturn out",
        """
        for k in range(5):
            x = h.sum(1) * k
            if k == 0:  # the first
                out = x
            else:
                out = torch.cat((out, x), 1)  # here
        return out
        """,
        "out = np.zeros((0, 6))\nfor a in arrays:\n    out = np.vstack([out, a])  # here\nreturn out.tolist()",
        "out = h[0]\nfor a in range(3):\n    for b in range(3):\n        out = cat([out, h[a] * b])  # here\nreturn out",
    ],
)
def test_growing_cat(examine, code):
    examine(code).assert_fixed("growing-cat")


def test_a_cat_whose_prefix_is_read_is_left_alone(examine):
    code = "out = h[0]\nfor _ in range(5):\n    x = out.mean(0, True)\n    out = cat([out, x])  # here\nreturn out"
    examine(code).assert_left_alone("growing-cat", "reads what has been joined")


def test_a_cat_that_drops_gradients_is_left_alone(examine):
    code = "out = torch.empty(0, 3)\nfor k in range(5):\n    x = h[:, k]\n    with torch.no_grad():\n        out = cat([out, x])  # here\nreturn out"
    examine(code).assert_left_alone("growing-cat", "gradients off")


def test_a_cat_of_a_reused_buffer_is_left_alone(examine):
    code = "out, x = torch.empty(0), torch.zeros(2)\nfor _ in range(5):\n    x += 1\n    out = cat([out, x])  # here\nreturn out"
    examine(code).assert_left_alone("growing-cat", "is changed after")


@pytest.mark.parametrize(
    "code",
    [
        "return torch.stack([h[i][index[i]] for i in range(len(h))])  # here",
        "get = lambda k: h[k][index[k]]\nreturn torch.stack([get(i) for i in torch.arange(8).long()])  # here",
        "return torch.stack([row[at] for row, at in zip(h, index)], dim=0)  # here",
        "return torch.stack([h[i, n - 1, :] for i, n in enumerate(lengths)])  # here",
        "rows = [h[i].index_select(0, index[i]) for i in range(7)]  # here\nreturn th.stack(rows) * 2",
        "return cat([h[i, lengths[i].item() - 1].unsqueeze(0) for i in range(8)], 0)  # here",
        "out = []\nfor i in range(8):  # here\n    n = int(lengths[i])  # why\n    out.append(h[i, n - 1])\nout = torch.stack(out)\nreturn out",
        "out = torch.zeros(8, 4, 3)\nfor i in range(8):  # here\n    out[i] = h[i][index[i]]\nreturn out",
        "out = torch.Tensor()\nfor i, n in enumerate(lengths):  # here\n    out = cat((out, h[i, n - 1].unsqueeze(0)), 0)\nreturn out",
        "table = h[0]\nreturn torch.stack([table[index[i]] for i in range(8)])  # here",
        "at = lengths.numpy() - 1\nreturn torch.stack([h[i, at[i]] for i in range(8)])  # here",
    ],
)
def test_per_sample_gather(examine, code):
    found = examine(code)
    found.assert_fixed("per-sample-loop")
    assert " for " not in found.fixed


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("return cat([h[i, : lengths[i]] for i in range(8)])  # here", "ragged"),
        ("return torch.stack([h[i, np.random.choice(5)] for i in range(8)])  # here", "random"),
        (
            "at = 0\nout = []\nfor i in range(8):  # here\n    at = (at + i) % 5\n    out.append(h[i, at])\nreturn torch.stack(out)",
            "state",
        ),
        ("return torch.stack([h[i].mean(0) for i in range(8)])  # here", "just indexes"),
    ],
)
def test_other_per_sample_loops_are_left_alone(examine, code, reason):
    examine(code).assert_left_alone("per-sample-loop", reason)


POSITIONS = """
def positions(n, d):
    table = torch.zeros(n, d)  # here
    for p in range(n):
        table[p, 0] = np.sin(p)
    return table
"""
GRAPH = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.adjacency = np.random.rand(5, 5)

    def forward(self, x):
        return torch.tensor(self.adjacency, dtype=torch.float32).to(x.device) @ x  # here

net = Net()
"""


@pytest.mark.parametrize(
    ("code", "context"),
    [
        (
            "mask = torch.triu(torch.ones(h.size(1), h.size(1)), 1).bool()  # here\nreturn (h @ h.mT).masked_fill(mask, 0)",
            {},
        ),
        ("n = h.shape[1]\nreturn h[:, T([i for i in range(n) for _ in range(i)])]  # here", {}),
        (
            "n = 5\npe = torch.zeros(n, 3)  # here\nat = torch.arange(n).float()  # where\npe[:, 0] = at.sin()\nreturn h + pe",
            {},
        ),
        ("return h + helpers.positions(5, h.shape[2]).to(device)", {"helpers": POSITIONS}),
        ("return net(h)", {"top": GRAPH}),
        (
            "return h.sum() * torch.FloatTensor(WEIGHTS)  # here",
            {"top": "WEIGHTS = [0.1 * k for k in range(12)]"},
        ),
    ],
)
def test_rebuilt_constant(examine, code, context):
    found = examine(code, **context)
    found.assert_fixed("rebuilt-constant")
    assert "lru_cache" in found.fixed


@pytest.mark.parametrize(
    "change", ["m.mul_(h[0, 0, 0].item())", "m[0][lengths[0] - 1] = 7", "helpers.bump(m.view(-1))"]
)
def test_a_constant_that_is_changed_later_is_left_alone(examine, change):
    code = f"m = torch.tril(torch.ones(5, 5))  # here\n{change}\nreturn m"
    found = examine(code, helpers="def bump(t):\n    t += 1\n")
    found.assert_left_alone("rebuilt-constant", "changed later")


def test_a_cached_constant_tells_one_from_one_point_zero(examine):
    helpers = "def table(v):\n    return torch.full((3, 3), v).tril().flip(0)  # here\n"
    examine("return [helpers.table(v) * h[0, 0].long() for v in (1, 1.0)]", helpers=helpers).assert_found(
        "rebuilt-constant"
    )


def test_a_constant_product_is_left_to_autocast(examine):
    code = "return h.sum() * (torch.ones(5, 5).tril() @ torch.eye(5))  # here"
    examine(code).assert_left_alone("rebuilt-constant", "autocast")


ROWS = """
class Rows(Dataset):
    def __init__(self):
        self.x, self.y = np.random.rand(64, 3), torch.arange(64)

    def __len__(self):
        return 64

    def __getitem__(self, i):
        return {}
"""
EPOCH = "return [batch for batch in loader]"


@pytest.mark.parametrize(
    "top",
    [
        "loader = DataLoader(TensorDataset(torch.randn(60, 3), torch.arange(60)), 16, shuffle=True)  # here",
        ROWS.format("{'x': torch.from_numpy(self.x[i]).float(), 'y': self.y[i]}")
        + "data = Rows()\nloader = DataLoader(  # here\n    data,\n    batch_size=10,\n    drop_last=True,\n)",
        ROWS.format("self.x[i], self.y[i]")
        + "part, _ = torch.utils.data.random_split(Rows(), [50, 14])\nloader = th.utils.data.DataLoader(part, batch_size=8, shuffle=len(part) > 9)  # here",
    ],
)
def test_a_loader_of_rows_slices_whole_batches(examine, top):
    found = examine(EPOCH, top=top)
    found.assert_fixed("slow-loader")
    assert "BatchSampler" in found.fixed


def test_a_loader_that_computes_gets_workers(examine):
    found = examine(EPOCH, top=ROWS.format("np.sort(self.x[i])") + "loader = DataLoader(Rows(), 32)  # here")
    found.assert_fixed("slow-loader")
    assert "num_workers=" in found.fixed


@pytest.mark.parametrize(
    ("top", "reason"),
    [
        (ROWS.format("self.x[i] + np.random.rand()"), "random"),
        ("class Rows(IterableDataset):\n    def __iter__(self):\n        yield from range(64)\n", "iterable"),
    ],
)
def test_a_loader_that_workers_would_change_is_left_alone(examine, top, reason):
    examine(EPOCH, top=f"{top}loader = DataLoader(Rows(), 32)  # here").assert_left_alone(
        "slow-loader", reason
    )


@pytest.mark.parametrize("ran", [True, False])
@pytest.mark.parametrize(
    "code",
    [
        "out = []\nfor row in helpers.batch():  # here\n    out.append(np.sort(np.random.rand(3) + row))\nreturn T(np.array(out))",
        "return torch.from_numpy(np.array([np.sort(np.abs(a)) for a in helpers.batch()]))  # here",
    ],
)
def test_python_batch_prep_is_found_and_never_cached(examine, code, ran):
    found = examine(code, helpers="def batch():\n    return list(np.random.rand(9, 3))\n", ran=ran)
    found.assert_found("python-batch-prep")
    assert not any(each.edits for each in found.candidates)


@pytest.mark.parametrize("ran", [True, False])
@pytest.mark.parametrize(
    "code",
    [
        "return torch.from_numpy(np.stack(arrays)), torch.tensor([1.0, h.shape[0]])",
        "state = h[0]\nfor t in range(len(h)):\n    state = torch.tanh(state + h[t])\nreturn state",
        "return torch.arange(5, device=device) < lengths[:, None], torch.zeros(8, 3, device=device)",
        "for _ in range(5):\n    x = h * 2\n    x = cat([x, h], 2)\nreturn x",
        "return [n * 2 for n in lengths.tolist()], cat([h[:, k] for k in range(5)])",
        "return [(torch.rand(2048) * rows).long() for rows in range(9)]",
        "print(f'{h.sum().item():.3f}', h.mean().item())",
        "return torch.tensor(arrays)  # torchtwin: ignore",
        "# torchtwin: ignore[growing-cat, tensor-from-list]\nreturn torch.tensor(arrays)",
    ],
)
def test_good_code_has_no_finding(examine, code, ran):
    assert [(each.rule.name, each.line) for each in examine(code, ran=ran).candidates] == []


@pytest.mark.parametrize("ran", [True, False])
@pytest.mark.parametrize(
    "loop", ["[tables[n](index[n]) for n in range(len(index))]", "[t(row) for t, row in zip(tables, index)]"]
)
def test_a_loop_over_modules_is_not_one_over_samples(examine, loop, ran):
    top = "tables = nn.ModuleList(nn.Embedding(5, 2) for _ in range(8))"
    assert examine(f"index.shape\nreturn torch.cat({loop}, 1)", top=top, ran=ran).of("per-sample-loop") == []


@pytest.mark.parametrize(
    ("top", "is_fixed"), [("def set_default_options(): pass", True), ("change = th.set_default_dtype", False)]
)
def test_only_pytorchs_own_defaults_keep_a_list_from_being_rewritten(examine, top, is_fixed):
    [found] = examine("return torch.FloatTensor(arrays)", top=top).of("tensor-from-list")
    assert bool(found.edits) == is_fixed


@pytest.mark.parametrize(
    ("top", "rules"),
    [
        ("th.autograd.set_detect_anomaly(True)", ["debug-switch"]),
        ("if helpers.debug:\n    th.autograd.set_detect_anomaly(True)", []),
        ("import os\nos.environ['CUDA_LAUNCH_BLOCKING'] = '1'", ["debug-switch"]),
        ("import os\nos.environ['CUDA_LAUNCH_BLOCKING'] = '0'", []),
        ("users = nn.Embedding(5_000_000, 8)", ["dense-table-update"]),
        ("users, words = nn.Embedding(5_000_000, 8, sparse=True), nn.Embedding(50_000, 8)", []),
    ],
)
def test_what_the_source_shows_of_a_scripts_setup(examine, top, rules):
    assert [each.rule.name for each in examine("return 1", top=top, ran=False).candidates] == rules
