"""Results as self-contained pages. `results/NAME.py` is drawn by `sections` in the module NAME of this package.

The answer and the facts under it are the terminal's. A result with no module here gets all of that text as its page.
"""

import base64
import hashlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from torchtwin import __version__
from torchtwin.redaction.text import redact
from torchtwin.reporters.html.blocks import MEANINGS, Card, Facts, Section
from torchtwin.reporters.html.plotting import plot
from torchtwin.reporters.html.printed import printed
from torchtwin.reporters.redaction import redacted
from torchtwin.reporters.wording import printable
from torchtwin.results.base import Result

_ASSETS = Path(__file__).with_name("assets")


def page(result: Result) -> str:
    result = redacted(result)
    name = f"{__name__}.{type(result).__module__.rpartition('.')[2]}"
    text, sections, figures = printed(result), [], []
    if find_spec(name):
        module = import_module(name)
        sections, figures = _paired(module.sections(result)), list(module.key_figures(result))
    script = "\n".join((_ASSETS / each).read_text("utf-8") for each in ("page.js", "timeline.js"))
    used = {each for part in (*sections, *figures) for each in part.provenance}
    used |= {
        card.provenance
        for part in sections
        for card in part.blocks
        if isinstance(card, Card) and card.provenance
    }
    told = {(each.name, each.text) for each in figures}
    facts = [row for row in text.facts.rows if row not in told] if text.facts else []
    rendered = (
        _templates()
        .get_template("page.html.j2")
        .render(
            text=text,
            facts=Facts(facts),
            figures=figures,
            sections=sections,
            warnings=result.warnings,
            meanings={word: meaning for word, meaning in MEANINGS.items() if word in used},
            version=__version__,
            style=Markup((_ASSETS / "page.css").read_text("utf-8")),
            script=Markup(script),
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )
    )
    # A file's name can hold bytes that are no text.
    return rendered.encode(errors="backslashreplace").decode()


def framed(result: Result) -> str:
    """For a notebook, whose own styles and scripts must not mix with the page's."""
    frame = (
        'title="torchtwin" sandbox="allow-scripts" style="width:100%;height:720px;border:0;resize:vertical"'
    )
    return f'<iframe {frame} srcdoc="{escape(page(result))}"></iframe>'


def _paired(sections: Iterable[Section]) -> list[Section]:
    """Narrow sections sit two abreast. One that would be left alone takes the whole width."""
    laid = []
    for wide, group in groupby(
        (each for each in sections if each.blocks or each.note), lambda each: each.wide
    ):
        run = list(group)
        laid += [*run[:-1], replace(run[-1], wide=wide or len(run) % 2 == 1)]
    return laid


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=FileSystemLoader(_ASSETS),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # The names in a drawn step are no part of the result.
        finalize=lambda value: printable(redact(value)) if type(value) is str else value,
    )
    templates.globals["plot"] = plot
    templates.filters["kind"] = lambda block: type(block).__name__
    return templates
