"""The caching allocator's settings, as a script last changed them."""

import torch

GET_SETTINGS, SET_SETTINGS = "_accelerator_getAllocatorSettings", "_accelerator_setAllocatorSettings"


def allocator_settings() -> str:
    return str(getattr(torch._C, GET_SETTINGS, str)())
