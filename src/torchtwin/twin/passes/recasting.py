"""Swapping element types in a program, for a device that lacks one or is slow at it."""

from collections.abc import Mapping
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from torchtwin.errors import TorchtwinError
from torchtwin.ops import Atom, Call, Symbol, TensorSpec, dtype_named, item_bytes, map_atoms
from torchtwin.twin.model import Step
from torchtwin.twin.passes.rewriting import rewritten
from torchtwin.twin.program import Content


def parse_swaps(swaps: Mapping[str, str]) -> dict[str, str]:
    parsed = {dtype_named(old): dtype_named(new) for old, new in swaps.items()}
    for old, new in parsed.items():
        if old.startswith(("float", "bfloat")) != new.startswith(("float", "bfloat")):
            raise TorchtwinError(f"{old} cannot be swapped for {new}: only one of them is floating-point.")
    return parsed


def recast(step: Step, swaps: Mapping[str, str]) -> Step:
    if not swaps:
        return step

    def swapped(atom: Atom) -> Atom:
        if isinstance(atom, TensorSpec) and atom.dtype in swaps:
            return replace(atom, dtype=swaps[atom.dtype])
        if isinstance(atom, Symbol) and atom.kind == "dtype" and atom.name in swaps:
            return Symbol("dtype", swaps[atom.name])
        return atom

    def resized(content: Content, spec: TensorSpec) -> Content:
        elements = content.storage_bytes // item_bytes(spec.dtype)
        return (
            replace(content, storage_bytes=elements * item_bytes(swaps[spec.dtype]))
            if spec.dtype in swaps
            else content
        )

    def retyped(call: Call) -> Call:
        changed = replace(call, args=map_atoms(call.args, swapped), outputs=map_atoms(call.outputs, swapped))
        # Asking for a float32 result is an error for any input but half precision.
        return changed if changed.args == call.args else changed.with_arguments(half_to_float=False)

    return replace_fields(step, program=rewritten(step.program, retyped, resized))
