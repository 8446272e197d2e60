"""One reference transformer that trains under each parallel strategy, after Megatron-LM's design.

`config`, `layout` and `schedule` do not import torch.

- Tensor-parallel ranks adjoin, data-parallel replicas come next, and stages lie farthest apart.
- The vocabulary is padded to a multiple of 128 × `--tp`. The padding takes no part in the loss.
- Each layer's weights and gradients lie in one flat buffer, which is reduced while backward goes on.
- Without dropout, every layout starts from the same weights, sees the same batches and follows the same loss.
"""
