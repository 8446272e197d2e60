"""What the manual names exists: links, files, commands and flags. That includes blocks that do not run."""

import ast
import re
import tomllib
from functools import cache
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.pages import EXAMPLES, PAGES, ROOT, anchors, blocks, code_spans, links, name_of
from torchtwin.cli.parsing import parse

FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
OTHER_PROGRAMS_FLAGS = {"--standalone", "--nproc-per-node", "--nnodes", "--no-deps"}

each_page = pytest.mark.parametrize("page", [*PAGES, EXAMPLES / "README.md"], ids=name_of)


@cache
def flags_in(path):
    """The flags that the Python files at or under a path spell out."""
    files = path.rglob("*.py") if path.is_dir() else [path]
    texts = (file.read_text(encoding="utf-8") for file in files)
    return {
        flag for text in texts for flag in re.findall(r'"(?:-\w )?(--[a-z][a-z0-9-]*)(?: \w+)?["/]', text)
    }


@each_page
def test_links_lead_somewhere(page):
    for link in links(page):
        url = urlsplit(link)
        if not url.scheme:
            target = page.parent / unquote(url.path) if url.path else page
            assert target.exists(), link
            assert not url.fragment or url.fragment in anchors(target), link


def test_the_manual_is_short():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in PAGES) < 14_000


def test_the_readme_links_every_page():
    linked = {ROOT / urlsplit(link).path for link in links(PAGES[0])}
    assert [name_of(page) for page in PAGES[1:] if page not in linked] == []


@each_page
def test_blocks_name_their_language_and_parse(page):
    for block in blocks(page):
        assert block.language in ("sh", "python", "toml", "json", "text", "diff"), block.where
        if block.language == "python":
            ast.parse(block.text, block.where)
        elif block.language == "toml":
            tomllib.loads(block.text)
        elif block.language == "text":
            assert not re.search(r"^torchtwin [a-z]+ .*--", block.text, re.MULTILINE), block.where


@each_page
def test_commands_parse(page):
    for block in blocks(page):
        for command in block.commands:
            arguments = command.torchtwin_arguments
            if arguments is not None and "pip" not in command.words:
                assert parse(arguments), f"{block.where}: {command.text}"


@each_page
def test_flags_in_prose_exist(page):
    known = OTHER_PROGRAMS_FLAGS.union(*(flags_in(ROOT / part) for part in ("src", "benchmarks", "examples")))
    named = {flag for span in code_spans(page) for flag in FLAG.findall(span)}
    assert {flag for flag in named if flag not in known and flag.replace("--no-", "--") not in known} == set()


@each_page
def test_benchmarks_exist_and_take_their_flags(page):
    lines = [*code_spans(page), *(command.text for block in blocks(page) for command in block.commands)]
    for line in lines:
        if found := re.search(r"python -m (benchmarks[\w.]*)(.*)", line):
            path = ROOT.joinpath(*found[1].split("."))
            assert (path / "__main__.py").exists() or path.with_suffix(".py").exists(), line
            source = path if path.is_dir() else path.with_suffix(".py")
            assert set(FLAG.findall(found[2])) <= flags_in(source), line


@each_page
def test_source_paths_exist(page):
    package = ROOT / "src" / "torchtwin"
    tops = {entry.name for folder in (ROOT, package) for entry in folder.iterdir() if entry.is_dir()}
    for span in code_spans(page):
        if re.fullmatch(r"[\w./-]+", span) and "/" in span and span.split("/")[0] in tops:
            assert (ROOT / span).exists() or (package / span).exists(), span


def test_the_architecture_lists_the_layers_that_are_enforced():
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["importlinter"]
    by_name = {contract["name"]: contract for contract in contracts["contracts"]}
    layers = enumerate(reversed(by_name["Layers"]["layers"]))
    light = {module.removeprefix("torchtwin.") for module in by_name["Reading is light"]["source_modules"]}
    enforced = {(at, name, name in light) for at, layer in layers for name in re.findall(r"\w+", layer)}

    text = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (\d) \| (.*?) \|", text, re.MULTILINE)
    listed = {
        (int(at), name, bool(star)) for at, cell in rows for name, star in re.findall(r"`(\w+)`(\*?)", cell)
    }
    assert listed == enforced
