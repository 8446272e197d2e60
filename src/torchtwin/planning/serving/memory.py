"""What a GPU holds of a served model, and how much of it is left for the KV cache."""

from collections import Counter
from typing import NamedTuple

from torchtwin.estimator.workspaces import context_bytes
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.hardware.nccl_buffers import buffer_bytes
from torchtwin.planning.serving.mixers import kept_by
from torchtwin.planning.serving.passes import Passes
from torchtwin.planning.serving.writer import Batch, Work, Writer
from torchtwin.twin import Group

_SAMPLED = 256


class Footprint(NamedTuple):
    """Of the fullest GPU, in bytes."""

    weights: int
    working: int
    """The largest batch's activations, the CUDA context and NCCL's buffers."""
    cache: int
    """Negative if the rest does not fit."""
    token: int
    """What a request keeps of each token."""
    windows: tuple[tuple[int, int], ...]
    """The same for layers that keep only their last tokens, with how many those are."""
    request: int
    """What it keeps however short it is: recurrent states, and the empty half of its last page."""

    def fixed(self, length: int) -> int:
        """All that a request of this length keeps but `token`."""
        return self.request + sum(nbytes * min(length, window) for nbytes, window in self.windows)

    def of(self, length: int) -> int:
        return self.fixed(length) + self.token * length


def footprint_of(passes: Passes, gpu: Gpu) -> Footprint:
    layout, model = passes.layout, passes.model
    sampled = min(_SAMPLED, layout.max_tokens)
    largest = Batch(sampled - 1, 0, 1, layout.max_tokens - sampled + 1)
    writers = {
        each: passes.written(each, largest, (Work.TOKENS, Work.EXPERTS, Work.HEAD)) for each in passes.counts
    }
    calls = [line.call for writer in writers.values() for line in writer.lines]
    working = 4 * layout.max_tokens * model.hidden + max(map(_widest_op, writers.values()))
    working += context_bytes(gpu.spec) + buffer_bytes(
        calls, [Group(tuple(each)) for each in passes.groups(0)], gpu.name
    )
    found = []
    for pieces in passes.stages():
        weights = round(sum(writers[each].weight_bytes for each in pieces))
        windows, state = Counter[int](), 0
        for mixer, count in Counter(each.mixer for each in pieces if not isinstance(each, str)).items():
            if mixer:
                kept = kept_by(mixer, layout)
                windows[kept.window] += count * kept.token_bytes
                state += count * kept.state_bytes
        state += windows.total() * layout.engine.page // 2
        cache, token = int(layout.memory_share * gpu.spec.memory_bytes) - weights - working, windows.pop(0, 0)
        found.append(
            Footprint(weights, working, cache, token, tuple((n, at) for at, n in windows.items()), state)
        )
    # A page is allotted on all stages at once.
    return min(found, key=lambda each: each.cache if each.cache < 0 else each.cache / max(each.of(4096), 1))


def _widest_op(writer: Writer) -> int:
    """Sampling's passes over its logits reuse their memory."""
    sizes = (
        sum(each.nbytes or 0 for each in line.buffers if each.per_micro_batch)
        for line in writer.lines
        if line.module != "sampling"
    )
    return max(sizes, default=0)
