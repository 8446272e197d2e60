"""Reading the part of a command's inputs that was asked for."""

from torchtwin.formats.inputs import Inputs, read_inputs
from torchtwin.twin.anonymity import anonymize
from torchtwin.twin.model import Twin
from torchtwin.twin.slicing import Part, select


def load_part(inputs: Inputs, part: Part, *, salvage: bool, anonymous: bool = False) -> Twin:
    # Selected first, because a part is asked for by its real name.
    twin = select(read_inputs(inputs, salvage=salvage), part)
    return anonymize(twin) if anonymous else twin
