"""The patterns that cost time on a GPU, run on the fake device and read from the source alone."""

# ruff: noqa: E501

import pytest

TRAINING = "total, seen = 0.0, []\nfor k in range(4):\n    loss = (h * k).mean()\n    loss.backward()\n"
NET = "model = nn.Linear(3, 2).to(device)"

FOUND = [
    ("branch-on-tensor", "if torch.isnan(h).any():  # here\n    return 1"),
    ("branch-on-tensor", "return h if h.norm().item() < 9 else h / 2  # here"),
    ("branch-on-tensor", "return h.sum() / max(lengths.sum(), 1)  # here"),
    ("branch-on-tensor", "assert not th.equal(h, h * 2)  # here"),
    ("data-dependent-shape", "return h[h > 0].mean()  # here"),
    ("data-dependent-shape", "keep = lengths.gt(2)\nreturn h[keep, 0]  # here"),
    ("data-dependent-shape", "return [th.unique(row) for row in index.split(4)]  # here"),
    ("data-dependent-shape", "return lengths.nonzero()  # here"),
    ("host-index", "return h[:, [0, 2]]  # here"),
    ("host-index", "order = np.random.permutation(8)\nreturn h[order]  # here"),
    ("host-index", "return h[torch.arange(8), lengths - 1]  # here"),
    (
        "numpy-round-trip",
        "x = h.detach().cpu().numpy()  # here\ny = np.exp(x)\nreturn torch.from_numpy(y).to(device)",
    ),
    ("numpy-round-trip", "return T(np.sort(lengths.cpu().numpy()), device=device)  # here"),
    ("forced-sync", "torch.cuda.synchronize()  # here\nreturn 1"),
    ("forced-sync", "if device.type == 'cuda':\n    th.cuda.empty_cache()  # here"),
    ("unused-autograd", "model.eval()\nreturn [model(h).argmax(-1) for _ in range(2)]  # here"),
    ("unused-autograd", TRAINING + "    total += loss  # here"),
    ("unused-autograd", TRAINING + "    seen.append(loss)  # here"),
    ("scalar-readback", TRAINING + "    value = loss.item()  # here\n    total += value"),
    (
        "scalar-readback",
        TRAINING + "    total += (h.argmax(-1).cpu() == torch.randint(3, (8, 5))).sum().item()  # here",
    ),
    ("create-then-move", "return torch.zeros(8, 3).cuda()  # here"),
    ("scalar-readback", TRAINING + "    total += loss.item()  # here\nreturn total"),
    ("blocking-upload", "return torch.from_numpy(np.stack(arrays)).to(device)  # here"),
    ("host-index", "present = np.where(np.stack(arrays)[:, :5] > 0.5)\nreturn h[present]  # here"),
    ("scalar-readback", TRAINING + "    value = loss.detach().cpu().numpy()  # here\n    total += value * 8"),
    ("scalar-readback", TRAINING + "    total = loss.item() if not total else total + loss.item()  # here"),
]


@pytest.mark.parametrize("ran", [True, False])
@pytest.mark.parametrize(("rule", "code"), FOUND)
def test_found(examine, rule, code, ran):
    found = examine(code, top=NET, gpu=True, ran=ran)
    found.assert_found(rule)
    assert [each.rule.name for each in found.candidates] == [rule]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rule", "code"), [each for each in FOUND if each[0] not in ("forced-sync", "unused-autograd")]
)
def test_a_real_gpu_does_wait_there_and_a_rewrite_ends_that(examine, rule, code):
    found = examine(code, top=NET, gpu="real")
    found.assert_found(rule)
    before, after = found.syncs
    assert before > after if found.of(rule)[0].edits else before > 0


@pytest.mark.parametrize(
    ("rule", "helper"),
    [
        ("branch-on-tensor", "return t * 2 if t.sum() > 0 else t  # here"),
        ("data-dependent-shape", "return t.masked_select(t > 0)  # here"),
        ("host-index", "return t[list(range(3))]  # here"),
        ("forced-sync", "torch.cuda.current_stream().synchronize()  # here"),
        ("numpy-round-trip", "return torch.as_tensor(t.detach().cpu().numpy() * 2).cuda()  # here"),
    ],
)
def test_found_in_another_module(examine, rule, helper):
    found = examine("return helpers.work(h)", helpers=f"def work(t):\n    {helper}\n", gpu=True)
    found.assert_found(rule)
    assert bool(found.of(rule)[0].edits) == (rule == "host-index")


