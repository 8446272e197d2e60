"""Choosing the made-up values for a tensor, from its summary and from what its user requires of it."""

import math
from typing import Any

from torchtwin.ops import Control, TensorSpec, is_floating
from torchtwin.replayer.script import Expression
from torchtwin.twin import FloatSummary, IntegerSummary, MaskSummary, SegmentSummary, Summary

_LARGEST = 2**62


def recipe_for(spec: TensorSpec, summary: Summary | None) -> Expression:
    if isinstance(summary, FloatSummary):
        options = ("non_negative", "at_most_one", "zero_share", "masked_share", "denormal_share")
        return _recipe(
            "floats", summary.mean, summary.spread, **{key: getattr(summary, key) for key in options}
        )
    if isinstance(summary, IntegerSummary):
        return _integers(summary, None)
    if isinstance(summary, MaskSummary):
        return _recipe("mask", summary.true_share, causal=summary.causal and len(spec.shape) > 1)
    if spec.dtype == "bool":
        return _recipe("mask", 0.9)
    if not is_floating(spec.dtype):
        return _recipe("integers")  # zero is a valid index into anything
    if len(spec.shape) < 2:
        return _recipe("floats", 0.5, 0.125, non_negative=True)  # may be a variance, or a step count
    return _recipe("floats", 0.0, _keeps_scale(spec))


def harmless_recipe(spec: TensorSpec) -> Expression:
    """Values that nearly every operator accepts: no zeros, no negatives, nothing above one."""
    if not is_floating(spec.dtype):
        return _recipe("integers", 1, 1)
    return _recipe(
        "floats", _keeps_scale(spec) / 2, _keeps_scale(spec) / 8, non_negative=True, at_most_one=True
    )


def recipe_for_control(spec: TensorSpec, summary: Summary | None, control: Control) -> Expression | None:
    """None where nothing better is known than the values that the step itself computes."""
    kind, size = control.kind, control.size
    known = summary if isinstance(summary, IntegerSummary) else None
    if kind == "positive_definite":
        return _recipe("positive_definite") if len(spec.shape) > 1 else None
    if kind == "probabilities":
        return _recipe("floats", 1 / max(spec.shape[-1:] or (1,)), 0.01, non_negative=True)
    if kind == "coordinates":
        rows = control.sizes and _integers(known, control.sizes[0])
        return _recipe("coordinates", list(control.sizes), rows) if rows else None
    if kind == "mask":
        if isinstance(summary, MaskSummary):
            return _recipe("mask", summary.true_share)
        return None if size is None else _recipe("mask", size / spec.numel)
    if size is None:
        return None
    if kind == "indices":
        return _integers(known, size, control.ignored)
    if kind == "distinct":
        low = -128 if spec.dtype == "int8" else 0
        return _recipe(
            "integers", low, low + size - 1, distinct=size, top_share=known.top_share if known else 0
        )
    if kind in ("runs", "bins"):
        return _recipe(kind, size, *control.sizes)
    cuts = summary if isinstance(summary, SegmentSummary) else SegmentSummary()
    multiple = control.sizes[0] if control.sizes and control.sizes[0] > 1 else 0
    return _recipe(
        "segments", kind, size, empty_share=cuts.empty_share, variation=cuts.variation, multiple=multiple
    )


def _integers(summary: IntegerSummary | None, bound: int | None, ignored: int | None = None) -> Expression:
    if summary is None:
        return _recipe("integers", 0, max((bound or 1) - 1, 0))
    # The range was rounded inwards, so it may be too narrow for the number of different values.
    high = min(max(summary.high, summary.low + (summary.distinct or 1) - 1), (bound or _LARGEST) - 1)
    keeps_negatives = bound is None or ignored is not None
    return _recipe(
        "integers",
        max(min(summary.low, high - (summary.distinct or 1) + 1), 0),
        high,
        distinct=summary.distinct,
        top_share=summary.top_share,
        negative_share=summary.negative_share if keeps_negatives else 0,
        negative=ignored if summary.negative_share else None,
        ascending=summary.ascending,
    )


def _keeps_scale(spec: TensorSpec) -> float:
    """Weights of about this size neither grow nor shrink what passes through them."""
    return 2.0 ** -round(math.log2(max(math.prod(spec.shape[1:]), 1)) / 2)


def _recipe(name: str, *args: Any, **options: Any) -> Expression:
    return Expression(f"values.{name}", args, {key: value for key, value in options.items() if value})
