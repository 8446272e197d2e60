"""How much interpreter work to do before each op. It comes from the recording alone."""

import numpy as np

from torchtwin.errors import TorchtwinError
from torchtwin.ops import Call, TensorSpec, is_view
from torchtwin.replayer.runtime import host
from torchtwin.twin import Environment, Floats, Ints, Phase, Program, Step, main_device
from torchtwin.twin.timings import trimmed_mean

_SMALLEST_PIECE_UNITS, _UNITS_TO_BEGIN_A_PIECE = 64, 6
_MOST_UNITS = 3e9
_NODE_UNITS = 2.7
_COLD_UNITS_PER_ROOT_BYTE, _MOST_COLD_UNITS = 0.016, 90


def host_units(step: Step, environment: Environment, *, wanted: bool) -> Ints:
    """Units of `host` before each op, and after the last."""
    program = step.program
    if step.host is None or not len(program) or not wanted:
        return np.zeros(len(program) + 1, np.int64)
    # Where a trace does not show how fast its host was, that is taken to be as fast as this one.
    unit_us = environment.host_unit_us or trimmed_mean(host.unit_us() for _ in range(2000))
    units = np.nan_to_num(np.append(step.host.gap_us, step.host.tail_us)) / unit_us
    if not units.sum() <= _MOST_UNITS:
        raise TorchtwinError(
            "the input says that the script worked for over ten minutes between the operators of one step. "
            "Replay it with --no-host."
        )
    # Calling an operator from Python is itself host work, so only the rest is added.
    units[:-1] -= _own_overhead(program)
    # A backward pass in C++ is quicker than our calls. What it overspends comes off the work before it.
    total = np.cumsum(units)
    due = np.maximum(np.minimum.accumulate(total[::-1])[::-1], 0)
    pieces: Ints = np.diff(
        np.floor(due / _SMALLEST_PIECE_UNITS).astype(np.int64) * _SMALLEST_PIECE_UNITS, prepend=0
    )
    return np.maximum(pieces - _UNITS_TO_BEGIN_A_PIECE, 0)


def _own_overhead(program: Program) -> Floats:
    """What each op of a replay takes, in units, beyond the time that the recording shows inside that operator.

    Fitted to the statements of eight host-bound replays, and to the gaps in nine that are bound by operators.
    """
    phases = program.table.column("phase")
    # An operator's recorded time includes the making of its autograd node, and a replay makes none.
    has_node = (phases == Phase.FORWARD) & (phases == Phase.BACKWARD).any()
    units: Floats = program.of_each_op(_call_units) - _NODE_UNITS * has_node
    if main_device(program) == "cpu":
        # A large operator evicts the interpreter from the caches, here as it did in the script.
        moved = program.of_each_op(lambda call: 0.0 if is_view(call) else float(_operand_bytes(call)))
        units[1:] += np.minimum(_COLD_UNITS_PER_ROOT_BYTE * np.sqrt(moved[:-1]), _MOST_COLD_UNITS)
    return units


def _call_units(call: Call) -> float:
    lists = sum(isinstance(argument, tuple) for argument in call.args)
    scalars = sum(not isinstance(argument, tuple | TensorSpec | None) for argument in call.args)
    return 2.1 + 3.0 * scalars + 4.3 * lists


def _operand_bytes(call: Call) -> int:
    return sum(spec.nbytes for spec in call.input_tensors + call.output_tensors)
