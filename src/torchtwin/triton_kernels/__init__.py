"""What a launch of a Triton kernel does, derived from the kernel's IR, its grid and its arguments.

The kernel's programs are run side by side on the host, for only the values that steer them: loop bounds, branches,
masks and addresses. These may come from arguments, program ids, or tensors with known values. Very large grids and
long loops are sampled evenly, and so are masks. Equal launches are derived once.

- FLOPs: Each `tl.dot` and `tl.dot_scaled` that runs, without the rows and columns that masks show to be padding.
  Also a tile times a broadcast one that is only summed, as in a product with a vector.
- Causal attention: The tiles that it visits, so about half of what `scaled_dot_product_attention` counts.
- Bytes: The distinct bytes loaded and stored, at most each tensor's size. An atomic does both. Two tiles of one
  shape that begin at the same address count once.

Under autotuning nothing is timed: the configuration with the fewest programs that fills every SM is taken.
"""
