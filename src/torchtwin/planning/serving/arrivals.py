"""A CSV file of requests: when each came, and its lengths."""

import math
import re

import numpy as np

from torchtwin.files import PathLike
from torchtwin.files.spreadsheets import Column, plain_title, read_columns
from torchtwin.files.units import parse_number
from torchtwin.planning.serving.loads import LONGEST_REQUEST, Requests
from torchtwin.twin import Floats

# With the titles that Azure's, BurstGPT's and Vidur's published traces have.
_LENGTH = r"_?(len|length|tokens|token_count)?(_tokens)?"
_UNIT = r"(?:_(?:in_)?([mun]?s|(?:milli|micro|nano)?seconds|sec|min|minutes))?"
_COLUMNS = {
    "arrival_s": rf"(?:arrival|arrived|arrival_?time|arrived_at|time|timestamp|start|start_time){_UNIT}",
    "input_len": rf"isl|(num_)?(input|prompt|prefill|context|request)(?!$){_LENGTH}|input",
    "output_len": rf"osl|(num_)?(output|completion|decode|generated|response)(?!$){_LENGTH}|output",
}
_LATEST_EPOCH_S, _MOST_DAYS = 1e11, 400


def read_arrivals(path: PathLike, hit_rate: float = 0.0) -> Requests:
    """Rows may come in any order."""
    arrivals, *lengths = read_columns(path, "a file of arrivals", _COLUMNS)
    times_s = _seconds(arrivals)
    order = np.argsort(times_s, kind="stable")
    if (days := times_s[order[-1]] / 86400) > _MOST_DAYS:
        raise arrivals.error(
            order[-1],
            f"it comes {days:,.0f} days after row {arrivals.rows[order[0]]}. Check both, and call the column "
            "arrival_ms if it is in milliseconds.",
        )
    prompts, outputs = (np.array(each.counts(LONGEST_REQUEST), np.int64)[order] for each in lengths)
    return Requests(prompts, outputs, times_s[order], hit_rate=hit_rate)


def _seconds(column: Column) -> Floats:
    """Since the first."""
    named = re.fullmatch(_COLUMNS["arrival_s"], plain_title(column.title))
    unit, is_clock = named and named[1], ":" in column.cells[0]
    times = np.array(column.moments_s() if is_clock else column.numbers(unit or "s"))
    scale = 1.0 if is_clock else parse_number(f"1 {unit or 's'}", "s")
    if not unit and times.min() > _LATEST_EPOCH_S:  # Since 1970, in a smaller unit.
        scale = 1000.0 ** -math.ceil(math.log(times.min() / _LATEST_EPOCH_S, 1000))
    return np.asarray((times - times.min()) * scale)
