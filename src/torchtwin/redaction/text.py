"""Free text, such as a label, a warning or a line of code. No list can say what is harmless there."""

import re
import shlex
from collections.abc import Iterable, Sequence

from torchtwin.redaction.commands import HIDDEN, redact_command, secrets_in
from torchtwin.redaction.paths import short_path

_CREDENTIAL = (
    r"(?:pass(?:word|wd|phrase)|secret|(?:api|access|secret)[_-]?key|(?:hf|hub|api|auth|access)[_-]?token)"
)
_VALUE = r"""(?:"[^"\n]*+"|'[^'\n]*+'|[^\s"'`,;)]++)"""
# Each branch has one group, which is what stays.
_SECRETS = re.compile(
    rf"""(://)[^\s"'`<>()]++"""
    rf"""|((?i:{_CREDENTIAL})(?:=(?!=)|["']?\ ?[=:]\ ?(?=["']))|--(?:token|{_CREDENTIAL})[=\ ]|Bearer\ ){_VALUE}"""
    r"|()\b(?:hf_|gh[opsu]_|AKIA|AIza)[A-Za-z0-9]{16}[\w-]*+"
    r"|()\b(?:sk-|github_pat_|glpat-|xox[abp]-|eyJ)[\w.-]{20,}+"
)
_LETTERS = r"""[^\s/\\"'`<>()\[\]{},;:|*]"""
# A folder may have spaces in its name. A word with a dot in it is more likely a file's, with a sentence after it.
_FOLDER = rf"(?:(?:(?:(?!\.){_LETTERS})++\ ){{0,2}}{_LETTERS}++[/\\]++)"
# One from a root or a home; one in another's home; and one that leads through a home.
_PATH = re.compile(
    rf"(?<![\w/\\)\]}}<*])(?:/|~[\w.-]{{0,32}}/|\.\./|[A-Za-z]:[/\\]++|\\\\(?=\w++\\)){_FOLDER}++{_LETTERS}*+"
    rf"|(?<![\w/\\])~[\w.-]{{1,32}}/{_LETTERS}++"
    rf"|(?<![\w./\\-])(?:[\w.-]++/){{0,8}}?(?:home|Users)/{_FOLDER}++{_LETTERS}*+"
)


def redact(text: str) -> str:
    """Without addresses, whole paths, and what is spelled like a credential."""
    text = _SECRETS.sub(lambda match: f"{match[match.lastindex or 0]}{HIDDEN}", text)
    return _PATH.sub(_shortened, text) if "/" in text or "\\" in text else text


class Redactor:
    """`redact`, for text that may also quote one of these commands, or a secret in them."""

    def __init__(self, commands: Iterable[Sequence[str]]) -> None:
        self._known: dict[str, str] = {}
        for words in commands:
            self._known |= dict.fromkeys(secrets_in(words), HIDDEN)
            shown = redact_command(words)
            # Without the program too, since a launcher may have taken its place.
            for start in range(min(len(words) - 1, 2)):
                self._known[shlex.join(words[start:])] = " ".join(shown[start:])
        longest_first = sorted(self._known, key=len, reverse=True)
        self._pattern = re.compile(f"(?<![^\\W_])(?:{'|'.join(map(re.escape, longest_first))})(?![^\\W_])")

    def __call__(self, text: str) -> str:
        return redact(self._pattern.sub(lambda match: self._known[match[0]], text) if self._known else text)


def _shortened(match: re.Match[str]) -> str:
    path = match[0].rstrip(".")  # A sentence may end with it.
    return short_path(path) + match[0][len(path) :]
