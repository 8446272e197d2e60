"""Runs one command, and turns its outcome into text and an exit status.

It imports nothing from outside the standard library, so that a broken installation too ends in a message.
"""

import gc
import signal
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from inspect import signature
from typing import TYPE_CHECKING

import torchtwin
from torchtwin.cli import failures
from torchtwin.cli.console import (
    ReaderGoneError,
    output_to_stderr,
    prepare_streams,
    print_message,
    print_result,
    write_message,
    write_output,
)
from torchtwin.cli.progress_bar import showing_progress
from torchtwin.errors import TorchtwinError
from torchtwin.files import check_output
from torchtwin.files.ledger import using_ledger
from torchtwin.reporters.wording import printable
from torchtwin.version import __version__

if TYPE_CHECKING:
    from torchtwin.results import Result

DONE, THRESHOLD_MISSED, FAILED, OUR_BUG, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 70, 130, 141


def run() -> None:
    # A scheduler's kill or a closed terminal cleans up as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    gc.set_threshold(200_000)  # Imports and reading make many objects, and few cycles.
    prepare_streams()
    status = main(sys.argv[1:])
    gc.freeze()  # The last collection would walk all of a large trace, only to exit.
    sys.exit(status)


def main(arguments: Sequence[str]) -> int:
    try:
        return _carry_out(arguments)
    except TorchtwinError as error:
        print_message("error", str(error))
        return FAILED
    except KeyboardInterrupt:
        print_message("stopped", "interrupted before the command had finished.")
        return INTERRUPTED
    except ReaderGoneError:
        return PIPE_CLOSED
    except BaseException as error:  # Python's own status for it would be 1.
        traceback.clear_frames(error.__traceback__)  # gives back the memory that may have run out
        if message := failures.explain(error):
            print_message("error", message)
            return FAILED
        write_message(printable(traceback.format_exc()))
        print_message(
            "internal error",
            f"this is a bug in torchtwin {__version__}. Please report it, with the command, the lines above "
            "and the output of `torchtwin doctor`.",
        )
        return OUR_BUG


def _carry_out(arguments: Sequence[str]) -> int:
    from torchtwin.cli.parsing import parse

    if isinstance(parsed := parse(arguments), str):
        write_output(parsed)
        return DONE
    command, options = parsed
    if command.name != "doctor":
        # From deep in a chain of imports it can take twice as long, as Python 3.11 maps and unmaps its stack.
        import numpy  # noqa: F401
    as_json, page, force = options.pop("json", False), options.pop("html", None), options.get("force", False)
    function = getattr(torchtwin, "_".join(command.words))
    if "force" not in signature(function).parameters:
        options.pop("force", None)
    with using_ledger(), output_to_stderr() if as_json else nullcontext():
        if page is not None:  # Commands know nothing of it, and it must be refused before their long work.
            values = (value if isinstance(value, list | tuple) else [value] for value in options.values())
            check_output(
                page, force=force, keep=[word for value in values for word in value if isinstance(word, str)]
            )
        with showing_progress(f"running {command.name}"):
            result: Result = function(**options)
    if not result.is_printed_elsewhere:
        # A closed pipe does not lose the page, and a page that cannot be written does not lose the result.
        try:
            if page is not None:
                with showing_progress("drawing the page"):
                    result.save_html(page, force=force)
        finally:
            print_result(result, as_json=as_json)
        if page is not None:
            print_message("page", page)
    return THRESHOLD_MISSED if result.threshold_missed else DONE
