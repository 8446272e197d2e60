import shutil

import pytest

from benchmarks.pages import NEXT_PAINT, launch


@pytest.fixture(scope="package")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield launch(playwright)


@pytest.fixture
def visit(browser):
    """Opens a page at a laptop's width. The test fails if the page logs anything or asks for anything."""
    context, problems, opened = browser.new_context(viewport={"width": 1280, "height": 800}), [], []
    context.grant_permissions(["clipboard-read"])
    context.set_default_timeout(20_000)
    context.on("console", lambda message: problems.append(message.text))
    context.on("weberror", lambda error: problems.append(error.error))
    context.on("request", lambda request: request.url in opened or problems.append(request.url))

    def visit(path):
        page = context.new_page()
        opened.append(path.as_uri())
        page.goto(path.as_uri())
        page.wait_for_selector(".timeline:not([data-ready])", state="detached")
        page.evaluate(NEXT_PAINT)
        return page

    yield visit
    context.close()
    assert problems == []


@pytest.fixture
def show(visit, tmp_path):
    def show(result):
        result.save_html(tmp_path / "page.html", force=True)
        return visit(tmp_path / "page.html")

    return show
