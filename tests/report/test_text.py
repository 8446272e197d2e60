"""Text from a file stays text, in whichever field of whichever result it arrives."""

import io
import re
from html.parser import HTMLParser

import pytest
from rich.console import Console

from tests.report.samples import result_of
from torchtwin import results
from torchtwin.reporters import terminal
from torchtwin.reporters.export import file_text
from torchtwin.reporters.reports import document_of

HOSTILE = "\x1b]0;x\x07\x9b2J\u202e[blink]\"'></script><b onclick=x>{{7*7}}"
RESULTS = [name for name in results.__all__ if name != "Result"]


def markup_of(page):
    found = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.add((tag, *(name for name, _ in attributes)))
    parser.feed(page)
    return found


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", RESULTS)
def test_no_field_reaches_a_terminal_or_a_page_as_markup(name, rows):
    result, printed = result_of(name, HOSTILE, rows), io.StringIO()
    for block in terminal.render(document_of(result)):
        Console(file=printed, width=1000, force_terminal=True, highlight=False).print(block)
    assert "\x1b[5m" not in printed.getvalue()  # what rich makes of [blink]
    page = file_text(result, ".html")
    for text in (re.sub(r"\x1b\[[\d;]*m", "", printed.getvalue()), page, result.to_json()):
        assert not set("\x1b\x07\x9b\u202e") & set(text)
    assert markup_of(page) == markup_of(file_text(result_of(name, "plain", rows), ".html"))
