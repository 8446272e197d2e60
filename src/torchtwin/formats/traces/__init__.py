"""From the events of a trace to the ops of a twin. The readers of all trace formats share this.

- Steps: One for each `ProfilerStep` with work in it. Of a pair, only those that the execution trace covers. With no
  `ProfilerStep`, the whole trace is one step.
- Ops: The level that a `TorchDispatchMode` sees. `aten::linear` is a scope around `aten::t` and `aten::addmm`, and
  what `aten::addmm` calls is part of it. Custom operators, Triton kernels and functions that launch their own
  kernels are ops under their own names.
- Kernels: Each is attached to the op that launched it. A graph's kernels belong to the op `cuda::graph_launch`. One
  with no launch is kept without an op. Those outside the steps still count in `show`. Kernels that compute side by
  side split that time, in `show` and in `kernel_ms`. Communication is told by the kernel's name: NCCL, RCCL, MSCCL,
  NVSHMEM, DeepEP, symmetric memory, userbuffers, and the all-reduces of vLLM, SGLang and TensorRT-LLM.
- Collectives: One op each, from NCCL's records, c10d operators or functional collectives. Gloo and DDP record no
  wait, so it is placed before the first use of the result. Gloo does not record the group, so the largest that fits
  is taken, with a warning. The calls of a coalesced batch share one kernel and one wait.
- Chakra's groups: From the file, or from `comm_groups.json` or `WORKLOAD.json` beside it. Failing those, a group
  holds the ranks whose files name it.
- Several GPUs in one process: They count in `devices` and in the energy. Kernel time and power are their mean,
  memory is `null`, and `--cluster` refuses.
"""
