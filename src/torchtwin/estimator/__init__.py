"""A twin's time, power and memory on devices that are not here. Never imports torch.

`pricing` turns a step into kernels and their costs, `simulator` runs those of all ranks on one timeline, and
`on_gpu`, `on_cluster` and `on_cpu` read the results off it.

- A twin with shapes: Each distinct call is lowered to the kernels that CUDA's libraries launch. Work with no model
  gives bounds, and `null` for a figure that it could change.
- Recorded on a CPU: As CUDA would run it: attention, dropout and recurrent layers fused, the optimizer as `foreach`
  kernels, data loading on the host. Time between operators that comes from freeing the CPU's memory or from cold
  caches is dropped. No copies to the GPU are added.
- Recorded on a CPU, where `autocast("cuda")` did nothing: With the casts that CUDA would make, 16 bits in what
  follows them, and a `GradScaler`'s work. `show`, `replay` and `verify` keep what the CPU ran. A script that turns
  autocast off itself when it finds no GPU needs `--fake`.
- With `scaled_dot_product_attention`: On the backend that PyTorch would choose for the target. A GPU's trace keeps
  the backend that it shows.
- With kernel times from an unknown GPU: Operators with a model are priced from their shapes. Other kernels keep
  their times.
- With kernel times from a known GPU: Those times, laid out as they ran and scaled by the ratio of the models on the
  two GPUs. A kernel with no model is scaled by arithmetic or by memory, whichever its name suggests. In a capture
  of one rank, the host's profiled times are scaled so that the step takes what it took without the profiler.
- Under `torch.compile`: The kernels that Inductor made, each by its bytes and instructions.
- An EnergAIzer op list: With what such lists leave out put back: the copies and scaling in attention, and batch
  norms and residual additions after convolutions. The host waits at the end of each pass.
"""

from torchtwin.estimator.job import Job, Machine, Simulation, gpu_of
from torchtwin.estimator.on_cluster import summarise
from torchtwin.estimator.on_cpu import estimate_on_cpu
from torchtwin.estimator.on_gpu import estimate_on_gpu
from torchtwin.estimator.priced_step import UnsuitableTargetError
from torchtwin.estimator.pricing import for_cuda, price, self_check
from torchtwin.estimator.settings import Settings, check_settings
