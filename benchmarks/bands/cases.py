"""Measurements that no fit has seen, each beside its estimate and the kinds that the estimator takes it for."""

import csv
import random
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import permutations
from typing import NamedTuple
from unittest import mock

import numpy as np
from msgspec import structs

from benchmarks import vision
from benchmarks.cluster.predictions import planned
from benchmarks.cluster.runs import SETS
from benchmarks.estimation import power_limits
from benchmarks.estimation.fitting.timm_runs import captured_runs
from benchmarks.fake import neusight
from benchmarks.finetuning import runs as finetuning
from benchmarks.recreation import gpu_traces
from benchmarks.titan import __main__ as titan
from torchtwin.estimator import Settings, bands, estimate_on_gpu, for_cuda
from torchtwin.estimator.bands import Likeness
from torchtwin.hardware.gpus import catalog
from torchtwin.twin import NONE

_PLANS_OF_A_SET, _KERNELS_OF_A_TABLE = 30, 60
_GIB = 2**30
_FEWEST_LAUNCHES = 100


class Case(NamedTuple):
    source: str
    group: str
    """What is left out together: a family of models, as a rule."""
    quantity: str
    ratio: float
    """Measured over estimated."""
    kind: str
    likeness: Likeness | None = None
    job: str = ""
    """The same for one job on several GPUs."""


@contextmanager
def likenesses():
    """Those that the estimates inside it are given."""
    found, step = [], Likeness.step
    with mock.patch.object(Likeness, "step", lambda self, table: found.append(self) or step(self, table)):
        yield found


def scored(source, group, twin, gpu, step_ms=None, power_w=None, job="", settings=None):
    with likenesses() as found:
        result = estimate_on_gpu(twin, gpu, settings or Settings())
    if step_ms and result.step_ms:
        yield Case(source, group, "time", step_ms / result.step_ms, found[0].time_kind, found[0], job)
    if power_w and result.power_w:
        yield Case(source, group, "power", power_w / result.power_w, found[0].power_kind, found[0])


@cache
def unmeasured(board):
    """With nothing that was measured on its chip."""
    fitted, chip = catalog.shipped(), catalog.boards()[board].chip
    kept = {
        field: {
            name: each for name, each in getattr(fitted, field).items() if catalog.boards()[name].chip != chip
        }
        for field in ("time_sources", "power_sources")
    }
    kept["tunings"] = {name: each for name, each in fitted.tunings.items() if name != chip}
    errors = {"time_errors": {}, "power_errors": {}}
    return catalog.gpu(board, structs.replace(fitted, **kept, **errors))


def on_both(source, group, twin, board, step_ms, job):
    yield from scored(source, group, twin, catalog.gpu(board), step_ms, job=job)
    if catalog.boards()[board].chip != "ga100":  # The other chips start from its constants.
        yield from scored(source, group, twin, unmeasured(board), step_ms)


def energaizer(validation):
    """With the model's family left out of the fit, and then with the whole GPU. The first knows the host."""
    for cases, is_known in ((validation.families, True), (validation.whole_gpus, False)):
        for run, gpu in cases:
            job = f"{id(run.twin)}" * (is_known and run.set != "dvfs")
            settings = Settings(
                min(run.clock_set_mhz, gpu.spec.clock_mhz), host_us=gpu.tuning.host_us if is_known else None
            )
            yield from scored(
                "EnergAIzer", run.family, run.ported, gpu, run.time_us / 1000, run.power_w, job, settings
            )


def kernel_power(validation):
    """Of Hopper and Blackwell, only single kernels have a measured power."""
    sets = [*validation.kernels_of("h200"), *validation.kernels_of("b200"), *validation.gb200_from_b200]
    for kind, cases in (("Hopper or later", sets), ("a spec sheet", validation.newer_generation)):
        for number, (kernels, gpu) in enumerate(cases):
            power_w, metered = kernels.predict(gpu)[1], np.flatnonzero(~np.isnan(kernels.power_w)).tolist()
            for at in random.Random(0).sample(metered, min(len(metered), _KERNELS_OF_A_TABLE)):
                limit_share = gpu.spec.power_limit_w / power_w[at]
                is_held = limit_share * gpu.tuning.sustained_share * 0.95 < 1
                own = f"power, {'at the limit' if is_held else kind}"
                likeness = Likeness((), "bound by a known host", own, 1, 0, 0, max(limit_share, 1))
                group = f"{kernels.board} {kind} {number}"
                yield Case("aiconfigurator", group, "power", kernels.power_w[at] / power_w[at], own, likeness)


def zeus(data):
    for model, twin, gpu, points in power_limits.sweeps(data):
        ported = for_cuda(twin, twin.rank().typical_step)
        for limit_w, _, power_w in points:
            settings = Settings(power_limit_w=limit_w)
            yield from scored("Zeus", f"{model} {gpu.name}", ported, gpu, power_w=power_w, settings=settings)


def neusight_runs(data):
    with (data / "gpu/runs_fp32.csv").open() as file:
        for row in csv.DictReader(file):
            job = (
                data / "gpu" / row["model_config"],
                row["mode"] == "training",
                int(row["batch"]),
                int(row["seq"]),
            )
            board, step_ms = catalog.board_name(row["gpu"]), float(row["latency_ms"])
            yield from on_both("NeuSight", job[0].stem, neusight.twin_of(*job), board, step_ms, str(job))


