"""What a profiler trace leaves out, against the execution trace of the same run, which has it."""

import re

import pytest
import torch
from torch import nn

from tests.formats.made_up import step_of
from tests.formats.recording import record, training_step
from tests.support import replayed_here
from torchtwin.formats.inputs import read_inputs
from torchtwin.ops import flops, moved_bytes

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def calls_named(pair, pattern):
    """Pairs of the true call and the one that was worked out."""
    true, guessed = (
        [op.call for op in step_of(path).program if re.fullmatch(pattern, op.call.base_name)] for path in pair
    )
    assert true
    return zip(true, guessed, strict=True)


def check_replays_whole(path):
    result = replayed_here(path, iterations=1)
    assert (result.skipped, result.ops_replayed) == ([], result.ops_total)


@pytest.mark.parametrize("device", DEVICES)
def test_indices(tmp_path, device):
    x = torch.randn(7, 8, 9, device=device)
    rows, columns = (torch.randint(7, shape, device=device) for shape in ((4, 5), (5,)))
    mask = x[:, :, 0] > 0

    def step():
        x[:, rows] = x[:, rows] + 1
        x[mask] = 0
        x.index_put_((columns,), x[columns], accumulate=True)
        return x[:, rows, columns], x[rows, :, columns], x[mask]

    pair = record(tmp_path, step)
    for true, guessed in calls_named(pair, "index|index_put_"):
        assert guessed.output_tensors == true.output_tensors
    check_replays_whole(pair[1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", [{"foreach": True}, {"fused": True}])
def test_the_long_lists_of_an_optimizer_with_two_groups(tmp_path, options, device):
    model = nn.Sequential(*(nn.Linear(at + 1, at + 2) for at in range(31)), nn.LayerNorm(32)).to(device)
    groups = [{"params": [each for each in model.parameters() if each.dim() == dims]} for dims in (1, 2)]
    optimizer = torch.optim.AdamW(groups, **options)

    def step():
        optimizer.zero_grad()
        model(torch.ones(2, 1, device=device)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()

    pair = record(tmp_path, step)
    for true, guessed in calls_named(pair, "_foreach_.*|_fused_adamw_"):
        assert sorted(map(str, guessed.input_tensors)) == sorted(map(str, true.input_tensors)), true.name
    check_replays_whole(pair[1])


def test_a_trace_with_shapes_and_no_other_arguments(tmp_path):
    """As before PyTorch 2.1."""
    layers = [nn.Conv2d(3, 4, 7, 2, 3), nn.MaxPool2d(3, 2, 1), nn.Conv2d(4, 8, 3, 2, 1, groups=2), nn.ReLU()]
    layers += [nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.AvgPool2d(2), nn.Conv2d(8, 5, 1, 2), nn.Tanh()]
    pair = record(
        tmp_path, training_step(nn.Sequential(*layers), torch.randn(2, 3, 64, 64, requires_grad=True))
    )
    pair[1].write_text(re.sub(r'"(Concrete Inputs|Input Strides)"', '"x"', pair[1].read_text()))
    assert any("no other arguments" in note for note in read_inputs(pair[1]).notes)
    for true, guessed in calls_named(pair, "convolution|max_pool2d_with_indices|avg_pool2d"):
        assert guessed.output_tensors == true.output_tensors
        assert (flops(guessed), moved_bytes(guessed)) == (flops(true), moved_bytes(true))
    for true, guessed in calls_named(pair, "convolution_backward"):
        assert (guessed.args[4], guessed.args[7], flops(guessed)) == (true.args[4], true.args[7], flops(true))
    skipped = replayed_here(pair[1], iterations=1).skipped
    assert not [note for note in skipped if "conv" in note.op or "pool" in note.op]


def assorted_operators():
    functional = nn.functional
    images, volumes, rows = (
        torch.rand(*shape, requires_grad=True) for shape in ((2, 4, 6, 8), (2, 3, 4, 6, 8), (5, 8))
    )
    ints = torch.ones(32, 32, dtype=torch.int8)
    results = [functional.interpolate(images, scale_factor=2.0, mode=mode) for mode in ("nearest", "bicubic")]
    results += [functional.interpolate(images[0], 11, mode=mode) for mode in ("linear", "nearest-exact")]
    results += [functional.pad(images, (1, 2, 3, 0), mode) for mode in ("reflect", "replicate")]
    results += [pool(volumes, 2) for pool in (functional.max_pool3d, functional.avg_pool3d)]
    results += [functional.adaptive_max_pool2d(images, 3), functional.adaptive_avg_pool3d(volumes, 3)]
    results += [functional.pixel_shuffle(images, 2), functional.glu(rows), functional.softplus(rows)]
    results += [
        functional.grid_sample(images, torch.zeros(2, 3, 5, 2, requires_grad=True), align_corners=True)
    ]
    results += [functional.smooth_l1_loss(rows, rows.detach()), functional.group_norm(images, 2)]
    results += [functional.cross_entropy(images, torch.randint(4, (2, 6, 8)))]
    results += [
        torch._weight_norm(rows, rows[:, :1].contiguous()),
        rows.var(1),
        *torch.std_mean(rows, 0, keepdim=True),
    ]
    results += [rows.logsumexp(1), rows[0].dot(rows[1]), rows.unfold(1, 3, 2), images.diagonal(1, 2, 3)]
    results += [torch.view_as_real(torch.view_as_complex(rows[1:].view(4, 4, 2)))]
    sum(result.sum() for result in results).backward()
    plain = rows.detach()
    results = [plain.cumprod(0), plain.prod(1), plain // 2, plain.multinomial(2), plain.view(torch.int32)]
    results += [
        torch.bucketize(plain, torch.linspace(0, 1, 4)),
        torch.searchsorted(plain, plain),
        torch.eye(3, 4),
    ]
    return results, plain.aminmax(dim=1), torch.randperm(6), torch._int_mm(ints, ints)


def test_the_results_of_assorted_operators(tmp_path):
    def described(call):
        return call.name, [str(spec) for spec in call.output_tensors]

    pairs = list(calls_named(record(tmp_path, assorted_operators), ".*"))
    assert [
        (described(true), described(guessed))
        for true, guessed in pairs
        if described(true) != described(guessed)
    ] == []
