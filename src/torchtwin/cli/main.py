"""Runs one command, and turns its outcome into text and an exit status.

It imports nothing from outside the standard library, so that a broken installation too ends in a message.
"""

import gc
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from torchtwin import __version__, progress
from torchtwin.cli import failures, streams
from torchtwin.cli.console import ProgressLine, print_message, print_result
from torchtwin.cli.parsing import parse
from torchtwin.errors import TorchtwinError
from torchtwin.files import check_output
from torchtwin.files.ledger import using_ledger
from torchtwin.reporters.wording import printable

if TYPE_CHECKING:
    from torchtwin.results.base import Result

DONE, THRESHOLD_MISSED, FAILED, OUR_BUG, INTERRUPTED, PIPE_CLOSED = 0, 1, 2, 70, 130, 141


def run() -> None:
    # A scheduler's kill or a closed terminal cleans up as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    gc.set_threshold(50_000)  # Imports and reading make many objects, and few cycles.
    streams.prepare()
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
    except streams.ReaderGoneError:
        return PIPE_CLOSED
    except BaseException as error:  # Python's own status for it would be 1.
        traceback.clear_frames(error.__traceback__)  # gives back the memory that may have run out
        if message := failures.explain(error):
            print_message("error", message)
            return FAILED
        streams.write_message(printable(traceback.format_exc()))
        print_message(
            "internal error",
            f"this is a bug in torchtwin {__version__}. Please report it, with the command, the lines above "
            "and the output of `torchtwin doctor`.",
        )
        return OUR_BUG


def _carry_out(arguments: Sequence[str]) -> int:
    options = parse(arguments)
    if isinstance(options, str):
        streams.write_output(options)
        return DONE
    with using_ledger():
        page = _take_page_option(options)
        result = _run_command(options)
    if not result.is_printed_elsewhere:
        _deliver(result, page, options)
    return THRESHOLD_MISSED if result.threshold_missed else DONE


def _take_page_option(options: Namespace) -> str | None:
    """Commands know nothing of `--html`. Its file is checked here, before their long work."""
    page: str | None = vars(options).pop("html", None)
    if page is not None:
        values = [value if isinstance(value, list) else [value] for value in vars(options).values()]
        words = [word for value in values for word in value if isinstance(word, str)]
        check_output(page, force=options.force, keep=words)
    return page


def _run_command(options: Namespace) -> "Result":
    progress_line = ProgressLine()
    try:
        with progress.listening(progress_line), streams.output_to_stderr() if options.json else nullcontext():
            result: Result = options.run(options)
            return result
    finally:
        progress_line.clear()


def _deliver(result: "Result", page: str | None, options: Namespace) -> None:
    """A closed pipe does not lose the page, and a page that cannot be written does not lose the result."""
    try:
        if page is not None:
            result.save_html(page, force=options.force)
    finally:
        print_result(result, as_json=options.json)
    if page is not None:
        print_message("page", page)
