"""Turning a twin into straight-line Python, and running that or writing it out as a benchmark.

- Values. Inputs are drawn to match coarse summaries, with their share of zeros and denormals. Wherever values steer
  an operator, it gets an input made for it: indices in range with their skew and their number of distinct values,
  sorted offsets, masks with the exact count. So shapes that depend on data come out as recorded.
- Rehearsal. The step first runs one operator at a time. One that fails or gives NaN is tried with safer values, so
  the final code is known to run. Beyond 100,000 operators, a small call is rehearsed only twice.
- Memory. Each tensor is freed at its last use, unless the script held it for longer, as it does last step's outputs
  and gradients.
- Host time comes from the gaps between operators in profiled steps, less the profiler's overhead and the cost of
  the replay's own calls. It is replayed as interpreter work, so it gets faster on a faster host.
- Page faults. glibc gives freed memory back by luck, so runs of one script on a CPU differ by up to a quarter. A
  replay takes a fixed number: the mean that a model of glibc's heap gives for the step's tensors. Two captures thus
  give the same replay. If the script had another allocator, or tuned this one, it takes the recorded number.
- No drift. Between timed steps, lookups in large tables move to other rows, and all weights and optimizer state are
  restored: every tenth step on a CPU, and about every 3 s on a GPU, whose power settles only in an unbroken run.
"""
