"""How much interpreter work to do before each op. It comes from the recording alone."""

import numpy as np

from torchtwin.errors import TorchtwinError
from torchtwin.ops import Call, TensorSpec
from torchtwin.replayer.runtime import host
from torchtwin.twin import Environment, Ints, Step

_SMALLEST_PIECE_UNITS = 16
_MOST_UNITS = 3e9
_USUAL_CALL_UNITS = 2.8
"""What calling an operator costs where the twin does not say. The ratio varies little between hosts."""


def host_units(step: Step, environment: Environment, *, wanted: bool) -> Ints:
    """Units of `host` before each op, and after the last."""
    program = step.program
    if step.host is None or not len(program) or not wanted:
        return np.zeros(len(program) + 1, np.int64)
    # A trace does not say how fast its host was, so that is taken to be as fast as this one.
    unit_us = environment.host_unit_us or float(np.median([host.unit_us() for _ in range(21)]))
    call_units = environment.call_us / unit_us if environment.call_us else _USUAL_CALL_UNITS
    units = np.nan_to_num(np.append(step.host.gap_us, step.host.tail_us)) / unit_us
    if not units.sum() <= _MOST_UNITS:
        raise TorchtwinError(
            "the input says that the script worked for over ten minutes between the operators of one step. "
            "Replay it with --no-host."
        )
    # Calling an operator from Python is itself host work, so only the rest is added.
    units[:-1] -= (
        call_units * np.array([_call_weight(call) for call in program.calls])[program.table.column("call")]
    )
    # A backward pass in C++ is quicker than our calls. What it overspends comes off the work before it.
    total = np.cumsum(units)
    due = np.maximum(np.minimum.accumulate(total[::-1])[::-1], 0)
    return np.diff(np.floor(due / _SMALLEST_PIECE_UNITS).astype(np.int64) * _SMALLEST_PIECE_UNITS, prepend=0)


def _call_weight(call: Call) -> float:
    """What calling it costs among real work, against the simplest call in a tight loop.

    Fitted to the time between operators in profiled replays of a small Llama, MLP, CNN and GRU.
    """
    lists = sum(isinstance(argument, tuple) for argument in call.args)
    scalars = sum(not isinstance(argument, tuple | TensorSpec | None) for argument in call.args)
    return 1.25 + 0.5 * scalars + 1.25 * lists + 0.15 * len(call.output_tensors)
