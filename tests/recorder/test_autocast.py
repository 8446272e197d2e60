"""A CUDA autocast that does nothing on the CPU is estimated as it would run on a GPU."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import torchtwin
from tests.support import recorded, replayed_whole
from torchtwin.fake_cuda.rank_setup import RankSetup
from torchtwin.recorder.fake.in_process import fake_job, record_rank
from torchtwin.twin import file, passes

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="autocast works here"),
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning"),
]


def job(way, device):
    torch.manual_seed(0)
    block = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)).to(device)
    head, x = nn.Linear(128, 512).to(device), torch.randn(512, 128, device=device)
    labels, optimizer = (
        torch.zeros(512, dtype=torch.long, device=device),
        torch.optim.AdamW(block.parameters()),
    )
    scaler = torch.amp.GradScaler(enabled=way == "scaler")

    def loss():
        hidden = x + (checkpoint(block, x, use_reentrant=False) if way == "checkpoint" else block(x))
        with torch.autocast(x.device.type, enabled=False) if way == "partly" else torch.enable_grad():
            return functional.cross_entropy(head(hidden).float(), labels)

    decorated = torch.cuda.amp.autocast()(loss)

    def step():
        optimizer.zero_grad()
        head.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=way not in ("scaler", "off")):
            value = decorated() if way == "scaler" else loss()
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        return value.item()

    return step


@pytest.mark.parametrize(
    ("way", "dtypes"),
    [
        ("plain", {"bfloat16"}),
        ("scaler", {"float16"}),
        ("checkpoint", {"bfloat16"}),
        ("partly", {"bfloat16", "float32"}),
        ("off", {"float32"}),
    ],
)
def test_it_is_priced_as_from_the_fake_device(tmp_path, way, dtypes):
    with torchtwin.record(tmp_path / "cpu.twin", skip=2) as recording:
        step = job(way, "cpu")
        for _ in range(4):
            step()
            recording.step()
    file.save(record_rank(lambda: job(way, "cuda"), skip=2), tmp_path / "fake.twin")
    ours, fake = (torchtwin.estimate(tmp_path / f"{name}.twin", "l4") for name in ("cpu", "fake"))
    assert ours.flops_by_precision == fake.flops_by_precision and set(fake.flops_by_precision) == dtypes
    assert ours.kernel_ms == pytest.approx(fake.kernel_ms, rel=0.07)
    assert ours.step_peak_memory_bytes == pytest.approx(fake.step_peak_memory_bytes, rel=0.05)
    assert ("autocast-applied" in ours.warning_codes) == (way != "off")


def test_a_block_around_a_generation_casts_its_weights_once_and_keeps_a_narrow_cache(tmp_path):
    def generation(device):
        layer, cache = nn.Linear(256, 256).to(device), []

        def step():
            key = layer(torch.ones(4, 1, 256, device=device))
            cache[:] = [torch.cat([*cache, key], 1) if cache else key.repeat(1, 500, 1)]

        return step

    with (
        torchtwin.record(tmp_path / "cpu.twin", skip=2) as recording,
        torch.no_grad(),
        torch.autocast("cuda"),
    ):
        step = generation("cpu")
        for _ in range(4):
            step()
            recording.step()
    with fake_job(RankSetup()) as faked, torch.no_grad(), torch.autocast("cuda"):
        file.save(faked.record(generation("cuda"), skip=2, follow=True), tmp_path / "fake.twin")
    ours, fake = (torchtwin.estimate(tmp_path / f"{name}.twin", "l4") for name in ("cpu", "fake"))
    assert ours.kernel_ms == pytest.approx(fake.kernel_ms, rel=0.01)
    # The fake step does not touch the weight itself.
    assert ours.step_peak_memory_bytes == pytest.approx(fake.step_peak_memory_bytes + 4 * 256 * 257, rel=0.01)


def test_the_cpu_computes_and_replays_what_it_would_have(tmp_path):
    plain, losses, steps = job("plain", "cpu"), [], []

    def step():
        steps[:] = steps or [job("plain", "cpu")]
        losses.append(steps[0]())

    path = recorded(tmp_path, step, times=5)
    assert losses == [plain() for _ in losses]
    twin = file.load(path)
    assert {spec.dtype for call in twin.rank().steps[0].program.calls for spec in call.output_tensors} == {
        "float32"
    }
    replayed_whole(path)
    for changed in passes.anonymize(twin), passes.select(twin, passes.Part(phase="backward")):
        file.save(changed, path, force=True)
        assert set(torchtwin.estimate(path, "l4").flops_by_precision) == {"bfloat16"}


def test_one_inside_compiled_code_is_priced_too(tmp_path):
    class Model(nn.Linear):
        def forward(self, x):
            with torch.autocast("cuda", torch.bfloat16):
                return super().forward(x).relu()

    model, path = torch.compile(Model(256, 256), backend="eager"), tmp_path / "job.twin"
    with torchtwin.record(path), torch.no_grad():
        for _ in range(12):
            model(torch.randn(64, 256))
    assert torchtwin.estimate(path, "h100-sxm").flops_by_precision == {"bfloat16": 2 * 64 * 256 * 256}
