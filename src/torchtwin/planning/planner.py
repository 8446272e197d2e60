"""The layouts of one model on one number of GPUs, as rows of a result."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torchtwin.errors import Notice, TorchtwinError
from torchtwin.estimator import Machine
from torchtwin.estimator.bands import PLANNED_MEMORY, bands_of
from torchtwin.hardware.arithmetic import rated_flops
from torchtwin.models import Attention, LatentAttention, Model
from torchtwin.ops.kernels import MissingPrecisionError
from torchtwin.planning.caveats import caveats
from torchtwin.planning.choices import Choices
from torchtwin.planning.layout import NARROW_DTYPES, Layout, clashes, flag
from torchtwin.planning.passes.pieces import size_of
from torchtwin.planning.pricing import Pricer, ranks_per_node
from torchtwin.planning.ranking import explain
from torchtwin.planning.recipes import recipe_for
from torchtwin.planning.recipes.reference import reference_command
from torchtwin.planning.recipes.spelling import Launch
from torchtwin.planning.search import Findings, Objective, Priced, Search, price
from torchtwin.planning.timing import simulated_counts
from torchtwin.results.bill import bill_for
from torchtwin.results.plan import TIME_PARTS, PlannedLayout

DEGREES = ("tp", "pp", "dp", "micro_batch")

_MOST_CHUNK_PASSES, _MOST_BYTES = 1 << 18, 1 << 42
_SHOWN = """tp pp dp cp ep expert_tp micro_batch shard schedule interleave sequence_parallel cp_mode overlap recompute
    offload cuda_graphs""".split()  # noqa: SIM905


class CannotPlanError(TorchtwinError):
    """The job cannot run on these GPUs, though it may on others."""


class Request(NamedTuple):
    model: Model
    source: str
    config: str
    given: Mapping[str, Any]
    """Fields of `Layout`."""
    names_trainer: bool
    objective: Objective
    top: int
    tokens: int | None


class Planner:
    def __init__(self, request: Request, machine: Machine, gpus: int, price_per_hour: float | None) -> None:
        self.request, self.gpus, self.price_per_hour = request, gpus, price_per_hour
        self.pricer = Pricer(request.model, machine, gpus)
        per_node = self.pricer.machine.cluster.gpus_per_node
        self._choices = Choices(request.model, request.given, gpus, per_node)
        self._launch = Launch(request.source, request.config, gpus, ranks_per_node(gpus, per_node))
        self.usual = self._choices.layout()
        self.size = size_of(request.model, self.usual)

    def find(self) -> Findings:
        request = self.request
        self._rated_flops()  # Refused before any search.
        if all(name in request.given for name in DEGREES):
            self._check(self.usual)
            return Findings([price(self.pricer, self._within_limits([self.usual])[0])], considered=1)
        if not (splits := list(self._choices.splits())):
            raise self._nothing_divides()
        return Search(self.pricer, self._choices, request.objective, request.top).run(
            self._within_limits(splits)
        )

    def rows(self, found: Findings) -> list[PlannedLayout]:
        rows = list(map(self._row, found.priced))
        explain(rows, "step_ms" if self.request.objective == "time" else "energy_j")
        return rows

    def nearest(self, found: Findings) -> PlannedLayout | None:
        return found.nearest_miss and self._row(price(self.pricer, found.nearest_miss[1]))

    def warnings(self, found: Findings) -> list[Notice]:
        gpu = self.pricer.machine.gpu
        notices = caveats(self.request.model, gpu, found.priced[0].layout if found.priced else self.usual)
        if found.nearest_miss:
            remedy = "Use more GPUs, --offload or --lora, or leave more choices to the search."
            notices.insert(
                0, Notice("nothing-fits", f"No layout fits on {gpu.name}. {self.shortfall(found)} {remedy}")
            )
        return notices

    @staticmethod
    def shortfall(found: Findings) -> str:
        over, layout = found.nearest_miss or (
            -found.priced[0].needs.memory.headroom_bytes,
            found.priced[0].layout,
        )
        return f"The nearest is {over / 2**30:,.1f} GiB over: {' '.join(layout.flags())}."

    def _rated_flops(self) -> float:
        gpu, dtype = self.pricer.machine.gpu, self.usual.dtype
        try:
            if dtype == "mxfp8":  # Scales for blocks came with 4 bits.
                rated_flops(NARROW_DTYPES["nvfp4"], gpu.spec)
            rated_flops(self.usual.wide_dtype, gpu.spec)
            return rated_flops(NARROW_DTYPES.get(dtype, dtype), gpu.spec) * self.gpus
        except MissingPrecisionError:
            other = "bfloat16" if "bf16" in gpu.spec.flops_per_cycle else "float16"
            raise CannotPlanError(f"{gpu.name} has no {dtype} arithmetic. Give --dtype {other}.") from None

    def _row(self, priced: Priced) -> PlannedLayout:
        (layout, timing, needs), request = priced, self.request
        step_ms, energy_j, memory = timing.step_us / 1000, timing.energy_j * self.gpus, needs.memory
        settings, command = recipe_for(request.model, layout, self._launch)
        if not request.names_trainer:
            command = reference_command(layout, self._launch) or command
        bill = bill_for(
            request.tokens, self.price_per_hour, self.gpus, layout.batch * layout.seq, step_ms, energy_j
        )
        flops_per_s = self.size.flops_per_sequence * layout.batch / step_ms * 1000
        return PlannedLayout(
            **{name: getattr(layout, name) for name in _SHOWN},
            shard_size=layout.shard_size or None,
            stage_layers=list(layout.stage_layers),
            step_ms=step_ms,
            time=dict(zip(TIME_PARTS, (timing.parts_us / 1000).tolist(), strict=True)),
            tokens_per_s=layout.batch * layout.seq / step_ms * 1000,
            model_flop_utilization=flops_per_s / self._rated_flops(),
            energy_j=energy_j,
            **bill._asdict(),
            peak_memory_bytes=needs.peak_bytes,
            reserved_memory_bytes=needs.peak_bytes + memory.allocator_slack_bytes,
            fullest_stage=needs.stage,
            memory=memory,
            headroom_bytes=memory.headroom_bytes,
            offloaded_bytes=needs.host_bytes,
            fits=memory.headroom_bytes >= 0,
            bands=bands_of(
                timing.likeness, step_ms, timing.energy_j / step_ms * 1000, memory, PLANNED_MEMORY
            ),
            settings=settings,
            command=command,
        )

    def _check(self, layout: Layout) -> None:
        found = clashes(self.request.model, layout)
        if layout.world_size != self.gpus:
            names = ("tp", "pp", "dp", *["cp"] * (layout.cp > 1))
            product = " × ".join(f"{flag(name)} {getattr(layout, name)}" for name in names)
            found.insert(0, f"{product} makes {layout.world_size} ranks, not {self.gpus}")
        if found:
            raise CannotPlanError(f"the layout does not divide: {'; '.join(found)}.")

    def _within_limits(self, layouts: list[Layout]) -> list[Layout]:
        if kept := [layout for layout in layouts if not self._beyond_limits(layout)]:
            return kept
        raise CannotPlanError(
            f"the job is too large to plan: {self._beyond_limits(layouts[0])}. Check the numbers."
        )

    def _beyond_limits(self, layout: Layout) -> str | None:
        model = self.request.model
        if len(model.layers) * simulated_counts(layout)[-1] > _MOST_CHUNK_PASSES:
            return (
                f"{len(model.layers):,} layers with --pp {layout.pp} take over {_MOST_CHUNK_PASSES:,} passes"
            )
        heads = max(
            (each.heads for each in model.mixers if isinstance(each, Attention | LatentAttention)), default=0
        )
        widest = max(model.vocabulary, model.hidden, heads * layout.seq * (layout.attention == "eager"))
        if 4 * layout.micro_batch * layout.seq // layout.cp * widest > _MOST_BYTES:
            return f"--micro-batch {layout.micro_batch} × --seq {layout.seq} makes a tensor of {_MOST_BYTES >> 40} TiB"
        return None

    def _nothing_divides(self) -> TorchtwinError:
        """Says what clashes in the layout that comes nearest."""
        model, given = self.request.model, self.request.given
        if not (layouts := [self._choices.layout(**each) for each in self._choices.degrees()]):
            fixed = " × ".join(
                f"--{name} {given[name]}" for name in ("tp", "pp", "dp", "cp") if name in given
            )
            verb = "make" if all(name in given for name in DEGREES[:3]) else "divide"
            return CannotPlanError(f"the layout does not divide: {fixed} does not {verb} --gpus {self.gpus}.")
        nearest = min(layouts, key=lambda each: len(clashes(model, each)))
        return CannotPlanError(
            f"no layout of {self.gpus} GPUs divides. With --tp {nearest.tp} --pp {nearest.pp} --dp {nearest.dp}, which "
            f"comes nearest, {'; '.join(clashes(model, nearest))}."
        )
