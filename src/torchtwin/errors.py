"""The errors that torchtwin raises on purpose, and its warnings. Code tells them apart by `code`, never by text."""

from typing import Self


class TorchtwinError(Exception):
    """The message names the file, the cause and the remedy. The command line prints it and exits with status 2."""

    code = "usage"


class InputError(TorchtwinError):
    """A file cannot be read, is damaged, or does not hold what is needed."""

    code = "bad-input"


class OutputError(TorchtwinError):
    code = "cannot-write"


class ScriptError(TorchtwinError):
    """The user's own command failed, or ended before it had given what was asked of it."""

    code = "script-failed"


class Notice(str):
    """A warning: its text, with a `code` that stays the same when the wording changes."""

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        notice = super().__new__(cls, text)
        notice.code = code
        return notice

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.code, str(self))

    def about(self, subject: str) -> "Notice":
        return Notice(self.code, f"{subject}: {self}")


def first_line(error: BaseException | str) -> str:
    return str(error).strip().partition("\n")[0][:200]
