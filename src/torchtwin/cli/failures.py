"""Telling a failure of the machine from a bug of ours."""

import errno
import traceback

from torchtwin.torch_private.failures import is_out_of_memory

_REMEDIES = {
    errno.ENOSPC: "Free some space there, or point TMPDIR elsewhere.",
    errno.EDQUOT: "Free some space there, or point TMPDIR elsewhere.",
    errno.EMFILE: "Raise the limit with `ulimit -n`.",
    errno.EAGAIN: "Raise the limit on processes with `ulimit -u`.",
    errno.EACCES: "Check its permissions.",
}


def explain(error: BaseException) -> str | None:
    """A message for what the machine or the installation caused. None for anything else, which is our bug."""
    if is_out_of_memory(error):
        return (
            "there is not enough memory to finish. Free some, raise its limit, or work on less at a time: "
            "one rank's files, or a part chosen with --only."
        )
    if package := _broken_package(error):
        cause = f"{type(error).__name__}: {str(error).strip()}"
        return f"cannot import {package} ({cause}). Install it afresh; `torchtwin doctor` shows what works."
    if isinstance(error, OSError):
        what = "the system refused" if error.filename is None else f"cannot use {error.filename}"
        remedy = _REMEDIES.get(error.errno or 0, "`torchtwin doctor` shows what works here.")
        return f"{what}: {error.strerror or error}. {remedy}"
    if isinstance(error, SystemExit):
        return f"code that the command imported asked to exit ({error.code}). It must only define things."
    return None


def _broken_package(error: BaseException) -> str | None:
    """The other party's package that is missing, or that failed as it was being imported."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        spec = frame.f_globals.get("__spec__") if frame.f_code.co_name == "<module>" else None
        if spec and not spec.name.startswith("torchtwin"):
            return str(spec.name.partition(".")[0])
    if isinstance(error, ImportError) and error.name and not error.name.startswith("torchtwin"):
        return error.name.partition(".")[0]
    return None
