"""Reading the part of a command's inputs that was asked for."""

from torchtwin.formats.inputs import Inputs, read_inputs
from torchtwin.twin import Twin
from torchtwin.twin.passes import Part, anonymize, select


def load_part(inputs: Inputs, part: Part, *, salvage: bool, anonymous: bool = False) -> Twin:
    # Selected first, because a part is asked for by its real name.
    twin = select(read_inputs(inputs, salvage=salvage), part)
    return anonymize(twin) if anonymous else twin
