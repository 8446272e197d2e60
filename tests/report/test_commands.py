"""The page of each command."""

import json

import pytest
import torch

from tests import support
from tests.report.samples import result_of
from tests.report.twins import twin_file
from torchtwin.cli.main import main
from torchtwin.results import CompareResult, EmulateResult, FixResult
from torchtwin.results.compare import Comparison, Flip, Gate, OnTarget, Place, Ranking, Score
from torchtwin.results.diagnose import Applied, Finding
from torchtwin.results.emulate import EmulatedCase
from torchtwin.results.replay import Usage

STEP = ["Roofline", "Memory over time"]
LOOP = """import torch
for batch in range(9):
    model(batch).backward()
    optimizer.step()
    torch.cuda.empty_cache()
"""
HOSTILE = "</script><b>=1+1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.ReLU(), torch.nn.Linear(512, 2))
    optimizer = torch.optim.AdamW(model.parameters())
    support.recorded(
        folder, support.trainer(model, lambda model: model(torch.randn(512, 512)).sum(), optimizer)
    )
    twin_file(folder / "untimed.twin", timed=False)
    config = {
        "model_type": "gpt2",
        "n_layer": 2,
        "n_head": 2,
        "n_embd": 64,
        "vocab_size": 256,
        "n_positions": 32,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "loop.py").write_text(LOOP)
    return folder


def badges(page):
    """Each section's title, and where its figures come from."""
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    parts = [heading.locator("span").all_inner_texts() for heading in page.locator("h2").all()]
    return [(title, sources) for title, *sources in parts]


