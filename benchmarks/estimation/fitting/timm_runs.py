"""timm's published runs, and fake captures of its models as its `benchmark.py` ran them. It needs timm."""

import csv
import gzip
import random
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from torchtwin.estimator import for_cuda
from torchtwin.ops import TensorSpec
from torchtwin.ops.calls import Atom, Call, Loop, map_atoms, tensor_spec
from torchtwin.twin import Twin, file

BOARDS = {"RTX 3090": "rtx-3090", "RTX 4090": "rtx-4090", "RTX PRO 6000 Max-Q": "rtx-pro-6000-max-q"}
_PRIME = 251
"""A model is captured once, with this in its batch. Every size that it divides is then known to hold the batch."""


class Job(NamedTuple):
    model: str
    task: str
    compiled: bool
    layout: str
    image_size: int
    batch: int
    params_m: float

    @property
    def family(self) -> str:
        return re.findall(
            "[a-z]+", re.sub("^(tf|tv|gluon|ssl|swsl|ig|legacy|jx|dm|adv|ens_adv)_", "", self.model)
        )[0]


class TimmRun(NamedTuple):
    job: Job
    board: str
    software: str
    step_ms: float

    @property
    def kind(self) -> tuple[str, str, str, str]:
        return self.board, self.job.task, "compiled" if self.job.compiled else "eager", self.job.layout


def captured_runs(data: Path, keep: Path | None, models: int = 1) -> Iterator[tuple[TimmRun, Twin]]:
    """Each run that today's timm can repeat, with its twin as `for_cuda` gives it. `keep` holds the captures."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := keep or Path(scratch)).mkdir(exist_ok=True)
        for run in read_runs(data, models):
            if twin := twin_of(run.job, folder):
                yield run, for_cuda(twin, twin.rank().typical_step)


def read_runs(data: Path, models_of_a_family: int) -> Iterator[TimmRun]:
    """In fp16 autocast, for some models of every family that are drawn at random, at one image size each."""
    folder, found = data / "training", defaultdict(lambda: defaultdict(list))
    with gzip.open(folder / "timm_infer.csv.gz", "rt") as infer, (folder / "timm_train.csv").open() as train:
        for task, lines in (("infer", infer), ("train", train)):
            for row in (row for row in csv.DictReader(lines) if row["precision"] == "amp"):
                sizes = int(row["image_size"]), int(row["batch"]), float(row["params_m"])
                job = Job(row["model"], task, row["compile"] == "True", row["layout"], *sizes)
                run = TimmRun(job, BOARDS[row["gpu"]], row["software"], float(row["step_ms"]))
                found[job.family, task][job.model, job.image_size].append(run)
    for turn in range(models_of_a_family):
        for (family, _), own in sorted(found.items()):
            sizes_of = dict(random.Random(family).sample(sorted(own), len(own)))
            for model in list(sizes_of.items())[turn : turn + 1]:
                # Of two releases on one GPU, the newer is nearer to what is captured.
                yield from {
                    run.kind: run for run in sorted(own[model], key=lambda run: run.software)
                }.values()


def twin_of(job: Job, folder: Path) -> Twin | None:
    """None if today's timm lacks the model, or has another of that name. Captures are kept in the folder."""
    captured = job._replace(batch=_PRIME * (8 if job.compiled else 1))  # Inductor would pad an odd one.
    path = folder / f"{'-'.join(map(str, captured))}.twin"
    if not path.exists():
        if (twin := _capture(captured)) is None:
            path.touch()
        else:
            file.save(twin, path)
    return _at_batch(file.load(path), captured.batch, job.batch) if path.stat().st_size else None


def _at_batch(twin: Twin, old: int, new: int) -> Twin:
    def size(value: int) -> int:
        return value if value % _PRIME else value * new // old

    def resized(atom: Atom) -> Atom:
        if isinstance(atom, TensorSpec):
            strides = atom.strides and map(size, atom.strides)
            return tensor_spec(atom.dtype, map(size, atom.shape), strides, atom.device)
        return size(atom) if type(atom) is int else atom

    def of_loop(loop: Loop) -> Loop:
        body = (structs.replace(each, constants=map_atoms(each.constants, resized)) for each in loop.body)
        return structs.replace(loop, sizes=tuple(map(size, loop.sizes)), body=tuple(body))

    def of_call(call: Call) -> Call:
        args, outputs = map_atoms(call.args, resized), map_atoms(call.outputs, resized)
        return structs.replace(call, args=args, outputs=outputs, loops=tuple(map(of_loop, call.loops)))

    calls = tuple(map(of_call, twin.rank().typical_step.program.calls))
    return twin.map_steps(lambda step: replace(step, program=replace(step.program, calls=calls)))


def _capture(job: Job) -> Twin | None:
    import timm
    import torch

    from torchtwin.fake_cuda.rank_setup import RankSetup
    from torchtwin.recorder.fake.in_process import fake_job

    if not timm.is_model(job.model):
        return None
    torch.compiler.reset()
    trains = job.task == "train"
    layout = torch.channels_last if job.layout == "nhwc" else torch.contiguous_format
    timm.layers.set_fused_attn(not trains)  # The training runs are older than fused attention.
    with fake_job(RankSetup()) as fake:
        model = timm.create_model(job.model).to("cuda", memory_format=layout).train(trains)
        if abs(sum(each.numel() for each in model.parameters()) / 1e6 - job.params_m) > 0.02:
            return None
        images = torch.empty(
            job.batch, 3, job.image_size, job.image_size, device="cuda", memory_format=layout
        )
        optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9) if trains else None
        run = torch.compile(model) if job.compiled else model

        def step() -> None:
            with torch.autocast("cuda", torch.float16), torch.set_grad_enabled(trains):
                scores = run(images)
                if optimizer:
                    scores = scores[0] if isinstance(scores, tuple) else scores
                    labels = torch.zeros(job.batch, dtype=torch.long, device="cuda")
                    torch.nn.functional.cross_entropy(scores, labels).backward()
                    optimizer.step()
            torch.cuda.synchronize()

        return fake.record(step, skip=int(job.compiled))
