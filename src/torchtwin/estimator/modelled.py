"""Pricing a workload by the kernel models alone."""

import numpy as np

from torchtwin.errors import TorchtwinError
from torchtwin.estimator.kernels.demand import GAP_US
from torchtwin.estimator.kernels.lowering import MissingPrecisionError, kernels_of
from torchtwin.estimator.kernels.shapes import Fused, Shape, Tiled
from torchtwin.estimator.priced_step import Label, PricedStep
from torchtwin.estimator.pricing import Prices
from torchtwin.estimator.rewrites.math_attention import math_calls
from torchtwin.estimator.workload import MULTIPLYING_FAMILIES, Workload
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.twin.columns import Floats, Ints
from torchtwin.twin.operators.families import Family
from torchtwin.twin.program import NONE


class UnsuitableTargetError(TorchtwinError):
    """The step cannot run on this target, though it may on another."""


def modelled_step(workload: Workload, gpu: Gpu, host_us: Floats) -> PricedStep:
    shapes, labels = lower(workload, workload.item, gpu)
    scale = np.ones(len(workload.item))
    gap_us = gpu.tuning.op_list_gap_us if workload.is_op_list else GAP_US
    return PricedStep(
        Prices.of(shapes, gpu), labels, workload.item, scale, workload.schedule, host_us, gap_us
    )


def lower(workload: Workload, used: Ints, gpu: Gpu) -> tuple[list[list[Shape]], list[Label]]:
    """The kernels and the label of each item. One that is not among `used` has no kernels."""
    draft = workload.draft
    backends, unfused = workload.attention.backends(gpu.spec), workload.attention.unfused(gpu.spec)
    shapes: list[list[Shape]] = [[] for _ in draft.items]
    labels = [Label("", Family.OTHER)] * len(shapes)
    for item in np.flatnonzero(np.bincount(used[used != NONE])).tolist():
        calls, kind = draft.items[item], draft.families[item]
        try:
            for call in math_calls(unfused[item]) if item in unfused else calls:
                shapes[item] += kernels_of(call, gpu.spec, workload.tf32, backends.get(item))
        except MissingPrecisionError as error:
            raise UnsuitableTargetError(
                f"{gpu.name} has no {error.precision} arithmetic, and {calls[0].name} multiplies in "
                f"{error.dtype}. It has {', '.join(gpu.spec.flops_per_cycle)}. Choose another target, or "
                "record the step in a dtype that this one has."
            ) from None
        modelled = kind is not Family.OTHER and calls[0].arguments_known
        if kind in MULTIPLYING_FAMILIES:
            modelled = any(
                isinstance(shape, Tiled | Fused) or shape.instructions > 4 for shape in shapes[item]
            )
        labels[item] = Label(calls[0].name.replace("_for_cpu", ""), kind, modelled)
        if item in unfused:
            name = "aten::_scaled_dot_product_attention_math" + "_backward" * unfused[item].backward
            labels[item] = Label(name, kind, modelled)
    return shapes, labels
