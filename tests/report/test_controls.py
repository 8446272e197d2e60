"""Using a page in headless Chromium."""

import pytest

import torchtwin
from benchmarks.pages import NEXT_PAINT, TRACE, large_twin
from tests.report.twins import LAYERS, twin_file
from torchtwin.cli.main import main
from torchtwin.reporters.reports import timeline
from torchtwin.twin import file

GUTTER, ROW = 92, 19


@pytest.fixture
def report(visit, tmp_path):
    def report(**options):
        torchtwin.report(twin_file(tmp_path / "job.twin", **options), tmp_path / "job.html")
        return visit(tmp_path / "job.html")

    return report


def point_at(page, share, row):
    """Move the mouse to a row of the timeline, that share of the way across. Returns the tip."""
    page.evaluate(NEXT_PAINT)
    box = page.locator(".slices").bounding_box()
    page.mouse.move(box["x"] + GUTTER + share * (box["width"] - GUTTER), box["y"] + (row + 0.5) * ROW)
    return page.inner_text("#tip") if page.is_visible("#tip") else ""


def view(page):
    page.evaluate(NEXT_PAINT)
    return page.inner_text(".range")


def pixels(page):
    page.evaluate(NEXT_PAINT)
    return page.evaluate("document.querySelector('.slices').toDataURL()")


def click(page, times=1):
    page.mouse.down(click_count=times)
    page.mouse.up(click_count=times)


def test_the_timeline_zooms_and_pans(report):
    page = report()
    assert view(page) == "0 ms to 100 ms" and "It spans" not in page.inner_text("main")
    assert point_at(page, 0.45, 3).startswith("aten::add\n10.0 ms, from 40.000 ms")
    assert point_at(page, 0.45, 2).startswith("Net.first\n50.0 ms")
    page.get_by_label("Zoom in").click()
    assert view(page) == "25.0 ms to 75.0 ms"
    point_at(page, 0.5, 3)
    page.mouse.down()
    point_at(page, 0, 3)
    page.mouse.up()
    assert view(page) == "50.0 ms to 100.0 ms"
    page.keyboard.press("ArrowLeft")
    assert view(page) == "40.0 ms to 90.0 ms"
    page.get_by_text("Whole step").click()
    point_at(page, 0.45, 3)
    click(page, 2)
    assert view(page) == "39.5 ms to 50.5 ms"
    page.keyboard.down("Control")
    page.mouse.wheel(0, 50)
    page.locator(".range", has_not_text="39.5 ms").wait_for()
    assert float(view(page).split()[0]) < 39


def test_ranks_share_a_clock_and_unfold(report):
    page = report(ranks=3)
    assert view(page) == "0 ms to 120 ms"
    assert point_at(page, 0.1, 1).startswith("aten::mm") and point_at(page, 0.1, 5) == ""
    point_at(page, 0.1, 0)
    click(page)
    assert point_at(page, 0.1, 1).startswith("Net\n")


def test_search_and_theme_repaint_the_timeline(report):
    page = report()
    light, background = pixels(page), "getComputedStyle(document.body).backgroundColor"
    page.get_by_label("Find a name").fill("ATEN::MM")
    assert page.inner_text(".found") == "2 found" and pixels(page) != light
    page.get_by_label("Find a name").fill("")
    assert pixels(page) == light
    pale = page.evaluate(background)
    page.click("#theme")
    assert page.evaluate(background) != pale and pixels(page) != light


def test_a_hit_among_thin_neighbours_has_the_tip(report):
    thin = [("aten::add", "Net", 0.01)] * 500
    page = report(ops=[*thin, ("aten::relu", "Net", 0.001), *thin])
    assert point_at(page, 0.501, 2).startswith("aten::add")
    page.get_by_label("Find a name").fill("relu")
    assert point_at(page, 0.501, 2).startswith("aten::relu")
    assert point_at(page, 0.6, 2).startswith("aten::add")


