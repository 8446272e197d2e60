import pytest

from torchtwin.api.targets import targets
from torchtwin.errors import TorchtwinError
from torchtwin.hardware.arithmetic import rated_flops
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.files import load_target

NEW = """sms = 200
clock = "2 GHz"
memory = "288 GB"
memory_bandwidth = "12 TB/s"
power_limit = "1.4 kW"
[peak]
fp32 = "100 TFLOP/s"
bf16 = "4 PFLOP/s"
"""


def loaded(tmp_path, text):
    (tmp_path / "mine.toml").write_text(text)
    return load_target(tmp_path / "mine.toml")


def test_every_target_has_power_sources_and_an_error_band(cli):
    rows = cli.json("targets")["targets"]
    assert {"a10", "h100-pcie", "l4", "mi250", "v100-pcie-32gb"} <= {row["name"] for row in rows}
    for row in rows:
        assert 0 < row["idle_w"] < 0.6 * row["power_limit_w"]
        assert row["time_sources"] and row["power_sources"]
        assert row["time_error_percent"] > 0 and row["power_error_percent"] > 0


@pytest.mark.parametrize(
    ("called", "name"),
    [
        ("NVIDIA A10", "a10"),
        ("NVIDIA L40S", "l40s"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx-pro-6000-workstation"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000-max-q"),
        ("Tesla V100-SXM2-16GB", "v100-sxm2-16gb"),
        ("Tesla V100-PCIE-16GB", "v100-pcie-16gb"),
        ("Tesla V100-PCIE-32GB", "v100-pcie-32gb"),
        ("Tesla P100-SXM2-16GB", None),
        ("NVIDIA A10-4Q", None),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA H200 NVL", "h200-nvl"),
        ("NVIDIA H20", "h20"),
        ("NVIDIA H20-3e", None),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA GH200 144G HBM3e", None),
        ("NVIDIA B300 SXM6 AC", "b300"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA L40", "l40"),
        ("NVIDIA RTX A6000", "rtx-a6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("NVIDIA GeForce RTX 5090", "rtx-5090"),
        ("NVIDIA GeForce RTX 5090 Laptop GPU", None),
        ("AMD Instinct MI355X", "mi355x"),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
    ],
)
def test_a_driver_name_finds_its_board(called, name):
    assert catalog.board_called(called) == name


@pytest.mark.parametrize(
    ("text", "tflops"),
    [
        ('base = "h100-sxm"', 989.4),
        ('base = "h100-pcie"', 756),
        ('base = "b200"', 2250),
        ('base = "a100-sxm4-80gb"', 312),
        ('base = "a10g"', 70),
        ('base = "l40"', 181),
        ('base = "rtx-a6000"', 154.8),
        ('base = "rtx-6000-ada"', 364.2),
        ('base = "mi325x"', 1307.4),
        ('base = "mi355x"', 2516.6),
        ('base = "h200"\nsms = 66', 494.7),
        ('base = "h100-sxm"\n[peak]\nbf16 = "1070.53 TFLOP/s"', 989.4),  # as `calibrate device` writes it
        ('base = "h100-sxm"\n[peak]\nbf16 = "1500 TFLOP/s"', 1500),
        (NEW, 4000),
    ],
)
def test_the_peak_behind_mfu_is_the_makers_rating(tmp_path, text, tflops):
    assert rated_flops("bfloat16", loaded(tmp_path, text).spec) == pytest.approx(tflops * 1e12, rel=1e-3)
    assert targets(tmp_path / "mine.toml").targets[0].peak_tflops["bf16"] == pytest.approx(tflops, rel=1e-3)


def test_a_changed_design_keeps_the_rates_and_energies_of_an_sm(tmp_path):
    base, wider = catalog.gpu("h100-sxm"), loaded(tmp_path, 'base = "H100-SXM"\nsms = 264')
    assert wider.spec.peak_flops("bf16") == 2 * base.spec.peak_flops("bf16")
    assert (wider.name, wider.tuning, wider.time.basis) == ("mine", base.tuning, "spec sheet")


def test_a_new_design_borrows_from_the_nearest_chip(tmp_path):
    gpu = loaded(tmp_path, NEW)
    assert gpu.spec.chip == "gb100"
    assert gpu.spec.peak_flops("fp16") == pytest.approx(4e15)
    assert "fp8" not in gpu.spec.flops_per_cycle


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('base = "a10"\nmemory_bandwith = "1 TB/s"', "line 2.*Did you mean memory_bandwidth"),
        ('base = "a10"\nclock = 1500', "has no unit"),
        ('base = "a10"\ncache = "0 MiB"', "not between 1 KiB and 1 TiB"),
        ('base = "a10"\npower_limit = "30 W"', "too near its limit"),
        ('base = "a10"\n[tuning]\nmemory_efficiency = 2', "cannot be above 1"),
        ('base = "a11"', "Did you mean a10"),
        ("sms = 10", "clock is missing"),
        (NEW.partition("[peak]")[0], "needs a .peak. section"),
    ],
)
def test_a_bad_file_names_the_fault(tmp_path, text, message):
    with pytest.raises(TorchtwinError, match=f"mine.toml.*{message}"):
        loaded(tmp_path, text)
