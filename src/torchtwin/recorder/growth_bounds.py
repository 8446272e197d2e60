"""Where the growth of an inference ends, by the script's variables and source, and by the steps so far.

- A cache that each pass of an outer loop makes afresh, or resets: that of one pass.
- One that nested `for` loops keep: that of their last step. Open if it is cropped between passes, or goes through a
  function.
- A later pass or call asks for more tokens, as in `for n in (128, 4000)`: that of the longest. `null` if its length
  cannot be read, or its batch is larger.
- A cache that grows in blocks: that of the last block, once two have come at even intervals. Until then it is open.
- A slice such as `cache[:t + 1]`: that of the cache as it is, if it is long enough. Otherwise it is open until the
  slice stops growing.
- `deque(maxlen=n)`: that of the full queue.
- A buffer that the source clears, pops or replaces: the highest seen, once it has been seen to stop growing. Until
  then it is open.

What a training loop keeps may be dropped at any time, so it never makes `fits` false before it has been seen.
`fits` is true if there is room for it to the end of all the loops, and otherwise `null`. Under 8 KiB a step, such
as a list of losses, is ignored.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torchtwin.agent.holders import Holder, Holdings, grows_in_blocks, may_shrink
from torchtwin.agent.later_passes import reach
from torchtwin.agent.loops import Loop
from torchtwin.recorder.extrapolation import GrowingStep
from torchtwin.recorder.growth import NEGLIGIBLE_GROWTH, Growth, Stairs, has_fallen_back

_WHILE_REGROWN = 3
"""Times the bytes in use: a cache that is doubled is alive beside its copy."""


class History(NamedTuple):
    """Of the steps so far. Without a GPU there are no readings."""

    levels: Sequence[int]
    peaks: Sequence[int]
    first_loops: list[Loop]
    """Those that ran at the first look."""
    batch_sizes: Collection[int]


def bounded(
    found: Growth, step: GrowingStep | None, before: Holdings, held: Holdings, seen: History
) -> Growth:
    """`before` and `held` are one step apart."""
    growing, own = held.gains(before, NEGLIGIBLE_GROWTH), found.peak_after
    least = max(NEGLIGIBLE_GROWTH, max(held.nbytes.values(), default=0) // 1000)
    in_blocks = {
        holder: nbytes
        for holder, nbytes in held.nbytes.items()
        if nbytes > least and holder not in growing and grows_in_blocks(holder)
    }
    if (lasts := held.steps_until_full(before, growing)) < found.lasts:
        found = found._replace(peak_after=lambda steps: own(min(steps, math.ceil(lasts))), lasts=lasts)
    found = _with_blocks(found, step, in_blocks, seen)
    holders = {*growing} or {*in_blocks}
    if found.lasts == math.inf and any(each.maxlen or may_shrink(each) for each in holders):
        found = found._replace(is_certain=False)
    holders |= {*in_blocks} if found.blocks_after else set()
    if not (holders or found.is_in_step):
        return found
    freeing = seen.first_loops if has_fallen_back(seen.levels) else []
    return found._replace(reach=reach(found.left, holders, seen.batch_sizes, found.completed, freeing))


def _with_blocks(found: Growth, step: GrowingStep | None, held: dict[Holder, int], seen: History) -> Growth:
    stairs = Stairs.of(seen.levels)
    if period := stairs.period:
        *_, earlier, last = (seen.peaks[-1 - age] for age in stairs.rises)
        age, steady = min(stairs.rises), found.peak_after if step else lambda _: 0

        def in_stairs(steps: int) -> int:
            return last + (steps + age) // period * (last - earlier) + steady(steps) - steady(0)

        return found._replace(
            peak_after=in_stairs,
            is_certain=bool(held),
            lasts=math.inf,
            # The last iteration may add one more after it has called the model.
            blocks_after=lambda steps: in_stairs(steps + 1) - in_stairs(steps),
        )
    if step and step.has_growing_slices:
        return found._replace(blocks_after=lambda steps: _WHILE_REGROWN * step.regrown_bytes(steps + 2))
    by_name = {holder.name: nbytes for holder, nbytes in held.items()}  # several variables may lead to one
    if nbytes := max(sum(by_name.values()), sum(stairs.rises.values()) * stairs.may_go_on):
        # Blocks are made before they are needed, so they have not been used up faster than this.
        return found._replace(
            blocks_after=lambda steps: _WHILE_REGROWN * nbytes * steps // max(found.completed, 1)
        )
    return found
