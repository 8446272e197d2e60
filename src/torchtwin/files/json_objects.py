"""A JSON object that someone edited or pasted: with comments, trailing commas, or a title above it."""

import json
import re
from typing import Any

from torchtwin.errors import InputError
from torchtwin.files import PathLike
from torchtwin.files.text import plain_key, read_text, shown, unpasted

# A string or comment that never ends matches too, or it would be scanned again from each of its quotes.
_STRING = r'"(?:\\.|[^"\\\n])*+"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*+[\]}}])")


def read_json_object(path: PathLike, what: str) -> dict[str, Any]:
    """`what` says what the file should be. A key that is given twice must have one value."""

    def without_clashes(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if (first := values.setdefault(plain_key(key), value)) is not value and first != value:
                raise InputError(
                    f"{path} gives {shown(key)} as {shown(first)} and as {shown(value)}. Keep one."
                )
        return dict(pairs)

    text = read_text(path, what)
    text = text if _is_json(text) else _plain_json(text)
    if (start := text.find("{")) < 0 or (text.lstrip().startswith("[") and _is_json(text)):
        raise InputError(f"{path} does not hold a JSON object. Give {what}.")
    try:
        values, end = json.JSONDecoder(object_pairs_hook=without_clashes).raw_decode(text, start)
        if "{" in text[end:] or '":' in text[:start] + text[end:]:
            raise json.JSONDecodeError("There are keys outside the one object", text, end)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: it is not valid JSON. {error.msg}. Give {what}."
        ) from None
    except (ValueError, RecursionError):
        raise InputError(
            f"{path} has brackets nested hundreds deep, or a number of thousands of digits. Is it {what}?"
        ) from None
    return dict(values)


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _plain_json(text: str) -> str:
    """Every line keeps its number."""
    text = _COMMENT.sub(lambda found: found[1] or "\n" * found[0].count("\n"), unpasted(text))
    return _TRAILING_COMMA.sub(lambda found: found[1] or "", text)
