"""What a layout costs at the least, from its probe alone. It orders a search, and says when that can stop."""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from torchtwin.estimator.friction import TRANSFER_SHARE
from torchtwin.planning.choices import MOST_CHUNKS
from torchtwin.planning.cuts import balanced_cuts
from torchtwin.planning.groups import groups_of
from torchtwin.planning.layout import Layout
from torchtwin.planning.passes.pieces import Piece, Way
from torchtwin.planning.pricing import Pricer
from torchtwin.planning.stages import depths_of, states_of
from torchtwin.twin import Floats

_UPDATE_PASSES = 9
"""Over a tensor of the master weights' size: the norm, clipping, and AdamW's reads and writes."""


class Floor(NamedTuple):
    step_us: float
    energy_j: float
    """Of one device."""


class Floors:
    def __init__(self, pricer: Pricer) -> None:
        self._pricer, gpu = pricer, pricer.machine.gpu
        self._idle_w, self._bytes_per_us = float(gpu.curve.idle_w[0]), gpu.spec.memory_gb_per_s * 1e3
        self._spread = cache(lambda ranks: pricer.machine.cluster.layout(ranks, pricer.gpus))
        self._passes = cache(self._make_passes)

    def of_split(self, layout: Layout) -> Floor:
        """However it is sharded, cut and interleaved."""
        forward, backward, weights, host, energy = self._passes(layout.of_one_pass()).sum(axis=0) / layout.pp
        bubble = (layout.pp - 1) / max(MOST_CHUNKS, layout.interleave) * forward
        return self._floor(
            layout, layout.micro_batches * max(forward + backward + weights, host) + bubble, energy
        )

    def of(self, layout: Layout) -> Floor:
        pieces, count = self._pricer.pieces(layout), layout.micro_batches
        state = {piece: self._state(piece, layout) for piece in pieces.kinds}
        rows = np.hstack([self._passes(layout.of_one_pass()), [state[piece] for piece in pieces.at]])
        done = np.vstack([np.zeros(rows.shape[1]), np.cumsum(rows, axis=0)])
        spans = [
            [depths_of(layout, stage, chunk) for stage in range(layout.pp)]
            for chunk in range(layout.interleave)
        ]
        bounds = np.array([[(each.start, each.stop) for each in chunk] for chunk in spans])
        chunks = done[bounds[..., 1]] - done[bounds[..., 0]]
        forward, backward, weights, host, energy, each_pass, gather, reduce, update = chunks.sum(axis=0).T
        busy = forward + backward + weights
        # A stage waits for the first micro-batch to reach it, and those before it still have the last to finish.
        filling, draining = (np.cumsum(own) - own for own in chunks[0, :, :2].T)
        draining *= layout.schedule != "zero-bubble"
        overlaps = layout.overlaps_replicas
        window = busy * layout.pp * (layout.interleave > 1) * overlaps
        waits = np.maximum(filling, gather - forward * overlaps - window)
        waits += np.maximum(draining, reduce - (backward + weights) * overlaps - window)
        passes = np.maximum(
            np.maximum(busy + TRANSFER_SHARE * np.minimum(each_pass, busy) / 2, host), each_pass
        )
        return self._floor(layout, float((count * passes + waits).max() + update.min()), energy.mean())

    def balanced(self, layout: Layout) -> Layout:
        times = self._passes(layout.of_one_pass())[:, : len(Way)].sum(axis=1).tolist()
        return replace(layout, stage_layers=balanced_cuts(times, layout.pp * layout.interleave))

    def _floor(self, layout: Layout, step_us: float, energy_uj: float) -> Floor:
        return Floor(step_us, (layout.micro_batches * energy_uj + self._idle_w * step_us) * 1e-6)

    def _make_passes(self, layout: Layout) -> Floats:
        """For each depth: the device's time in each way, the host's time, and the energy."""
        pieces, probe, rows = self._pricer.pieces(layout), self._pricer.probe(layout), {}
        for piece in pieces.kinds:
            device, host, energy = zip(*(probe.totals(piece, way) for way in Way), strict=True)
            rows[piece] = [*device, sum(host), sum(energy)]
        return np.array([rows[piece] for piece in pieces.at])

    def _state(self, piece: Piece, layout: Layout) -> Floats:
        """Its replicas' transfers for each micro-batch, before the first and after the last; and its update."""
        found, groups, transfer = np.zeros(4), groups_of(layout, 0), self._pricer.network.transfer
        for state in states_of(piece, layout):
            spread, nbytes = self._spread(groups[state.among]), state.unit.nbytes
            gather = transfer("all_gather", nbytes, spread).seconds * 1e6
            reduce = 0.0
            if state.trains:
                kind = "reduce_scatter" if state.splits_state else "all_reduce"
                sent = (state.bucket or state.gradient).view(state.whole).spec.nbytes
                reduce = transfer(kind, sent, spread).seconds * 1e6
                found[3] += _UPDATE_PASSES * state.master.spec.nbytes / self._bytes_per_us
            if state.splits_gradient and not (layout.trainer.always_sharded and layout.pp > 1):
                gathers = state.splits_weights * (
                    1 + (piece.label == "layer" and layout.shard != "gradients")
                )
                found[0] += gathers * gather + reduce
            else:
                found[1:3] += gather * (state.splits_state and state.trains), reduce
        return found
