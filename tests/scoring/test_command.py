import csv
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pytest import approx

import torchtwin.api.compare
from torchtwin.errors import ScriptError

SUITE = """baseline = "single"
cluster = "dgx-h100"
targets = ["h100-sxm", "tiny.toml"]
steps = 6
batch = 16
price_per_hour = 3.6
weights = { step_time = 2, memory = 1 }

[strategy.single]
command = "python single.py {batch}"

[strategy.ddp]
command = "python ddp.py {batch}"
measured_ranks = [2]
estimated_ranks = [8]

[strategy."=summed"]
command = "python summed.py"
measured_ranks = [2]

[strategy.broken]
command = "python -c 'raise SystemExit(3)'"
"""
GRADIENT_BYTES = 4 * 2 * (2 * 32 + 32 * 64 + 64 + 64 * 32 + 32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compare") / "my scripts"
    shutil.copytree(Path(__file__).with_name("scripts"), folder)
    (folder / "suite.toml").write_text(SUITE)
    (folder / "tiny.toml").write_text('base = "t4"\nmemory = "100 MiB"')
    return folder


@pytest.fixture(scope="module")
def result(cli, folder):
    """Of a compare that was interrupted after its first run, and started again."""
    environment = os.environ | {"XDG_CACHE_HOME": str(folder / "cache")}
    command = [sys.executable, "-m", "torchtwin", "compare", folder / "suite.toml"]
    with subprocess.Popen(command, env=environment) as first:
        while first.poll() is None and not list(folder.glob("cache/torchtwin/compare/*/[!.]*")):
            time.sleep(0.02)
        first.send_signal(signal.SIGTERM)
    assert first.returncode == 130
    outputs = ["-o", folder / "scores.csv", "-o", folder / "scores.md"]
    return cli.json("compare", folder / "suite.toml", *outputs, "--strict", status=1, env=environment)


@pytest.fixture(scope="module")
def cells(result):
    return {(cell["name"], cell["provenance"]): cell for cell in result["strategies"]}


def test_a_stopped_compare_resumes(result):
    assert any(warning.startswith("1 of the 6 runs come from an earlier") for warning in result["warnings"])


def test_the_gate_passes_ddp_and_fails_the_planted_bug(result, cells):
    assert [cells["ddp", kind]["equivalent"] for kind in ("measured", "estimated")] == [True, True]
    assert cells["=summed", "measured"]["equivalent"] is False
    for comparison in result["comparisons"]:
        assert {place["name"] for place in comparison["ranking"]["places"]} == {"single", "ddp"}
    assert len(result["comparisons"]) == 2


def test_one_failure_loses_nothing_else(cells):
    assert [key for key, cell in cells.items() if cell["error"]] == [("broken", "measured")]
    assert "exit status 3" in cells["broken", "measured"]["error"]


@pytest.mark.parametrize(("kind", "ranks"), [("measured", 2), ("estimated", 8)])
def test_figures_are_against_a_baseline_of_the_same_kind(cells, kind, ranks):
    single, ddp = cells["single", kind], cells["ddp", kind]
    assert ddp["speedup"] == approx(single["step_ms"] / ddp["step_ms"])
    assert ddp["efficiency"] == approx(ddp["speedup"] / ranks)
    assert ddp["flops"] == single["flops"] > 0
    assert ddp["sent_bytes"] == approx(2 * (ranks - 1) / ranks * GRADIENT_BYTES)
    assert single["peak_memory_bytes"] >= 4 * GRADIENT_BYTES
    assert ddp["cost_per_sample"] == approx(ddp["step_ms"] * 1e-6 * ranks / 16)
    assert (ddp["portability"], ddp["portability_arithmetic"]) == (0, 0.5)
    assert (ddp["lines_added"], ddp["lines_removed"], ddp["model_code_changed"]) == (5, 2, False)


def test_only_measured_cells_have_intervals(cells):
    measured, estimated = cells["ddp", "measured"], cells["ddp", "estimated"]
    assert measured["speedup_interval"][0] <= measured["speedup"] <= measured["speedup_interval"][1]
    assert measured["timed_steps"] == 6
    assert estimated["speedup_interval"] is None and measured["step_band_ms"] is None
    assert estimated["step_band_ms"][0] < estimated["step_ms"] < estimated["step_band_ms"][1]
    assert estimated["energy_per_sample_j"] == approx(estimated["energy_j"] / 16)
    assert 0 < estimated["model_flop_utilization"] < 1


def test_exports(result, folder):
    with (folder / "scores.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    assert [float(row["step_ms"] or 0) for row in rows] == [
        cell["step_ms"] or 0 for cell in result["strategies"]
    ]
    assert "'=summed" in [row["name"] for row in rows]
    assert "| ddp | 8 | pass |" in (folder / "scores.md").read_text()


def test_outputs_are_refused_before_anything_runs(cli, folder):
    assert "End its name in .json, .csv or .md" in cli.error(
        "compare", folder / "suite.toml", "-o", "scores.xlsx"
    )


def test_a_hung_script_is_stopped_and_a_suite_with_nothing_left_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    suite = tmp_path / "suite.toml"
    suite.write_text('baseline = "a"\ntimeout = 0.3\nstrategy.a.command = "sleep 100"')
    before = Path.cwd()
    with pytest.raises(ScriptError, match=r"a: it was stopped after 0\.3 s"):
        torchtwin.api.compare.compare(suite)
    assert Path.cwd() == before