def test_hits_are_counted_by_kind_and_stepped_through(report):
    page = report(ranks=3)
    search, found = page.get_by_label("Find a name"), page.locator(".found")
    search.fill("Net.second")
    assert found.inner_text() == "6 found on the ranks drawn: 3 scopes, 3 operators"
    search.fill("aten::add")
    for number, move in enumerate([page.get_by_label("Next hit").click, lambda: search.press("Enter")]):
        move()
        page.locator("#tip", has_text=f"from {40 + 10 * number}.000 ms").wait_for()
        assert found.inner_text().startswith(f"{number + 1} of 3 found")
    for _ in range(2):
        page.get_by_label("Previous hit").click()
    page.locator("#tip", has_text="from 60.000 ms").wait_for()
    assert found.inner_text().startswith("3 of 3 found")
    search.fill("nothing")
    assert found.inner_text().startswith("0 found") and not page.get_by_label("Next hit").is_visible()


def test_a_timeline_says_why_it_outlasts_the_step(report):
    assert "It spans 120 ms and not the step's 100 ms on rank 0" in report(ranks=3).inner_text("main")


def test_tables_switch_unfold_sort_and_filter(report):
    page = report(ops=[("aten::mm", f"Net.layer{n}", 10.0 ** (n - 10)) for n in range(15)])
    names = page.locator("section tbody tr:visible td:first-child")
    assert names.all_inner_texts() == ["aten::mm"]
    page.get_by_role("tab", name="By module").click()
    assert names.count() == 12
    page.get_by_role("button", name="Show all 16").click()
    assert names.count() == 16
    for _ in range(2):
        page.get_by_role("button", name="Time", exact=False).click()
    assert names.all_inner_texts() == [*(f"Net.layer{n}" for n in range(15)), "Net"]
    page.get_by_role("searchbox", name="Filter").fill("layer12")
    assert names.all_inner_texts() == ["Net.layer12"]


@pytest.mark.parametrize("label", ["</script><b>bold</b>", "=1+1", '"><b x="{{7*7}}', "[bold]x[/bold] &amp;"])
def test_a_label_stays_text(label, visit, tmp_path, capsys):
    ops = [(label, module.replace("Net", label), ms) for _, module, ms in LAYERS[:2]] + LAYERS[2:]
    twin, other = twin_file(tmp_path / "a.twin", ops, label=label), twin_file(tmp_path / "b.twin")
    for more in ([], ["--against", str(other)]):
        assert main(["show", str(twin), *more, "--html", str(tmp_path / "a.html"), "--force"]) == 0
        assert label in capsys.readouterr().out
        page = visit(tmp_path / "a.html")
        assert page.locator("b").count() == 0 and page.locator("script").count() == 1
        assert label in page.locator("td:visible").all_inner_texts()
        page.locator(".slices").scroll_into_view_if_needed()
        assert point_at(page, 0.2, 1).startswith(label + "\n")


def test_a_notebook_shows_a_working_page(visit, tmp_path):
    cell = torchtwin.show(twin_file(tmp_path / "job.twin"))._repr_html_()
    (tmp_path / "notebook.html").write_text(f'<meta charset="utf-8"><link rel="icon" href="data:,">{cell}')
    frame = visit(tmp_path / "notebook.html").frame_locator("iframe")
    frame.locator(".timeline[data-ready]").get_by_label("Zoom in").click()
    frame.get_by_text("25.0 ms to 75.0 ms").wait_for()
    assert frame.locator("h1").inner_text().startswith("One step runs 3 operators")


def test_a_crowded_timeline_is_merged_and_says_so(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(timeline, "MOST_SLICES", 500)
    file.save(large_twin(20_000), tmp_path / "large.twin")
    torchtwin.report(tmp_path / "large.twin", tmp_path / "large.html")
    page = visit(tmp_path / "large.html")
    assert "are merged" in page.inner_text("section")
    assert " shorter\n" in point_at(page, 0.5, 4)
    [maxima] = (
        each for each in torchtwin.show(tmp_path / "large.twin").by_operator if "maximum" in each.name
    )
    page.get_by_label("Find a name").fill("aten::maximum")
    assert f"{maxima.count:,} operators" in page.inner_text(".found")


def test_the_megatron_trace_is_a_light_page(visit, data, tmp_path):
    torchtwin.report(data / TRACE, tmp_path / "megatron.html")
    assert (tmp_path / "megatron.html").stat().st_size < 10e6
    page = visit(tmp_path / "megatron.html")
    page.get_by_label("Find a name").fill("nccl")
    assert int(page.inner_text(".found").split()[0].replace(",", "")) >= 8
