"""Making a step of a tape that no profile goes with."""

from torchtwin.recorder.assembly import Assembly
from torchtwin.recorder.autocast import autocast_of
from torchtwin.recorder.tape import Entry, Tape
from torchtwin.twin import Phase, Step

# Derivatives that fill fresh zeros, in place unless a dispatch mode is active.
_FILLS = ("aten::index_put", "aten::index_add", "aten::scatter_add", "aten::scatter", "aten::masked_scatter")
_ZEROS = ("aten::zeros", "aten::new_zeros", "aten::zeros_like")


def step_of(tape: Tape) -> Step:
    return Step(UnprofiledAssembly(tape).program(), autocast=autocast_of(tape))


class UnprofiledAssembly(Assembly):
    """A real capture learns from its profile where the recorder kept autograd from working in place."""

    def __init__(self, tape: Tape) -> None:
        super().__init__(tape, None)
        entries, zeros = tape.entries, set()
        for index, entry in enumerate(entries):
            if entry.place.phase is not Phase.BACKWARD:
                continue
            if entry.call.name in _ZEROS:
                zeros.add(entry.outputs[0])
            elif (entry.call.name in _FILLS and entry.inputs[0] in zeros) or _sums_gradients(entries, index):
                self._make_in_place(index, entry)


def _sums_gradients(entries: list[Entry], index: int) -> bool:
    """The engine does that after a node's own operators, when the node has handed over its results."""
    entry = entries[index]
    if entry.call.name != "aten::add" or len(entry.inputs) != 2 or entry.call.argument("alpha") != 1:
        return False
    if len({spec.shape for spec in entry.call.input_tensors}) > 1:
        return False
    following = entries[index + 1 : index + 2]
    return not following or following[0].place != entry.place or _sums_gradients(entries, index + 1)
