import json
import shlex
import subprocess
import sys

import pytest

from tests.planning.jobs import saved
from torchtwin.api.plan import plan
from torchtwin.errors import TorchtwinError
from torchtwin.hardware.cluster_files import PRESETS
from torchtwin.reporters.reports import document_of
from torchtwin.strategies.__main__ import main as train

JOB = {"gpus": 4, "batch": 8, "seq": 1024}
ONE = {"tp": 1, "pp": 1, "dp": 4, "micro_batch": 2}
KEYS = {*ONE, "shard", "schedule", "recompute", "step_ms", "peak_memory_bytes", "energy_j", "fits"}


@pytest.fixture
def config_file(tmp_path):
    return saved(tmp_path, "gpt")


@pytest.fixture
def cluster_file(tmp_path):
    (path := tmp_path / "cluster.toml").write_text(
        (PRESETS / "dgx-a100.toml").read_text().replace("80gb", "40gb")
    )
    return path


def test_one_layout_is_priced_even_if_it_does_not_fit(config_file, cluster_file):
    result = plan(config_file, cluster_file, **JOB, tp=1, pp=1, dp=4, micro_batch=2)
    (layout,) = result.layouts
    assert (layout.fits, layout.shard, layout.schedule, layout.recompute) == (False, "none", "1f1b", "none")
    assert layout.peak_memory_bytes > 18 * result.parameters
    answer = next(document_of(result)).text
    assert answer.startswith("It does not fit") and answer.endswith("but has 40.0 GiB.")


def test_a_search_keeps_what_is_given_and_says_when_nothing_fits(config_file, cluster_file):
    result = plan(config_file, cluster_file, **JOB, tp=1, micro_batch=1, schedule="gpipe", top=2)
    assert {(row.tp, row.micro_batch, row.schedule, row.fits) for row in result.layouts} == {
        (1, 1, "gpipe", True)
    }
    assert [row.step_ms for row in result.layouts] == sorted(row.step_ms for row in result.layouts)
    nothing = plan(config_file, cluster_file, gpus=1, batch=1, seq=1024)
    assert not nothing.layouts
    assert nothing.too_large == nothing.considered == 2
    assert "No layout fits" in nothing.warnings[0]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"tp": 2, "pp": 2, "dp": 2, "micro_batch": 1}, "--tp 2 × --pp 2 × --dp 2 makes 8 ranks, not 4"),
        (
            {"tp": 1, "pp": 1, "dp": 4, "micro_batch": 3},
            "8 samples in the batch do not divide by --dp 4 × --micro-batch 3",
        ),
        ({"gpus": 16, "pp": 16}, "12 layers are too few for --pp 16"),
        ({"pp": 2, "stage_layers": [5, 5]}, "add up to 12 layers"),
        ({"ep": 2}, "--ep 2 needs a model with experts"),
        ({"quantize": "nf4"}, "needs --lora"),
        ({"dtype": "fp8"}, "has no fp8 arithmetic"),
        ({"trainer": "torchtitian"}, "torchtitan"),
        ({"price": -1}, "cannot be the price"),
        ({"gpus": 3, "tp": 3}, "32 attention heads do not divide by --tp 3"),
        ({"tp": 3}, "--tp 3 does not divide --gpus 4"),
        ({"dtype": "int8"}, "--dtype is 'int8'"),
        ({"target": "t4"}, "t4 has no bfloat16"),
        ({"objective": "money"}, "Choose time or energy"),
    ],
)
def test_clashes_name_their_numbers(config_file, cluster_file, choices, message):
    with pytest.raises(TorchtwinError, match=message):
        plan(config_file, cluster_file, **JOB | choices)


def test_the_command_gives_its_keys_and_a_command_that_trains(cli, cluster_file, tmp_path, capsys):
    config = tmp_path / "tiny model.json"
    config.write_text(json.dumps({"n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": 64}), "utf-16")
    flags = "--gpus 1 --batch 4 --seq 16 --micro-batch 2 --recompute full --dtype FP32"
    result = cli.json(
        "plan", config, "--cluster", cluster_file, *flags.split(), "--timeline", tmp_path / "t.pftrace"
    )
    assert result["layouts"][0].keys() >= KEYS
    assert b"layer backward" in (tmp_path / "t.pftrace").read_bytes()
    words = shlex.split(result["layouts"][0]["command"])
    assert words[:6] == ["torchrun", "--standalone", "--nproc-per-node", "1", "-m", "torchtwin.strategies"]
    assert train([*words[6:], "--steps", "1", "--log-every", "1"]) == 0
    assert "step 1  loss" in capsys.readouterr().out


