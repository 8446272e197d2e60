"""A document as one HTML page, which works offline."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from torchtwin.redaction.text import redact
from torchtwin.reporters.charts import plot
from torchtwin.reporters.document import (
    Block,
    Card,
    Document,
    Facts,
    Headline,
    KeyFigure,
    PageOnly,
    Section,
    is_empty,
)
from torchtwin.reporters.wording import code_spans, printable
from torchtwin.results.base import Provenance
from torchtwin.version import __version__

MOST_ROWS = 500
_ASSETS = Path(__file__).with_name("assets")
_MEANINGS: dict[Provenance, str] = {
    "measured": "taken from a real run",
    "replayed": "timed as the twin ran on made-up values",
    "emulated": "timed as the script ran among ranks that were not there",
    "estimated": "worked out from shapes and models, and not run",
}


def page_text(document: Document, warnings: Sequence[str]) -> str:
    """What stands outside any section goes to the top."""
    blocks = _on_page(document)
    figures = [each for each in blocks if isinstance(each, KeyFigure)]
    sections = [each for each in blocks if isinstance(each, Section) and _on_page(each.blocks)]
    told = {(each.name, each.text) for each in figures}
    facts = {
        name: text
        for each in blocks
        if isinstance(each, Facts)
        for name, text in each.rows.items()
        if (name, text) not in told
    }
    used = {
        each.provenance
        for part in (blocks, *(s.blocks for s in sections))
        for each in part
        if isinstance(each, KeyFigure | Card)
    }
    used |= {source for each in sections for source in each.provenance}
    script = "\n".join((_ASSETS / each).read_text("utf-8") for each in ("page.js", "timeline.js"))
    return (
        _templates()
        .get_template("page.html.j2")
        .render(
            answer=next((each.text for each in blocks if isinstance(each, Headline)), ""),
            figures=figures,
            facts=Facts(facts),
            rest=[each for each in blocks if not isinstance(each, Headline | KeyFigure | Facts | Section)],
            sections=_paired(sections),
            warnings=list(map(str, warnings)),
            meanings={word: meaning for word, meaning in _MEANINGS.items() if word in used},
            version=__version__,
            style=Markup((_ASSETS / "page.css").read_text("utf-8")),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )


def _on_page(blocks: Iterable[Block]) -> list[Block]:
    spliced = (_on_page(block.blocks) if isinstance(block, PageOnly) else [block] for block in blocks)
    return [each for part in spliced for each in part if not is_empty(each)]


def _paired(sections: Iterable[Section]) -> list[Section]:
    """Narrow sections sit two abreast. One that would be left alone takes the whole width."""
    laid = []
    for wide, group in groupby(sections, lambda each: each.wide):
        run = list(group)
        laid += [*run[:-1], run[-1]._replace(wide=wide or len(run) % 2 == 1)]
    return laid


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: (
            _shown(value) if isinstance(value, str) and not isinstance(value, Markup) else value
        ),
    )
    templates.globals.update(plot=plot, on_page=_on_page, most_rows=MOST_ROWS)
    templates.filters["kind"] = lambda block: type(block).__name__
    templates.filters["prose"] = _prose
    return templates


def _shown(text: str) -> str:
    """The names in a drawn step are no part of the result, so they have not been redacted with it."""
    return printable(redact(text))


def _prose(sentence: str) -> Markup:
    pieces = code_spans(_shown(sentence))
    return Markup().join(
        Markup("<code>{}</code>").format(piece) if is_code else piece for piece, is_code in pieces
    )
