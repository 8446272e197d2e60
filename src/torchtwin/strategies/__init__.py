"""One reference transformer that trains under each parallel strategy, after Megatron-LM's design.

`config`, `layout` and `schedule` do not import torch.
"""