def test_planning_imports_no_torch(config_file):
    code = "import sys, torchtwin; torchtwin.plan(sys.argv[1], 'dgx-h100', gpus=1, batch=1, seq=8)"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules", config_file], check=True
    )


def test_the_bill(cli, config_file):
    flags = "--cluster dgx-h100 --gpus 4 --batch 8 --seq 1024 --tokens 1.5B --price 2.50 --top 1"
    best = cli.json("plan", config_file, *flags.split())["layouts"][0]
    steps = 1.5e9 / (8 * 1024)
    hours = steps * best["step_ms"] / 3.6e6
    assert [best[key] for key in ("days", "gpu_hours", "cost", "energy_kwh")] == pytest.approx(
        [hours / 24, 4 * hours, 10 * hours, steps * best["energy_j"] / 3.6e6], rel=1e-4
    )


def test_several_options_give_the_cheapest_and_the_fewest_gpus(config_file, cluster_file):
    def options(price):
        job = JOB | {"gpus": [1, 2, 7], "tp": 1, "pp": 1, "top": 1}
        return plan(config_file, [cluster_file, "dgx-h100"], **job, tokens=10**9, price=price)

    cheap, dear = (options({"h100-sxm": each, "a100-sxm4-40gb": 1}) for each in (1, 10))
    assert (cheap.cheapest.target, dear.cheapest.target, dear.cheapest.devices) == (
        "h100-sxm",
        "a100-sxm4-40gb",
        2,
    )
    assert dear.layouts[0].cost == min(each.best.cost for each in dear.options if each.best)
    assert (dear.fewest_gpus.target, dear.fewest_gpus.devices) == ("h100-sxm", 1)
    reasons = {each.devices: each.why_not for each in dear.options if not each.best}
    assert "Nothing fits" in reasons[1]
    assert "do not divide by --dp 7" in reasons[7]
    assert "unpriced" in [note.code for note in options(None).warnings]


def test_each_layout_says_why_it_is_ahead_and_whether_that_can_be_trusted(config_file):
    rows = plan(config_file, "dgx-h100", **JOB, tp=1, pp=1, shard="optimizer").layouts
    assert [row.micro_batch for row in rows] == [2, 1]
    assert rows[0].beats_next_by.startswith(f"{rows[1].step_ms / rows[0].step_ms - 1:.1%}: ")
    assert rows[1].beats_next_by is None
    assert sum(rows[0].time.values()) == pytest.approx(rows[0].step_ms)
    rows = plan(config_file, "dgx-h100", gpus=8, batch=256, seq=1024, top=30).layouts
    assert (rows[1].ties_with_first, rows[-1].ties_with_first) == (True, False)


@pytest.mark.parametrize(
    ("model", "choices", "words"),
    [
        ("latent", {"pp": 2, "dp": 2, "ep": 2}, "--pipeline-model-parallel-layout 'Et*5|t*3mL'"),
        ("experts", {"ep": 4}, "--expert-model-parallel-size 4"),
        ("dense", {"trainer": "torchtitan", "shard": "full"}, "--parallelism.data_parallel_shard_degree 4"),
        ("dense", {"lora": 8, "quantize": "nf4"}, "--lora_r 8"),
        ("dense", {"trainer": "nanotron"}, "micro_batch_size: 2"),
    ],
)
def test_the_settings_are_in_the_trainers_words(tmp_path, model, choices, words):
    cuts = {"stage_layers": [5, 3]} if model == "latent" else {}
    assert words in plan(saved(tmp_path, model), "dgx-h100", **JOB | ONE | choices | cuts).layouts[0].settings


def test_a_layout_that_its_trainer_cannot_run_has_no_settings(config_file):
    result = plan(config_file, "dgx-h100", **JOB | ONE | {"tp": 2, "dp": 2}, trainer="transformers")
    assert result.layouts[0].settings is result.layouts[0].command is None
    assert "transformers cannot run --tp 2" in result.warnings[0]


def test_a_huge_job_is_answered_or_refused(config_file, cluster_file):
    layout = {"tp": 1, "pp": 2, "dp": 2**19, "micro_batch": 1, "gpus": 2**20, "seq": 1024}
    small, large = (
        plan(config_file, cluster_file, **layout, batch=size).layouts[0] for size in (2**20, 2**30)
    )
    assert small.step_ms < large.step_ms < 1024 * small.step_ms
    for change, message in {"gpus": "--gpus cannot be", "seq": "too large to plan"}.items():
        with pytest.raises(TorchtwinError, match=message):
            plan(config_file, cluster_file, **layout | {change: 2**30}, batch=2**20)
