"""PyTorch's private APIs, one module for each area. When a release moves one, it is mended here.

Elsewhere they appear only in `fake_cuda`'s `tensor_api` and `cuda_api`, which replace them, and in
`replayer.runtime`, which may import nothing of ours.
"""