@pytest.mark.parametrize(
    "code",
    [
        TRAINING + "    total += loss.item()  # here\nreturn total",
        TRAINING + "    total = total + float(loss.detach()) * len(h) / 3  # here\nreturn total",
        TRAINING + "    seen.append(loss.detach().cpu().item())  # here\nreturn seen",
        "n = 0\nfor k in range(4):\n    n += (lengths[k % 1] * 0 + 99).byte().item()  # here\nreturn n",
        "n = 0\nfor k in range(4):\n    n += (lengths == k).sum().item() * 2  # here\nreturn n",
        "n = 0.0\nfor k in range(4):\n    n += (lengths == k).any().item()  # here\nreturn n",
        "total, right = 0.0, 0\nfor k in range(4):\n    right += (lengths == k).sum().item()  # here\nreturn right",
        TRAINING
        + "    total += loss.item()  # here\n    if k == 9:\n        print(f'{total:.3f}')\n        total = 0\nreturn total",
    ],
)
def test_scalar_readback(examine, code):
    examine(code, gpu=True).assert_fixed("scalar-readback")


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ("    total += loss.item()  # here\n    if total > 99:\n        break", "control flow"),
        ("    total += loss.bfloat16().item()  # here", "bfloat16"),
        ("    total += loss.item()  # here\n    print(total)", "every step"),
        ("    total += loss.item() * np.float32(0.1)  # here", "NumPy"),
        ("    total += loss.item()  # here\n    total //= 2", "something else"),
        ("    seen.append(loss.item())  # here\nseen.append(None)", "what else"),
    ],
)
def test_a_total_that_must_stay_on_the_host_is_left_alone(examine, ending, reason):
    examine(TRAINING + ending, gpu=True).assert_left_alone("scalar-readback", reason)


@pytest.mark.parametrize(
    "code",
    [
        "return torch.zeros(len(h), 3).to(device)  # here",
        "return th.arange(lengths[0].item()).long().unsqueeze(0).cuda()  # here",
        "x = torch.ones((2, 3), dtype=torch.int32)  # here\nx = x.to(h.device)\nx += lengths[0]\nreturn x",
        "x = torch.full(  # here\n    (2, 3),\n    0.5,\n).to(device, torch.float64)\nreturn x",
    ],
)
def test_create_then_move(examine, code):
    examine(code, gpu=True).assert_fixed("create-then-move")


def test_a_total_that_an_exception_could_leave_on_the_device_is_left_alone(examine):
    code = "total = 0\ntry:\n    for k in range(4):\n        total += h.sum().item()  # here\nexcept KeyboardInterrupt:\n    pass\nreturn total"
    examine(code, gpu=True).assert_left_alone("scalar-readback", "exception")


@pytest.mark.parametrize(
    "unguarded",
    [
        "early = lengths.to('cpu', non_blocking=True)",
        "staging.copy_(h[0, 0].detach(), non_blocking=True)",
        "staging.normal_()\nx = staging.to(device, non_blocking=True)",
        "side = torch.cuda.Stream()",
    ],
)
def test_a_wait_that_other_code_may_count_on_stays(examine, unguarded):
    code = f"{unguarded}\n{TRAINING}    total += loss.item()  # here"
    found = examine(code, top="staging = torch.zeros(3).pin_memory()", gpu=True)
    found.assert_left_alone("scalar-readback", "may count on")


def test_a_view_that_stays_on_the_host_keeps_its_tensor_there(examine):
    code = "x = torch.ones(lengths[0].item())  # here\ny = x.view(1, -1)\nz = y.to(device)\nreturn z, y.numpy().tolist()"
    examine(code, gpu=True).assert_left_alone("create-then-move", "used again")


def test_a_batch_that_is_written_after_its_upload_is_left_alone(examine):
    top = "loader = DataLoader(list(torch.randn(8, 3)), batch_size=4, pin_memory=True)"
    code = "for x in loader:\n    first = x.to(device)  # here\n    x.mul_(2)\nreturn first"
    examine(code, top=top, gpu=True).assert_left_alone("blocking-upload", "filled again")
    code = "for x in loader:\n    x = x.to(device)  # here\n    x.mul_(2)\nreturn x"
    examine(code, top=top, gpu=True).assert_fixed("blocking-upload")


def test_what_is_set_up_once_is_no_finding_in_the_source(examine):
    code = "if step.table is None:\n    step.table = torch.rand(3).to(device)"
    assert examine(code, ran=False).candidates == []


@pytest.mark.parametrize(
    ("options", "batch", "is_fixed"),
    [
        ("", "x", True),
        ("", "(x * 2)", False),
        (", collate_fn=torch.stack", "x", False),
        (", pin_memory=0", "x", False),
    ],
)
def test_an_upload_stops_blocking_only_if_it_is_pinned(examine, options, batch, is_fixed):
    top = f"loader = DataLoader(list(torch.randn(8, 3)), batch_size=4{options})"
    found = examine(f"return [{batch}.to(device).sum() for x in loader]  # here", top=top, gpu=True)
    found.assert_found("blocking-upload")
    assert ("pin_memory=torch" in found.fixed, "non_blocking" in found.fixed) == (is_fixed, is_fixed)


ORDER = "nn.Linear(1, 1).to(device)\norder = np.array([2, 0, 1])"


