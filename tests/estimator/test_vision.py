import csv
import gzip

import pytest
import torch
from torch import nn

from tests.estimator.test_kernel_models import half, times_us
from torchtwin.estimator import Settings, estimate_on_gpu, for_cuda
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.files import load_target
from torchtwin.ops import Call, Cuda, kernels_of
from torchtwin.ops.kernels import Access, StreamingKernel
from torchtwin.recorder.fake.in_process import record_rank


def images(channels, side, channels_last):
    strides = (side * side * channels, 1, side * channels, channels) if channels_last else None
    return half(256, channels, side, side, strides=strides)


def convolution(side, width, *, channels_last=False, groups=1, channels=256):
    weight = half(channels, channels // groups, width, width)
    return Call("aten::convolution", "", (images(channels, side, channels_last), weight))


def accesses(call):
    kernels = kernels_of(call, Cuda(catalog.boards()["rtx-4090"].flops_per_cycle))
    return [kernel.access for kernel in kernels if isinstance(kernel, StreamingKernel)]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (convolution(56, 3), [Access.TRANSPOSE] * 3),
        (convolution(56, 3, channels_last=True), []),
        (convolution(56, 1), []),
        (convolution(7, 1), [Access.TRANSPOSE] * 3),
        (convolution(56, 3, groups=256), [Access.DIRECT]),
        (convolution(56, 7, groups=256, channels_last=True), [Access.DEPTHWISE]),
        (convolution(56, 9, groups=256, channels_last=True), [Access.FALLBACK]),
        (convolution(56, 3, groups=36, channels=36, channels_last=True), [Access.DIRECT]),
    ],
)
def test_layout_and_filter_decide_a_convolutions_kernels(call, expected):
    assert accesses(call) == expected


def test_interpolating_small_images_leaves_most_sms_empty():
    def upsampling(batch, side):
        source, result = half(batch, 64, side, side), half(batch, 64, 2 * side, 2 * side)
        return Call("aten::upsample_bilinear2d", "", (source, (2 * side, 2 * side), False), (result,))

    many_small, one_large = times_us("rtx-4090", upsampling(1024, 8), upsampling(1, 256))
    assert many_small > 50 * one_large


@pytest.mark.parametrize("board", ["rtx-3090", "rtx-4090", "rtx-5090", "a10g"])
def test_halved_tensor_cores_run_near_their_peak(board):
    spec = catalog.boards()[board]
    (time_us,) = times_us(board, Call("aten::mm", "", (half(8192, 4096), half(4096, 8192))))
    assert spec.tensor_share == 0.5
    assert 0.85 < 2 * 8192 * 8192 * 4096 / time_us * 1e6 / spec.peak_flops("fp16") < 1


def test_inline_ecc_costs_bandwidth_and_a_new_design_has_none(tmp_path):
    def reached(board):
        (time_us,) = times_us(board, Call("aten::relu", "", (half(2**29),)))
        return 2**31 / time_us / 1e3 / catalog.boards()[board].memory_gb_per_s

    assert reached("l40s") < 0.93 * reached("rtx-6000-ada")
    figures = 'sms = 142\nclock = "2.5 GHz"\nmemory = "48 GB"\nmemory_bandwidth = "864 GB/s"\npower_limit = "350 W"\n'
    (tmp_path / "new.toml").write_text(f'{figures}[peak]\nfp32 = "90 TFLOP/s"\nbf16 = "362 TFLOP/s"\n')
    assert not load_target(tmp_path / "new.toml").spec.inline_ecc


def vgg16():
    layers, inputs = [], 3
    for outputs, count in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
        for _ in range(count):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(inplace=True)]
            inputs = outputs
        layers.append(nn.MaxPool2d(2))
    head = nn.Linear(512 * 49, 4096), nn.ReLU(), nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1000)
    return nn.Sequential(*layers, nn.Flatten(), *head)


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_a_network_takes_what_timm_measured(data, layout):
    wanted = {"model": "vgg16", "gpu": "RTX 4090", "compile": "False", "layout": layout}
    with gzip.open(data / "training" / "timm_infer.csv.gz", "rt") as lines:
        row = next(row for row in csv.DictReader(lines) if wanted.items() <= row.items())
    memory_format = torch.channels_last if layout == "nhwc" else torch.contiguous_format

    def build():
        with torch.device("cuda"):
            model = vgg16().to(memory_format=memory_format)
            batch = torch.empty(int(row["batch"]), 3, 224, 224, memory_format=memory_format)
        return torch.no_grad()(torch.autocast("cuda", torch.float16)(lambda: model(batch)))

    twin = record_rank(build, skip=0)
    estimate = estimate_on_gpu(for_cuda(twin, twin.rank().typical_step), catalog.gpu("rtx-4090"), Settings())
    assert estimate.step_ms == pytest.approx(float(row["step_ms"]), rel=0.12)