@pytest.mark.parametrize(
    ("words", "titles", "source"),
    [
        ("show job.twin", ["Timeline", "Roofline", "Where the time goes"], "measured"),
        ("show untimed.twin", ["Memory over time", "Where the work goes"], "estimated"),
        ("show job.twin --against untimed.twin", ["What changed"], "estimated"),
        (
            "replay job.twin --iterations 2 --each-op",
            ["Original against replay", "Each call by itself"],
            "replayed",
        ),
        (
            "estimate job.twin --target h200 --sweep",
            ["Clock frontier", "Timeline", "Power over time", *STEP],
            "estimated",
        ),
        ("estimate job.twin --target h200 --target t4", ["Targets", "Timeline on h200"], "estimated"),
        (
            "estimate job.twin --cluster dgx-h100",
            ["Timeline", "Ranks", "Power over time", *STEP],
            "estimated",
        ),
        (
            "plan config.json --cluster dgx-h100 --gpus 2 --batch 4 --seq 32 --tp 1",
            ["Layouts", "Time against memory", "Timeline of layout 1"],
            "estimated",
        ),
        (
            "serving config.json --target l4,h200 --input-len 20 --output-len 5 --max-batch 4 --gpus 1",
            ["Latency", "Throughput against latency", "Timeline for a decoding batch"],
            "estimated",
        ),
        ("fleet . --workers 1 --cache cache", ["Picked jobs", "Where the fleet's time goes"], "measured"),
        ("diagnose loop.py", ["Findings"], None),
    ],
)
def test_a_page_leads_with_the_terminals_answer(
    words, titles, source, folder, visit, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(folder)
    assert main([*words.split(), "--html", str(tmp_path / "page.html")]) == 0
    page = visit(tmp_path / "page.html")
    assert page.inner_text("h1") == " ".join(capsys.readouterr().out.partition("\n\n")[0].split())
    found = dict(badges(page))
    assert set(titles) <= found.keys()
    assert source is None or all(source in found[title] for title in titles)
    assert page.locator("section:has(svg, canvas, .bars):not(:has(.badge))").count() == 0
    assert "`" not in page.inner_text("body") and ". " not in page.inner_text("h1")
    assert ("80% band" in page.inner_text("h1")) == words.startswith(("estimate", "plan", "serving"))
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert all(label.bounding_box()["height"] >= 9 for label in page.locator("svg:visible .title").all())


def test_verify_sets_the_sides_together(show):
    sides = {"original": Usage(100, 99, 0, 2048), "replay": Usage(50, 99, 0, 2048)}
    times = {"original_ms": 100, "replay_ms": 50, "error_percent": -50, "noise_percent": 1, "host_ms": 1}
    rest = {"memory_error_percent": 0, "no_host_error_percent": -51, "rounds": 4, "time_coverage": 1}
    page = show(
        result_of("VerifyResult", **sides, **times, **rest, ops_total=3, ops_replayed=3, max_error_percent=5)
    )
    assert page.inner_text(".key-figures .bad") == "-50.0%"
    assert "without it" not in page.inner_text("body")
    original, replay = (bar.bounding_box()["width"] for bar in page.locator(".bars i").all()[:2])
    assert replay / original == pytest.approx(0.5, abs=0.01)


def test_emulate_draws_a_curve_for_each_bandwidth(show):
    cases = [
        EmulatedCase(
            world_size=n,
            bandwidth_gb_per_s=rate,
            step_ms=10 + n / rate,
            compute_ms=10,
            exposed_communication_ms=n / rate,
        )
        for n in (8, 64, 512)
        for rate in (12.5, 50)
    ]
    unknown = dict.fromkeys(["step_ms", "compute_ms", "exposed_communication_ms", "hidden_communication_ms"])
    page = show(EmulateResult(cluster="ours", world_size=8, real_ranks=[0], cases=cases, **unknown))
    assert badges(page)[:2] == [
        ("Scaling with ranks", ["emulated"]),
        ("Scaling with bandwidth", ["emulated"]),
    ]
    assert page.locator("svg").first.locator("polyline").count() == 2
    page.locator("svg:visible circle").nth(2).hover()
    assert page.inner_text("#tip").startswith("512 ranks at 100 Gbit/s\n51.0 ms")


def test_findings_show_their_code_and_diff_as_text(show):
    where = {
        "rule": "sync",
        "file": HOSTILE,
        "line": 3,
        "code": HOSTILE,
        "evidence": HOSTILE,
        "fix": "Move it.",
    }
    result = FixResult(
        applied=[Applied(**where, predicted_ms=2, gain_ms=1, provenance="measured")],
        remaining=[Finding(**where, cost_ms=4, fixable=False, provenance="estimated")],
        diff=f"--- a\n+++ b\n@@ -1 +1 @@\n-{HOSTILE}\n+pass\n",
        warnings=[HOSTILE, "name \udcff"],
        speedup=1.1,
        predicted_speedup=1.2,
    )
    page = show(result)
    assert page.locator("b").count() == 0
    assert page.inner_text("section .removed").strip() == f"-{HOSTILE}"
    assert page.locator("article .badge").all_inner_texts() == ["measured", "estimated"]


def test_the_scorecard_keeps_provenances_apart(show):
    def score(name, ranks, provenance, step_ms, equivalent=True):
        gate, speedup = Gate(equivalent=equivalent, reason="a reason"), 100 / step_ms
        ratios = {
            "speedup": speedup,
            "speedup_interval": (speedup * 0.9, speedup * 1.1),
            "efficiency": speedup / ranks,
        }
        kind = {"name": name, "ranks": ranks, "provenance": provenance, "scaling": "strong", "command": ""}
        targets = [OnTarget(target="h200", step_ms=step_ms, fits=True, efficiency=1)]
        return Score(**kind, **ratios, step_ms=step_ms, gate=gate, equivalent=equivalent, targets=targets)

    ranking = Ranking(
        places=[Place(HOSTILE, 1), Place("single", 0.5)],
        weights={"speed": 1},
        flips=[Flip("speed", 0.1, "single")],
        kept_share=0.9,
        within_noise=False,
    )
    cases = [(2, "measured"), (8, "estimated")]
    verdict = {
        "measures": ["speed"],
        "frontier": [HOSTILE],
        "beaten_by": {"single": HOSTILE},
        "fastest": HOSTILE,
    }
    scores = [
        each
        for n, kind in cases
        for each in (score("single", 1, kind, 100), score(HOSTILE, n, kind, 120 / n))
    ]
    result = CompareResult(
        suite="suite.toml",
        baseline="single",
        tolerance=1e-3,
        cluster=None,
        strategies=[*scores, score("summed", 2, "measured", 1, equivalent=False)],
        comparisons=[
            Comparison(ranks=n, provenance=kind, scaling="strong", ranking=ranking, **verdict)
            for n, kind in cases
        ],
        code_divergence=0.1,
        complexipy_version="9",
    )
    page = show(result)
    assert [sources for title, sources in badges(page) if title == "Strong scaling"] == [
        ["measured"],
        ["estimated"],
    ]
    step = page.locator("section tr:visible", has_text="Step").first
    assert step.locator(".good").all_inner_texts() == ["15.0 ms"]
    page.get_by_role("tab", name="2 ranks, measured").click()
    # The strategy that fails the gate is the quickest, and is neither marked best nor drawn.
    assert step.locator(".good").all_inner_texts() == ["60.0 ms"]
    assert page.locator("svg:visible circle").count() == 4 and page.locator("b").count() == 0
    result.comparisons[1].fastest, scores[2].step_band_ms = "single", (90, 130)
    answer = show(result).inner_text("h1")
    assert answer.startswith("Nothing at 8 ranks (estimated) is as fast as single on 1 rank")
    assert "100 ms (80% band: 90.0 to 130 ms)" in answer
