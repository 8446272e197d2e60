"""When each storage of a step is allocated and freed, and the memory that follows from it."""

from dataclasses import dataclass

import numpy as np

from torchtwin.errors import InputError
from torchtwin.ops import TensorSpec
from torchtwin.twin.columns import Ints, Mask
from torchtwin.twin.program import HANDED_ON, KEPT, NONE, Program, Role

_MOST_BYTES = 2**60
"""Beyond it, sums would wrap around."""


@dataclass(frozen=True, eq=False)
class Lifetimes:
    """One entry for each storage. Positions are op indices."""

    storage: Ints
    nbytes: Ints
    device: np.typing.NDArray[np.str_]
    role: list[Role | None]
    born: Ints
    """NONE for a storage that existed before the step."""
    first_use: Ints
    last_use: Ints
    freed: Ints
    """The last op that it lives through. From `ops` on, that is an op of the next step."""
    handed_on: Mask
    ops: int

    def live_bytes(self, device: str) -> Ints:
        """The bytes alive on a device during each op of a step that follows one like it."""
        here = self.device == device
        nbytes, freed = self.nbytes[here], self.freed[here]
        change = np.zeros(self.ops + 1, np.int64)
        np.add.at(change, np.maximum(self.born[here], 0), nbytes)
        np.subtract.at(change, np.minimum(freed + 1, self.ops), nbytes)
        lingers = (freed >= self.ops) & (self.born[here] != NONE)
        change[0] += nbytes[lingers].sum()
        np.subtract.at(change, np.minimum(freed[lingers] - self.ops + 1, self.ops), nbytes[lingers])
        return np.cumsum(change[:-1])

    def peak_bytes(self, device: str) -> int:
        return int(self.live_bytes(device).max(initial=0))


def lifetimes(program: Program) -> Lifetimes:
    table, ops = program.table, len(program)
    rows = np.flatnonzero(table.column("storage") != NONE)
    storage, first, which = np.unique(table.column("storage")[rows], return_index=True, return_inverse=True)
    last = np.zeros(len(storage), np.int64)
    np.maximum.at(last, which, rows)
    first, owners, content = rows[first], table.operand_owners(), table.column("content")

    specs, spec_of_row = program.operand_specs()
    devices = np.array([spec.device if isinstance(spec, TensorSpec) else "" for spec in specs], np.str_)

    nbytes = np.zeros(len(storage), np.int64)
    sizes = np.array([entry.storage_bytes for entry in program.contents], np.int64)
    np.maximum.at(nbytes, which, sizes[content[rows]])
    if nbytes.sum(dtype=np.float64) > _MOST_BYTES:
        raise InputError("the step's tensors add up to over 1 EiB, which no job has. Record it again.")
    with_role = np.array([entry.role is not None for entry in program.contents], bool)[content[rows]]
    role_row = first.copy()
    role_row[which[with_role]] = rows[with_role]

    born = np.where(program.output_mask()[first], owners[first], NONE)
    held = table.column("held")[last]
    to_the_end = (held == KEPT) | (held == HANDED_ON) | ((born == NONE) & (held == 0))
    return Lifetimes(
        storage=storage,
        nbytes=nbytes,
        device=devices[spec_of_row[first]],
        role=[program.contents[number].role for number in content[role_row].tolist()],
        born=born,
        first_use=owners[first],
        last_use=owners[last],
        freed=np.where(to_the_end, ops - 1, owners[last] + held),
        handed_on=held == HANDED_ON,
        ops=ops,
    )


def main_device(program: Program) -> str:
    """The accelerator that the step uses most, or "cpu" if it uses none."""
    uses: dict[str, int] = {}
    for call, count in program.counted_calls():
        for spec in call.input_tensors + call.output_tensors:
            if spec.device not in ("cpu", "meta"):
                uses[spec.device] = uses.get(spec.device, 0) + count
    return max(uses, key=uses.__getitem__, default="cpu")
