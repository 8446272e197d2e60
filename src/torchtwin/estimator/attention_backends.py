"""The backend that PyTorch would give each attention on a target, which need not be the recorded one."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from torchtwin.errors import TorchtwinError
from torchtwin.estimator.rewrites.draft import Draft
from torchtwin.estimator.rewrites.math_attention import math_bytes
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.spec import Spec
from torchtwin.twin.columns import Ints
from torchtwin.twin.model import Twin
from torchtwin.twin.operators import sdpa
from torchtwin.twin.operators.arguments import number_at
from torchtwin.twin.operators.attention import ATTENTION_SCHEMAS, Attention, attention
from torchtwin.twin.operators.sdpa import Backend, BackendSetting

_MOST_BYTES = 2**50
_BEFORE_AMPERE: tuple[Backend, ...] = ("efficient", "math")
_ORDERS = {
    **dict.fromkeys(("gh100", "gb100"), sdpa.CUDNN_FIRST),
    **dict.fromkeys(("gp100", "gp104", "gv100", "tu10x"), _BEFORE_AMPERE),
}


class _Site(NamedTuple):
    shape: Attention
    dropout_p: float
    setting: BackendSetting


@dataclass(frozen=True, eq=False)
class AttentionChoice:
    """With no sites, every attention keeps the backend that its operator names."""

    sites: dict[int, _Site] = field(default_factory=dict)
    """By the draft's item."""
    release: sdpa.Release = ()
    recorded_order: tuple[Backend, ...] | None = None
    """That of the GPU which ran the step. One with the same order makes the same choice."""

    def backends(self, spec: Spec) -> dict[int, Backend]:
        """By item. One that no allowed backend takes is left out."""
        default = _order_on(spec)
        found: dict[int, Backend] = {}
        for item, site in self.sites.items() if default != self.recorded_order else ():
            for backend in site.setting.order(default):
                if sdpa.accepts(backend, site.shape, site.dropout_p, self.release):
                    found.setdefault(item, backend)
        return found

    def unfused(self, spec: Spec) -> dict[int, Attention]:
        """The items that fall back to the math backend."""
        return {item: self.sites[item].shape for item, each in self.backends(spec).items() if each == "math"}

    def added_bytes(self, items: Ints, spec: Spec) -> Ints:
        """What the math backend holds during each op, beyond a fused kernel's tensors."""
        added, unfused = np.zeros(len(items), np.int64), self.unfused(spec)
        forwards: dict[Attention, list[int]] = defaultdict(list)
        for op in np.flatnonzero(np.isin(items, list(unfused))).tolist():
            shape = unfused[int(items[op])]
            saved, scratch = math_bytes(shape)
            if saved + scratch > _MOST_BYTES:
                raise TorchtwinError(
                    "an attention's scores come to over 1 PiB, which no job has. Record it again."
                )
            added[op] += saved + scratch
            if not shape.backward:
                forwards[shape].append(op)
            elif waiting := forwards[shape._replace(backward=False)]:
                added[waiting.pop() + 1 : op] += saved
        return added


def attention_choice(twin: Twin, draft: Draft, on_cpu: bool) -> AttentionChoice:
    """A trace may be of an older PyTorch, and a twin that no PyTorch made names the kernels that it means."""
    environment = twin.environment
    if not on_cpu and (twin.origin not in ("capture", "fake") or environment.torch_version is None):
        return AttentionChoice()
    calls = {
        item: (call, shape)
        for item, (call, *_) in enumerate(draft.items)
        if "scaled_dot_product" in call.name
        and not call.name.endswith("_math")
        and (shape := attention(call))
    }
    # Only the forward op has the label. The backward one follows it, and is known by its shape.
    settings = {
        calls[int(draft.item[op])][1]: setting
        for op in np.flatnonzero(np.isin(draft.item, list(calls))).tolist()
        for scope in draft.program.scope_chain(int(draft.program.table.column("scope")[op]))
        if (setting := BackendSetting.from_label(scope.name))
    }
    sites = {
        item: _Site(
            shape,
            number_at(call, ATTENTION_SCHEMAS[call.base_name].dropout),
            settings.get(shape._replace(backward=False), BackendSetting()),
        )
        for item, (call, shape) in calls.items()
    }
    board = catalog.board_called(environment.device_name) if twin.origin == "capture" and not on_cpu else None
    recorded_order = _order_on(catalog.boards()[board]) if board else None
    return AttentionChoice(sites, sdpa.release_of(environment.torch_version), recorded_order)


def _order_on(spec: Spec) -> tuple[Backend, ...]:
    return _ORDERS.get(spec.chip, sdpa.USUAL_ORDER)
