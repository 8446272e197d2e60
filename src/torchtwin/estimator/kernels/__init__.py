"""Models of single kernels: what a call launches, and what that asks of each unit of a GPU.

A GEMM or convolution is cut into tiles, which fill the SMs in waves. Fused attention walks the keys with a
tile of queries. Every other kernel streams its data, at a cost for each element that depends on how it is
addressed. Work on the chip follows the clock and overlaps with memory traffic, which does not. No kernel beats the
roofline, even if its data would fit in the cache. Two things that look like exceptions are real: causal attention
skips half of the FLOPs that `show` counts, and a matrix whose rows are not a multiple of 16 bytes is slower than a
slightly larger one whose rows are.

Convolutions take the kernels that cuDNN and PyTorch choose by layout and filter, as under `cudnn.benchmark`.

- `channels_last`, or a plain 1 × 1 filter: one GEMM for each pass.
- Any other on tensor cores: the same, and a transpose of each tensor.
- A filter over 7 × 7; under `channels_last`, groups or gradients whose channels are no multiple of 8: a generic
  GEMM, about five times slower.
- Depthwise: cuDNN's tuned kernel for `channels_last` filters of up to 7 × 7, and otherwise a cost for each tap.

Boards of one chip share its constants. Where the tensor cores are held to half their rate, as on GeForce cards, the
rest of an SM is not, so GEMMs come nearer to the peak. Error correction in GDDR6 takes a part of the bandwidth.

- The costs of attention's backward pass and of its memory-efficient backend are assumed. The first agrees with a
  B200's for heads of 128, and is about a third too low for heads of 192.
- Attention's backward pass on an AMD GPU was not measured, and neither was its float8.
- The costs of cuDNN's kernels are fitted on three graphics cards, and those of its gradients on one, under torch
  1.12.
- Attention that was recorded on a GPU's math backend stays there, even on a target that would fuse it.
- A sparse product is priced as a gather of rows, an FFT as passes over its data, and a 2:4 product as a dense one.
  None of these was checked against a measurement.
"""
