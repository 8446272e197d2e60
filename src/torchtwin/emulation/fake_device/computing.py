"""Running an operator for real, with the CPU's kernel."""

from typing import Any

import torch
from torch import Tensor

from torchtwin.emulation.fake_device.operations import Operation, map_tensors
from torchtwin.emulation.fake_device.placement import (
    Knowledge,
    Memory,
    block_of,
    index_of,
    is_dense,
    plain,
)


def compute(operation: Operation, memory: Memory, knowledge: Knowledge = Knowledge.EXACT) -> Any:
    aliases = {id(tensor): plain(tensor) for tensor in operation.tensors}
    growing = [
        tensor
        for tensor in (operation.written() if operation.traits.may_resize else ())
        if is_dense(tensor) and not tensor.untyped_storage().resizable() and _may_grow(operation, tensor)
    ]
    for tensor in growing:
        aliases[id(tensor)] = aliases[id(tensor)].clone()
    result = operation.run_on(lambda tensor: aliases[id(tensor)], "cpu")
    for tensor in growing:
        become(tensor, memory.adopt(aliases[id(tensor)], index_of(tensor), knowledge))
    for tensor in operation.written() if operation.traits.may_resize else ():
        alias = aliases[id(tensor)]
        if alias is not tensor and alias.shape != tensor.shape:
            tensor.as_strided_(alias.shape, alias.stride(), alias.storage_offset())
    originals = {id(aliases[id(tensor)]): tensor for tensor in operation.tensors}

    def placed(tensor: Tensor) -> Tensor:
        if id(tensor) in originals:
            return originals[id(tensor)]
        return memory.adopt(tensor, operation.index, knowledge)

    return map_tensors(result, placed)


def become(tensor: Tensor, other: Tensor) -> None:
    """The fake device's storages cannot grow, so a tensor that must is moved to another."""
    tensor.set_(other.untyped_storage(), other.storage_offset(), other.shape, other.stride())


def part_of_sparse(operation: Operation, memory: Memory) -> Any:
    """A sparse tensor keeps its parts on the host, whichever side it is believed to be on."""
    block = block_of(operation.args[0])
    result = operation.operator(*operation.args, **operation.kwargs)
    if block is None or not isinstance(result, Tensor) or not is_dense(result):
        return result
    return memory.adopt(result, block.index, block.knowledge)


def _may_grow(operation: Operation, tensor: Tensor) -> bool:
    if operation.name == "resize_":
        return bool(torch.Size(operation.args[1]).numel() > tensor.numel())
    return operation.name == "resize_as_" or not tensor.numel()
