"""Generators that say "cuda:N", and draw their numbers on the host."""

from typing import Any

import torch

from torchtwin.fake_cuda.placement import Device
from torchtwin.torch_private.tensors import Generator


class GpuGenerator(Generator):  # type: ignore[misc]
    def __new__(cls, device: Any) -> Any:
        generator = super().__new__(cls)
        generator._device = device
        return generator

    device = property(lambda generator: generator._device)

    def clone_state(self) -> Any:
        return GpuGenerator(self.device).set_state(self.get_state())


class DefaultGenerator(GpuGenerator):
    """A compiled checkpoint swaps its state for each random operator, so that both runs draw the same numbers.

    Operators draw from the host's default generator, so that is the one to swap.
    """

    def __init__(self, device: Device) -> None:
        self._in_use = GpuGenerator(device)

    def graphsafe_get_state(self) -> Any:
        return self._in_use

    def graphsafe_set_state(self, state: Any) -> Any:
        self._in_use.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(state.get_state())
        self._in_use = state
        return self
