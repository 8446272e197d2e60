"""`serving`, as users call it."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pytest

import torchtwin
from benchmarks.serving.predictions import ratios
from benchmarks.serving.runs import all_runs
from tests.planning.jobs import CONFIGS, saved
from tests.serving.replicas import one, served
from torchtwin.planning.serving.engines import shipped

LARGE = CONFIGS["dense"] | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LARGE |= {"num_attention_heads": 64, "num_key_value_heads": 8}


def test_the_command_prints_the_interfaces_keys_without_torch(tmp_path):
    flags = "--target H100-SXM --gpus 4 --tp 2 --ep --concurrency 32 --input-len 1k --output-len 64 --dtype FP8 --json"
    command = [sys.executable, "-X", "importtime", "-m", "torchtwin", "serving", saved(tmp_path, "experts")]
    done = subprocess.run(
        [*command, *flags.split(), "--price", "$3.6"], capture_output=True, text=True, check=True
    )
    (row,) = json.loads(done.stdout)["layouts"]
    assert " torch\n" not in done.stderr
    assert [row[key] for key in ("tp", "dp", "ep", "concurrency", "fits")] == [2, 2, 4, 32, True]
    assert row["energy_per_token_j"] == pytest.approx(4 * row["power_w"] / row["output_tokens_per_s"])
    assert row["cost_per_million_tokens"] == pytest.approx(4000 / row["output_tokens_per_s"])
    # Little's law.
    assert row["requests_per_s"] * (row["ttft_median_ms"] + 63 * row["tpot_ms"]) / 1000 == pytest.approx(
        32, rel=0.1
    )
    assert row["ttft_median_ms"] < row["ttft_p99_ms"] and row["tpot_median_ms"] < row["tpot_p99_ms"]
    assert row["bands"]["tpot_ms"][0] < row["tpot_ms"] < row["bands"]["tpot_ms"][1]


def test_replicas_share_a_load_and_spare_ones_stand_idle(tmp_path):
    single, double, spare = (
        one(tmp_path, gpus=gpus, concurrency=load) for gpus, load in ((1, 1), (2, 2), (2, 1))
    )
    assert (double.tpot_ms, double.output_tokens_per_s) == pytest.approx(
        (single.tpot_ms, 2 * single.output_tokens_per_s)
    )
    assert spare.output_tokens_per_s == pytest.approx(single.output_tokens_per_s)
    assert single.power_w / 2 < spare.power_w < single.power_w


@pytest.mark.parametrize(
    ("change", "key", "is_less"),
    [
        ({"prefix_hit_rate": 0.9}, "ttft_ms", True),
        ({"dtype": "fp8", "kv_dtype": "bf16"}, "tpot_ms", True),
        ({"kv_dtype": "fp8"}, "kv_cache_requests", False),
        ({"cuda_graphs": False, "concurrency": 8}, "power_w", True),
        ({"max_batch": 2}, "ttft_ms", False),
        ({"max_batch_tokens": 256}, "ttft_ms", False),
        ({"clock": 900}, "power_w", True),
        ({"power_limit": 300}, "output_tokens_per_s", True),
        ({"pp": 2}, "kv_cache_requests", False),
    ],
)
def test_a_setting_moves_its_figure(tmp_path, change, key, is_less):
    config, flags = (
        LARGE | {"num_hidden_layers": 40, "hidden_size": 4096, "intermediate_size": 4096},
        {"concurrency": 8, "input_len": 4000},
    )
    ratio = getattr(one(tmp_path, config, **flags | change), key) / getattr(
        one(tmp_path, config, **flags), key
    )
    assert ratio < 0.97 if is_less else ratio > 1.03


def test_what_does_not_fit_says_by_how_much_and_what_would(tmp_path):
    result = served(tmp_path, LARGE, gpus=1)
    (row,) = result.layouts
    assert (row.fits, row.ttft_ms, row.command, result.warning_codes) == (False, None, None, ["nothing-fits"])
    assert row.missing_bytes == pytest.approx(
        row.weight_bytes + row.working_bytes - 0.92 * 81559 * 2**20, rel=0.01
    )
    assert result.would_fit == ["--gpus 2 --tp 2", "--dtype fp8"]
    assert (
        one(tmp_path, LARGE, tp=2, concurrency=1).fits
        and one(tmp_path, LARGE, dtype="fp8", concurrency=1).fits
    )
    assert not one(tmp_path, LARGE, dtype="fp8", concurrency=1, input_len=100_000).fits


@pytest.mark.parametrize("limits", [{}, {"max_tpot": 60, "limits_on": "p99"}])
def test_a_rate_that_is_too_high_gives_the_highest_and_the_gpus_that_it_needs(tmp_path, limits):
    flags = {"tp": 4, "output_len": 20, **limits}
    result = served(tmp_path, LARGE, gpus=4, rate=100, **flags)
    (row,) = result.layouts
    assert (row.keeps_up, row.ttft_ms, result.warning_codes[0]) == (False, None, "rate-too-high")
    assert f"{row.highest_rate_per_s:g} a second" in result.warnings[0] and result.threshold_missed == bool(
        limits
    )
    assert one(tmp_path, LARGE, gpus=4, rate=row.highest_rate_per_s, **flags).meets_limits
    assert not one(tmp_path, LARGE, gpus=4, rate=row.highest_rate_per_s * 1.15, **flags).meets_limits
    sized = one(tmp_path, LARGE, rate=100, **flags)
    assert sized.meets_limits and sized.gpus == row.gpus_needed and sized.highest_rate_per_s >= 100
    assert not one(tmp_path, LARGE, gpus=sized.gpus - 4, rate=100, **flags).meets_limits


def test_the_search_finds_what_trying_every_layout_does(tmp_path):
    result = served(tmp_path, LARGE, gpus=8, max_tpot=45, max_ttft=900, top=1)
    (best,) = result.layouts
    tried = [
        one(tmp_path, LARGE, gpus=8, tp=tp, concurrency=count, max_tpot=45, max_ttft=900)
        for tp in (2, 4, 8)
        for count in (24, 48, 64, 96)
    ]
    assert best.tpot_ms <= 45 and best.ttft_ms <= 900 and not all(row.meets_limits for row in tried)
    assert best.output_tokens_per_s >= 0.97 * max(
        row.output_tokens_per_s for row in tried if row.meets_limits
    )
    again = one(tmp_path, LARGE, gpus=8, tp=best.tp, concurrency=best.concurrency)
    assert (again.tpot_ms, again.command) == (pytest.approx(best.tpot_ms), best.command)
    assert best.curve[-1].tpot_ms == best.tpot_ms > best.curve[0].tpot_ms


def test_the_objective_picks_the_target_and_the_clock(tmp_path):
    flags = {"config": LARGE, "target": "h100-sxm,b200", "tp": 4, "max_tpot": 60, "top": 1}
    by_gpu, by_energy = (served(tmp_path, objective=each, **flags).layouts for each in ("gpu", "energy"))
    by_cost = served(tmp_path, price={"b200": 30, "h100-sxm": 2}, **flags).layouts
    assert [row.target for row in (*by_gpu, *by_cost)] == ["b200", "h100-sxm", "h100-sxm", "b200"]
    assert by_energy[0].energy_per_token_j < 0.9 * by_gpu[0].energy_per_token_j and by_energy[0].tpot_ms <= 60
    assert by_gpu[0].clock_mhz is None and by_energy[0].clock_mhz < 1800


def test_limits_that_nothing_meets_are_missed(tmp_path):
    for load in ({}, {"rate": 5}):
        result = served(tmp_path, LARGE, gpus=4, tp=4, max_tpot=1, output_len=5, **load)
        assert result.threshold_missed and result.warning_codes == ["limits-missed"]


def test_a_file_of_arrivals_is_served_as_it_came(tmp_path):
    def row(times, **flags):
        (path := tmp_path / "load.csv").write_text(
            "time,isl,osl\n" + "".join(f"{each},2000,20\n" for each in times)
        )
        return one(tmp_path, LARGE, tp=4, arrivals=path, **flags)

    even, bursts = row(np.arange(60) * 2.0), row(np.arange(60) // 20 * 59.0)
    assert even.ttft_p99_ms < 1.1 * even.ttft_ms < bursts.ttft_ms / 5
    assert even.output_tokens_per_s == pytest.approx(60 * 20 / 118, rel=0.01)
    sized = row(np.arange(60) // 20 * 59.0, max_ttft=3 * even.ttft_ms)
    assert sized.meets_limits and sized.gpus > 4 == even.gpus
    assert not row(np.arange(60) // 20 * 59.0, max_ttft=3 * even.ttft_ms, gpus=sized.gpus - 4).meets_limits


def test_one_token_has_no_time_between_tokens(tmp_path):
    result = served(tmp_path, gpus=1, output_len=1, max_ttft=100)
    assert (
        result.layouts[0].tpot_ms is None
        and result.layouts[0].ttft_ms <= 100
        and "one-token" in result.warning_codes
    )


@pytest.mark.parametrize(
    ("engine", "words"),
    [
        ("vllm", "--data-parallel-size 4 --enable-expert-parallel --max-num-seqs 8 "),
        ("sglang", "--tp-size 4 --attn-dp-size 4 --ep-size 4 --max-running-requests 32 "),
        ("TensorRT-LLM", "--tp_size 4 --ep_size 4 --enable_attention_dp --max_batch_size 8 "),
    ],
)
def test_the_command_is_the_engines_own(tmp_path, engine, words):
    (folder := tmp_path / "it's $(mine)").mkdir()
    saved(folder, "experts").rename(folder / "config.json")
    flags = {"gpus": 4, "tp": 1, "ep": True, "concurrency": 32, "input_len": 100, "output_len": 5}
    (row,) = torchtwin.serving(folder, "h200", engine=engine, **flags).layouts
    assert words in row.command and str(folder) in shlex.split(row.command)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tp": 3, "concurrency": 1}, "16 attention heads do not divide by --tp 3"),
        ({"tp": 4, "gpus": 6, "concurrency": 1}, "--tp 4 does not divide --gpus 6"),
        ({"tp": 4, "gpus": 2}, "--tp 4 does not divide --gpus 2"),
        ({"ep": True}, "--ep needs a model with experts"),
        ({"concurrency": 1, "rate": 1}, "Give one of them"),
        ({"concurrency": 0}, "--concurrency cannot be 0"),
        ({"rate": float("nan")}, "--rate cannot be nan"),
        ({"prefix_hit_rate": 60}, "--prefix-hit-rate cannot be 60"),
        ({"input_len": None}, "give --input-len"),
        ({"dtype": "fp9"}, "Did you mean fp8"),
        ({"objective": "cost"}, "--price h100-sxm=COST"),
        ({"target": None}, "give a --target"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, flags, message):
    with pytest.raises(torchtwin.TorchtwinError, match=message):
        served(tmp_path, **flags)


def test_the_shipped_constants_still_match_measured_runs(data):
    """It guards the fit against a change of the kernels' models. `benchmarks.serving` has the held-out errors."""
    runs = [run for run in all_runs(data) if not run.note and run.flags["concurrency"] <= 32][::31]
    errors = np.nanmedian(np.abs(ratios([(run, [shipped().tunings]) for run in runs])[:, 0] - 1), axis=0)
    assert (errors[:4] < (0.11, 0.25, 0.08, 0.12)).all()
