"""The script sees the GPU that is named, and an estimate for another says when that may matter."""

import pytest
import torch

import torchtwin
from torchtwin.fake_cuda.device import FakeDevice
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.files import load_target
from torchtwin.hardware.gpus.identity import Identity
from torchtwin.recorder.fake.in_process import record_rank
from torchtwin.twin import file


def seeing(name):
    return Identity.of(catalog.gpu(name))


@pytest.mark.parametrize(
    ("target", "name", "capability", "sms", "gib", "shared_kib", "bf16"),
    [
        ("a100-sxm4-40gb", "NVIDIA A100-SXM4-40GB", (8, 0), 108, 40, 163, True),
        ("l40s", "NVIDIA L40S", (8, 9), 142, 45, 99, True),
        (
            "b300",
            "NVIDIA B300",
            (10, 3),
            catalog.boards()["b300"].sms,
            catalog.boards()["b300"].memory_mib / 1024,
            227,
            True,
        ),
        ("t4", "Tesla T4", (7, 5), 40, 15, 64, False),
        ("mi300x", "AMD Instinct MI300X", (9, 4), 304, 192, 64, True),
    ],
)
def test_the_script_sees_the_target(target, name, capability, sms, gib, shared_kib, bf16):
    with FakeDevice(gpu=seeing(target)):
        found = torch.cuda.get_device_properties(0)
        assert name in torch.cuda.get_device_name() == found.name
        assert torch.cuda.get_device_capability() == (found.major, found.minor) == capability
        assert (found.multi_processor_count, found.shared_memory_per_block_optin) == (sms, shared_kib * 1024)
        assert torch.cuda.mem_get_info()[1] == found.total_memory == pytest.approx(gib * 2**30, rel=0.02)
        assert torch.cuda.is_bf16_supported(including_emulation=False) == bf16
        assert bool(torch.version.hip) == (torch.version.cuda is None) == name.startswith("AMD")


def test_every_board_goes_by_a_name_that_we_know_it_by():
    assert [
        name for name in catalog.boards() if catalog.board_called(seeing(name).facts()["name"]) != name
    ] == []


def test_a_target_file_is_its_base_with_its_own_figures(tmp_path):
    (path := tmp_path / "ours.toml").write_text('base = "l4"\nmemory = "96 GiB"')
    facts = Identity.of(load_target(path)).facts()
    assert (facts["name"], facts["compute capability"], facts["memory"]) == ("NVIDIA L4", "8.9", "96 GiB")


def saved_twin(path, asks):
    def build():
        dtype = torch.bfloat16 if not asks or torch.cuda.get_device_capability() >= (8, 0) else torch.float16
        matrix = torch.ones(64, 64, device="cuda", dtype=dtype)
        return lambda: matrix @ matrix

    file.save(record_rank(build, gpu=seeing("a100-sxm4-80gb")), path)
    return path


def other_paths(twin, target):
    return [each for each in torchtwin.estimate(twin, target).warnings if each.code == "other-gpu-paths"]


def test_an_estimate_warns_only_if_an_answer_would_differ(tmp_path):
    asking = saved_twin(tmp_path / "asks.twin", True)
    (warning,) = other_paths(asking, "h100-sxm")
    assert "8.0, not 9.0, in test_target.py:" in warning and "--target h100-sxm" in warning
    assert "on l4." in other_paths(asking, "a100-pcie-40gb,l4")[0]
    assert not other_paths(asking, "a100-pcie-40gb")
    assert not other_paths(saved_twin(tmp_path / "silent.twin", False), "h100-sxm")

    torchtwin.convert(asking, output=tmp_path / "shared.twin", anonymize=True)
    assert "8.0, not 9.0)" in other_paths(tmp_path / "shared.twin", "h100-sxm")[0]


def test_an_unknown_target_is_refused_before_the_script_runs(tmp_path):
    with pytest.raises(torchtwin.TorchtwinError, match="Did you mean"):
        torchtwin.capture(["false"], tmp_path / "job.twin", target="a100")