def timm_runs(data, folder):
    """With the model's family left out of the fit, and then with the whole GPU."""
    fits = vision.LeftOut.read(data, folder)
    for run, twin in captured_runs(data, folder):
        job, group = str(run.job._replace(batch=0)), run.job.family
        yield from scored("timm", group, twin, fits.without_family(run), run.step_ms, job=job)
        gpu = structs.replace(fits.without_gpu(run), time=unmeasured(run.board).time)
        yield from scored("timm", group, twin, gpu, run.step_ms)


def host_paces(data):
    """The median time from one launching operator to the next, on each machine that a profiler trace shows.

    The profiler slows a host, and the median leaves out its longer work. An execution trace slows it far more.
    """
    public = data / "traces" / "public"
    with (public / "INDEX.tsv").open() as file:
        paired = {
            row["file"] for row in csv.DictReader(file, delimiter="\t") if row["pairs_with"].strip("- ")
        }
    likeness = Likeness((), "bound by an unknown host", "", 0, 1, 0, 1)
    for name, twin in gpu_traces(public):
        step, board = twin.rank().typical_step, catalog.board_called(twin.environment.device_name)
        ops = np.unique(step.kernels.op[step.kernels.op != NONE])
        if board and name not in paired and not twin.rank().rank and len(ops) >= _FEWEST_LAUNCHES:
            ratio = float(np.median(np.diff(step.host.start_us[ops]))) / catalog.gpu(board).tuning.host_us
            yield Case("traces", name, "time", ratio, likeness.time_kind, likeness)


def plans(data):
    for source, read in SETS.items():
        runs = list(read(data))
        for run in random.Random(0).sample(runs, min(len(runs), _PLANS_OF_A_SET)):
            with likenesses() as found:
                result = planned(run)
            (layout,), group = result.layouts, f"{source} {run.config}"
            ratio = run.measured_ms / layout.step_ms
            if run.reserved_gib:  # What lies outside PyTorch's allocator is taken as estimated.
                needed = catalog.boards()[result.target].memory_bytes - layout.headroom_bytes
                held = needed + run.reserved_gib * _GIB - layout.reserved_memory_bytes
                yield Case(source, f"{group} {layout.tp}", "memory", held / needed, bands.PLANNED_MEMORY)
            yield Case(source, group, "time", ratio, found[0].time_kind, found[0])
            # Hardly any step of one such GPU is public. These come nearest: one node that only shares gradients.
            is_plain = run.flags["gpus"] == run.flags["dp"] <= 8
            if is_plain and found[0].time_kind == "a cluster, Hopper or later":
                alone = replace(found[0], device_kinds=("dense, Hopper or later",), network=bands.Factors())
                yield Case(source, group, "time", ratio, alone.time_kind, alone)


def finetuning_runs(data, folder):
    """From fake captures. Memory is all that the GPU held."""
    folder.mkdir(exist_ok=True)
    for row in finetuning.rows(data):
        if row["status"] == "ok":
            with likenesses() as found:
                result = finetuning.estimated(row, folder)
            source, group = "fms-acceleration", f"{row['model']} {row['task']}"
            ratio = 1000 * float(row["step_s_derived"]) / result.step_ms
            yield Case(source, group, "time", ratio, found[0].time_kind, found[0])
            needed = result.memory.capacity_bytes - result.memory.headroom_bytes
            held = needed + float(row["nvidia_smi_mib"]) * 2**20 - finetuning.used_bytes(result)
            yield Case(source, group, "memory", held / needed, bands.MEMORY)


def titan_runs(data, folder):
    """From fake captures. One node that only shards its weights also stands for one GPU."""
    folder.mkdir(exist_ok=True)
    for row in (row for row in titan.rows(data) if row["status"] == "ok"):
        with likenesses() as found:
            result = titan.estimated(row, folder)
        source, group = "torchtitan", f"{row['model']} {row['gpu']} {row['precision']}"
        ratio = 1000 * float(row["step_s_derived"]) / result.step_ms
        yield Case(source, group, "time", ratio, found[0].time_kind, found[0])
        if row["gpus"] == row["dp"] == "8" and row["compile"] == "True":
            alone = replace(found[0], device_kinds=("dense, compiled",), network=bands.Factors())
            yield Case(source, group, "time", ratio, alone.time_kind, alone)
        if row["peak_reserved_gib"]:
            needed = result.memory.capacity_bytes - result.memory.headroom_bytes
            held = needed + float(row["peak_reserved_gib"]) * _GIB - result.reserved_memory_bytes
            yield Case(source, group, "memory", held / needed, bands.MEMORY)


def scaled(cases):
    """A step that was timed on one GPU and scaled to another is off by the ratio of the models' errors on the two."""
    jobs = defaultdict(list)
    for case in cases:
        if case.job and "host" not in case.kind:
            jobs[case.source, case.job].append(case)
    for own in jobs.values():
        for source, target in permutations(own, 2):
            likeness = replace(target.likeness, device_kinds=("scaled from a GPU",))
            yield target._replace(
                ratio=target.ratio / source.ratio, kind=likeness.time_kind, likeness=likeness
            )
