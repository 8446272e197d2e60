"""Ordinary jobs, finished on a page in Chromium."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import torchtwin
from tests import support
from tests.docs.pages import EXAMPLES
from tests.report.twins import LAYERS, twin_file
from torchtwin.reporters.wording import cost, duration, size
from torchtwin.twin import Rank, file

TINY = {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 256, "n_positions": 16}
PRICES = {"h100-sxm": 2.5, "l4": 0.01, "b200": 6}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    model = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 2))
    step = support.trainer(
        model, lambda model: model(torch.randn(4096, 1024)).sum(), torch.optim.AdamW(model.parameters())
    )
    return support.recorded(tmp_path_factory.mktemp("job"), step)


def section(page, title):
    return page.locator("section", has=page.locator("h2", has_text=title))


def rows(part):
    """Those of its first table that can be seen, by header."""
    table = part.locator("table").first
    headers = table.locator("th").all_inner_texts()
    seen = table.locator("tbody tr:visible").all()
    return [dict(zip(headers, row.locator("td").all_inner_texts(), strict=True)) for row in seen]


def copied(button):
    button.click()
    return button.page.evaluate("navigator.clipboard.readText()")


def test_three_priced_targets(job, show):
    result = torchtwin.estimate(job, list(PRICES), prices=PRICES, sweep=True, host_us=0)
    by_name, page = {each.target: each for each in result.targets}, show(result)
    answer = page.inner_text("h1")
    assert f"fastest on b200, at {duration(by_name['b200'].step_ms)} a step (80% band: " in answer
    assert f"cheapest on l4, at {cost(by_name['l4'].cost_per_1000_steps)} for 1,000 steps" in answer
    for row in rows(section(page, "Targets")):
        alone = torchtwin.estimate(job, row["Target"], sweep=True, host_us=0).sweep.points
        assert row["Clock of least energy"].startswith(
            f"{min(alone, key=lambda p: p.energy_j).clock_mhz:.0f} MHz"
        )
    assert f"least energy on h100-sxm is {result.sweep.least_energy.clock_mhz:.0f} MHz" in page.inner_text(
        "main"
    )


@pytest.mark.parametrize(
    ("prices", "said"), [(None, "No price was given"), ({"l4": 1, "b200": 6}, "no price for h100-sxm")]
)
def test_nothing_is_called_cheapest_without_every_price(job, show, prices, said):
    page = show(torchtwin.estimate(job, list(PRICES), prices=prices))
    assert "cheapest" not in page.inner_text("header").lower()
    hint = section(page, "Targets").locator("p", has_text=said)
    assert hint.locator("code").inner_text() == "--price NAME=COST"


def test_a_job_that_does_not_fit_says_by_how_much_and_why(job, show, tmp_path):
    room = torchtwin.estimate(job, "l4").reserved_memory_bytes
    (tmp_path / "small.toml").write_text(f'base = "l4"\nmemory = "{room >> 20} MiB"')
    result = torchtwin.estimate(job, tmp_path / "small.toml")
    page, memory = show(result), result.memory
    needed = size(memory.capacity_bytes - memory.headroom_bytes)
    assert re.match(
        rf"It does not fit on .*: a GPU needs {needed} \(80% band: .*\) but has", page.inner_text("h1")
    )
    assert page.locator("h2 span").first.inner_text() == "Memory needed"
    parts = {row["Part"]: row["Size"] for row in rows(section(page, "Memory needed"))}
    assert (
        parts["activations"] == size(memory.parts.activations_bytes) and parts["all that is needed"] == needed
    )


def test_the_memory_chart_has_a_number_for_each_part(job, show):
    result = torchtwin.show(job)
    legend = section(show(result), "Memory over time").locator(".legend li").all_inner_texts()
    assert f"parameter: {size(result.memory_bytes_by_role['parameter'])}" in legend
    assert f"optimizer state: {size(result.memory_bytes_by_role['optimizer_state'])}" in legend


@pytest.fixture
def uneven(tmp_path):
    """Eight ranks of sixteen, of which rank 2 is slow and rank 5 is large."""
    usual, slow, large = (
        file.load(twin_file(tmp_path / f"{n}.twin", **own))
        for n, own in enumerate([{}, {"ops": [*LAYERS, *LAYERS]}, {"side": 128}])
    )
    ranks = tuple(Rank(n, {2: slow, 5: large}.get(n, usual).ranks[0].steps) for n in range(8))
    file.save(replace(usual, ranks=ranks, world_size=16), tmp_path / "uneven.twin")
    return tmp_path / "uneven.twin"


@pytest.mark.parametrize(
    "command", [torchtwin.show, lambda path: torchtwin.estimate(path, cluster="dgx-h100")]
)
def test_the_slowest_and_the_fullest_rank_are_named(uneven, show, command):
    ranks = section(show(command(uneven)), "Ranks")
    assert {row["Ranks"]: row["Note"] for row in rows(ranks) if row["Note"]} == {
        "rank 2": "slowest",
        "rank 5": "fullest",
    }
    assert "The input has 8 of the job's 16 ranks" in ranks.inner_text()


def test_energy_says_of_how_many_gpus(uneven, show):
    page = show(torchtwin.estimate(uneven, "l4"))
    assert "a step, on 16 GPUs" in page.inner_text("header")
    assert "Energy of a GPU" in rows(section(page, "Time by operator"))[0]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my model.json").write_text(json.dumps(TINY))
    return "my model.json"


def test_a_plan_is_filtered_and_sorted_and_each_command_stays_with_its_row(config, show):
    result = torchtwin.plan(config, "dgx-h100", gpus=4, batch=8, seq=16, top=12)
    page = show(result)
    layouts = section(page, "Layouts")
    assert f"ahead of layout 2 by {result.layouts[0].beats_next_by}" in layouts.inner_text()
    assert [row["Tie"] == "tie" for row in rows(layouts)][1:] == [
        each.ties_with_first for each in result.layouts[1:10]
    ]
    assert rows(section(page, "Time of layout 1"))
    wanted = {number for number, each in enumerate(result.layouts, 1) if each.tp == 2}
    assert 0 < len(wanted) < len(result.layouts)
    layouts.get_by_role("button", name="Show all").click()
    for typed in ("TP 2", "tp2", " tp=2 ", "TP\N{NO-BREAK SPACE}2"):
        layouts.get_by_role("searchbox").fill(typed)
        assert {int(row["No."]) for row in rows(layouts)} == wanted
    layouts.get_by_role("searchbox").fill("")
    layouts.get_by_role("button", name="Step", exact=True).click()
    top, last = layouts.locator("tbody tr").first, result.layouts[int(rows(layouts)[0]["No."]) - 1]
    assert last is not result.layouts[0]
    assert copied(top.get_by_role("button").last).replace("\\\n", "").split() == last.command.split()


def test_the_cheapest_option_is_marked(config, show):
    prices = {"dgx-a100": 1, "dgx-h100": 100}
    page = show(torchtwin.plan(config, list(prices), gpus=1, batch=1, seq=16, price=prices))
    notes = {row["Cluster"]: row["Note"] for row in rows(section(page, "Options"))}
    assert notes == {"dgx-a100": "cheapest, fewest GPUs", "dgx-h100": ""}


def test_a_search_in_which_nothing_fits_explains_the_smallest_layout(show):
    result = torchtwin.plan(EXAMPLES / "llama-3.1-8b.json", "dgx-h100", gpus=1, batch=1, seq=128)
    page = show(result)
    assert result.layouts == [] and result.nearest.fits is False
    assert re.match(
        r"It does not fit on 1 × h100-sxm, .* GiB \(80% band: .*\) but has", page.inner_text("h1")
    )
    parts = {row["Part"]: row["Size"] for row in rows(section(page, "Memory needed"))}
    assert parts["weights"] == size(2 * result.parameters)


def test_a_copied_command_runs(config, show):
    page = show(torchtwin.plan(config, "dgx-h100", gpus=2, batch=2, seq=16, tp=2, pp=1, dp=1, micro_batch=2))
    command = copied(section(page, "Running layout 1").get_by_role("button").last)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
    }
    done = subprocess.run(
        ["bash", "-c", command], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0 and "loss" in done.stdout, done.stderr


def test_serving_says_why_the_first_leads_and_copies_each_command(config, show):
    result = torchtwin.serving(config, ["l4", "h200"], input_len=8, output_len=4, gpus=1, max_batch=4)
    layouts = section(show(result), "Layouts")
    assert "The first" in layouts.locator("p.strong").inner_text()
    assert (
        copied(layouts.get_by_role("button", name="Copy").nth(1)).replace("\\\n", "").split()
        == result.layouts[1].command.split()
    )


def test_a_timeline_accounts_for_every_gpu(config, show):
    planned = show(
        torchtwin.plan(config, "dgx-h100", gpus=16, batch=8, seq=16, tp=2, pp=2, dp=4, micro_batch=1)
    )
    titles = "unpack(document.querySelector('.timeline').dataset.packed).then((all) => all.groups.map((g) => g.title))"
    assert planned.evaluate(titles) == ["ranks 0–7", "ranks 8–15"]
    served = show(torchtwin.serving(config, "h200", input_len=8, output_len=4, gpus=4, tp=2, concurrency=4))
    assert "It shows 2 of the 4 GPUs" in section(served, "Timeline").inner_text()
