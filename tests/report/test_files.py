"""Writing pages. None of this needs a browser."""

import html
import pickle
import subprocess
import sys

import numpy as np
import pytest

import torchtwin
from tests.report.twins import twin_file
from torchtwin.cli.main import main
from torchtwin.reporters.charts import Axis, Chart, Point, Series, plot
from torchtwin.reporters.reports.drawn import DrawnStep
from torchtwin.reporters.reports.tracks import Track
from torchtwin.results.breakdown import Breakdown


@pytest.fixture
def twin(tmp_path):
    return twin_file(tmp_path / "job.twin")


def test_report_does_not_import_torch(twin, tmp_path):
    check = "import sys; from torchtwin.cli.main import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check, "report", twin, "-o", tmp_path / "a.html"], check=True)
    assert "One step runs 3 operators in 100 ms" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize(
    "words",
    [
        "replay none.twin",
        "verify -- no-such-program",
        "estimate none.twin --target h200",
        "estimate none.twin --cluster dgx-h100",
        "emulate --world-size 2 --cluster dgx-h100 -- no-such-program",
        "plan none.json --cluster dgx-h100 --gpus 8 --batch 8 --seq 8",
        "diagnose none.py",
        "fleet none",
        "compare none.toml",
    ],
)
def test_the_page_is_checked_before_any_work(words, tmp_path, capsys):
    (page := tmp_path / "page.html").write_text("mine")
    name, *rest = words.split()
    assert main([name, "--html", str(page), *rest]) == 2
    assert "Use --force" in capsys.readouterr().err
    # The command then fails on its missing input, and the old page stays.
    assert main([name, "--html", str(page), "--force", *rest]) == 2
    assert "Use --force" not in capsys.readouterr().err
    assert page.read_text() == "mine"


def test_force_replaces_a_page_and_json_stays_alone(cli, twin, tmp_path):
    (page := tmp_path / "page.html").write_text("mine")
    assert cli.json("show", twin, "--html", page, "--force") == torchtwin.show(twin).to_dict()
    assert page.read_text().startswith("<!doctype html>")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["job.twin", "page.html"]


@pytest.mark.parametrize("words", ["report {} -o {} --force", "show {} --html {} --force"])
def test_a_page_never_replaces_an_input(words, twin, capsys):
    kept = twin.read_bytes()
    assert main([word.format(twin) for word in words.split()]) == 2
    assert "also uses" in capsys.readouterr().err and twin.read_bytes() == kept


def test_python_and_notebooks_get_the_commands_page(twin, tmp_path):
    assert main(["estimate", str(twin), "--target", "h200", "--html", str(tmp_path / "a.html")]) == 0
    result = torchtwin.estimate(twin, "h200")
    result.save_html(tmp_path / "b.html")
    framed = html.unescape(result._repr_html_().partition('srcdoc="')[2].rpartition('"')[0])
    assert (tmp_path / "a.html").read_text() == (tmp_path / "b.html").read_text() == framed
    with pytest.raises(torchtwin.TorchtwinError, match="already exists"):
        result.save_html(tmp_path / "b.html")


def test_a_result_with_no_figures_shows_what_the_terminal_does():
    assert "h100-sxm" in torchtwin.targets()._repr_html_()


def test_the_step_drawn_for_an_estimate_is_the_one_estimated(tmp_path):
    result = torchtwin.estimate(twin_file(tmp_path / "large.twin", side=4096), "a10", clock=900)
    step = DrawnStep(result.context.view).focus
    drawn = {each.name: each.time_ms for each in Breakdown(result.context.view.twin, step).shares["operator"]}
    assert drawn == pytest.approx({each.op: each.time_ms for each in result.operators})
    assert step.step_ms == pytest.approx(result.step_ms)
    assert result.context.view.live_bytes.max() == result.peak_memory_bytes


def test_kernels_with_no_model_stay_in_a_simulated_ranks_breakdown(data):
    pair = sorted((data / "traces/public/astra-sim/megatron-tp8").glob("*_0.json.gz"))
    result = torchtwin.estimate(pair, cluster="dgx-h100")
    step = DrawnStep(result.context.view).focus
    drawn = [
        each.time_ms
        for each in Breakdown(result.context.view.twin, step).shares["operator"]
        if "c10d" not in each.name
    ]
    assert sum(drawn) == pytest.approx(result.compute_ms, rel=0.02)


def test_merging_keeps_long_slices_and_counts_the_short():
    start, end, index = np.array([0.0, 1, 4, 5, 30]), np.array([1.0, 4, 5, 30, 31]), np.arange(5)
    merged = Track("", "kernel", False, start, end, index, index, str, index, index * 0 + 1).merged(10)
    rows = zip(merged.start_us, merged.end_us, merged.name, merged.count, strict=True)
    assert list(rows) == [(0, 5, 1, 3), (5, 30, 3, 1), (30, 31, 4, 1)]


@pytest.mark.parametrize("scale", ["from zero", "from zero in bytes", "fitted", "log"])
@pytest.mark.parametrize("values", [[0], [5], [100, 100], [1e-9, 3e15], [2, float("nan"), float("inf")]])
def test_any_figures_stay_inside_a_chart(scale, values):
    axis = Axis("", scale=scale)
    laid = plot(Chart(axis, axis, [Series("", "blue", "dots", [Point(v, v) for v in values])]), 540)
    points = [point for series in laid.series for point in series.points]
    assert all(laid.left <= point.x <= laid.right and laid.top <= point.y <= laid.bottom for point in points)
    assert laid.x_ticks and laid.y_ticks


def test_a_finding_shows_its_rewrite(tmp_path):
    source = """import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x + torch.zeros(4).to(x.device)
"""
    (tmp_path / "model.py").write_text(source)
    result = torchtwin.diagnose(inputs=[tmp_path / "model.py"])
    assert "device=x.device" in result.findings[0].diff
    result.save_html(tmp_path / "page.html")
    assert "device=x.device" in (tmp_path / "page.html").read_text()


def test_a_result_draws_its_page_in_a_process_that_ran_no_command(twin):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)._repr_html_())"
    stored = pickle.dumps(torchtwin.show(twin))
    assert b"aten::mm" in subprocess.check_output([sys.executable, "-c", code], input=stored)
