"""Stepping in above autograd, where PyTorch casts arguments and chooses an implementation by device.

The kernels are registered under a dispatch key that nothing else uses, so they also see the calls that
composite operators make in C++.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.library import Library, fallthrough_kernel

from torchtwin.fake_cuda.operations import tensors_in
from torchtwin.fake_cuda.placement import index_of
from torchtwin.patches import Patches
from torchtwin.torch_private.autograd import hide_from_compiler
from torchtwin.torch_private.modes import higher_order_keys, include_key, key_named, no_torch_function

_KEY_NAME = "TESTING_ONLY_GenericMode"
_KEY = key_named(_KEY_NAME)

Override = Callable[..., Any]
"""Takes the function that it stands in for, and then the operator's arguments."""


class Overrides:
    def __init__(self, patches: Patches, *, everywhere: bool = False) -> None:
        """With `everywhere`, they are for the host's tensors too."""
        self._everywhere = everywhere
        self._patches = patches
        self.library = self._library("aten")
        # Higher-order operators dispatch in Python, where the key's fallthrough does not reach.
        patches.wrap(*higher_order_keys, lambda keys: lambda *args: keys(*args).remove(_KEY))
        self._chains: dict[Any, list[Override]] = {}

    def add(self, name: str, override: Override) -> None:
        """For calls with a tensor on the device. One that is added later runs first."""
        namespace, _, name = name.rpartition("::")
        packet, _, overload = name.partition(".")
        operator = getattr(
            getattr(getattr(torch.ops, namespace or "aten"), packet, None), overload or "default", None
        )
        if operator is not None:
            self._chains.setdefault(operator, []).append(override)

    def register(self) -> None:
        _let_other_operators_pass()
        for operator, chain in self._chains.items():
            library = self.library if operator.namespace == "aten" else self._library(operator.namespace)
            library.impl(
                operator, partial(_kernel, operator, chain, self._everywhere), _KEY_NAME, with_keyset=True
            )

    def _library(self, namespace: str) -> Library:
        library = Library(namespace, "IMPL")
        self._patches.callback(library._destroy)
        return library


def switch(*, on: bool) -> None:
    """For this thread."""
    include_key(_KEY, on)


def _kernel(
    operator: Any, chain: list[Override], everywhere: bool, keys: Any, *args: Any, **kwargs: Any
) -> Any:
    call = partial(operator.redispatch, keys.remove(_KEY))
    with no_torch_function():
        if everywhere or any(index_of(tensor) is not None for tensor in tensors_in(args)):
            for override in chain:
                call = partial(override, call)
        return call(*args, **kwargs)


hide_from_compiler(_kernel)


@cache
def _let_other_operators_pass() -> Library:
    """For good, since a thread may outlive the fake device with the key switched on."""
    library = Library("_", "IMPL")
    library.fallback(fallthrough_kernel, _KEY_NAME)
    return library