@pytest.mark.parametrize(
    ("code", "fixed"),
    [
        ("return h[torch.arange(8), lengths - 1]", "torch.arange(8, device=h.device)"),
        (
            "return h[np.arange(2, 8), range(1)]",
            "h[torch.arange(2, 8, device=h.device), torch.arange(1, device=",
        ),
        ("rows = torch.arange(len(h))\nreturn h[rows, lengths - 1]", "len(h), device=h.device)"),
        ("return h[lengths.argsort().cpu()]", "h[lengths.argsort()]"),
        ("return h[order]", "order = torch.as_tensor(np.array([2, 0, 1]), device=device)"),
    ],
)
def test_indices_move_to_the_device(examine, code, fixed):
    found = examine(f"{code}  # here", top=ORDER, gpu=True)
    found.assert_fixed("host-index")
    assert fixed in found.fixed


def test_indices_that_the_host_uses_too_stay_there(examine):
    found = examine("return h[order], np.stack(arrays)[order]  # here", top=ORDER, gpu=True)
    found.assert_left_alone("host-index", "the host uses them too")


@pytest.mark.parametrize(
    ("code", "fixed"),
    [
        (
            "model.eval()\nreturn torch.cat([\n    model(h).argmax(-1) for _ in range(2)])  # here",
            "no_grad():\n        return torch.cat([\n",
        ),
        ("target = model(h).detach()  # here\nreturn target", "no_grad():\n        target ="),
        (TRAINING + "    total += loss  # here\nreturn float(total)", "total += loss.detach()"),
    ],
)
def test_unused_gradients_are_no_longer_recorded(examine, code, fixed):
    found = examine(code, top=NET, gpu=True)
    found.assert_fixed("unused-autograd")
    assert fixed in found.fixed


@pytest.mark.parametrize("ran", [True, False])
def test_a_name_that_holds_a_tensor_only_later_is_no_branch_on_one(examine, ran):
    code = "score = 'product'\nif score == 'sum':\n    score = h.sum()\nelif score != 'mean':\n    score = h.prod()"
    assert examine(code, gpu=True, ran=ran).candidates == []


def test_what_a_loader_collates_is_on_the_host(examine):
    top = "rows = torch.ones(8, 3)\ndef pick(places):\n    return rows[places]\n"
    assert examine("return list(DataLoader(range(8), 4, collate_fn=pick))", top=top).of("host-index") == []


@pytest.mark.parametrize(
    ("top", "reason"),
    [
        ("helpers.up(torch.ones(1)), helpers.up(nn.Linear(1, 1))", "not always a tensor"),
        ("def later():\n    return helpers.up(nn.Linear(1, 1))", "given a module"),
    ],
)
def test_a_helper_that_moves_modules_too_is_left_alone(examine, top, reason):
    helpers = "def up(x):\n    return x.cuda()  # here\n"
    found = examine("return helpers.up(torch.from_numpy(arrays[0]))", top=top, helpers=helpers, gpu=True)
    found.assert_left_alone("blocking-upload", reason)


def test_a_random_factory_is_left_alone(examine):
    found = examine("return torch.randn(3).to(device)  # here", gpu=True)
    found.assert_left_alone("create-then-move", "other numbers")


def test_an_upload_from_a_loader_is_pinned_and_does_not_block(examine):
    top = "loader = DataLoader(list(torch.randn(8, 3)), batch_size=4, num_workers=1)"
    found = examine("return [x.to(device) for x in loader]  # here", top=top, gpu=True)
    found.assert_fixed("blocking-upload")
    assert "x.to(device, non_blocking=True)" in found.fixed
    assert "pin_memory=torch.cuda.is_available()" in found.fixed


def test_an_upload_from_a_reused_buffer_is_left_alone(examine):
    code = "staging.copy_(torch.randn(3))\nreturn staging.to(device)  # here"
    found = examine(code, top="staging = torch.zeros(3).pin_memory()", gpu=True)
    found.assert_left_alone("blocking-upload", "filled again")


@pytest.mark.parametrize(
    "code",
    [
        "return h.to('cpu'), h.to(torch.float64), h.to(device)",
        "return torch.from_numpy(np.stack(arrays)).pin_memory().to(device, non_blocking=True)",
        "import time\ntorch.cuda.synchronize()\nstart = time.perf_counter()",
        "action = h.argmax().item()\nreturn arrays[action % 8].tolist()",
        "host = torch.rand(4)\nreturn host[host > 0.5], host[[0, 1]], 1 if host.sum() > 1 else 0",
        "model.eval()\nwith torch.no_grad():\n    return [model(h) for _ in range(2)]",
        "total = 0\nfor k in range(3):\n    loss = model(h).sum()\n    total = total + loss\ntotal.backward()",
        "if not cache:\n    cache.append(torch.triu(torch.ones(5, 5, device=device)))\nreturn cache[0]",
    ],
)
def test_good_code_has_no_finding(examine, code):
    found = examine(code, top=f"{NET}\ncache = []", gpu=True)
    assert [(each.rule.name, each.line) for each in found.candidates] == []
