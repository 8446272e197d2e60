"""Fake captures of diffusers pipelines, estimated against ML.ENERGY's runs on one GPU. It needs diffusers.

TORCHTWIN_DATA=... python -m benchmarks.serving.diffusion [--keep FOLDER] [WORD...]

Each pipeline is captured with one denoising step and with two, and the difference stands for every further step. The
text encoder and the conversion to image files are left out. No constant was fitted to these runs. Release v3 ran
under xDiT, and v2 under diffusers 0.29.
"""

import argparse
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchtwin
from benchmarks.serving.pipelines import PIPELINES
from benchmarks.serving.runs import TARGETS, read
from torchtwin.fake_cuda.rank_setup import RankSetup
from torchtwin.recorder.fake.in_process import fake_job
from torchtwin.twin import file

BATCHES = (1, 4, 16)
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Today's PyTorch would take cuDNN's attention. That of v2 had none by default, and v3 is taken to be like it."""


def arguments(described, row, dtype):
    batch, (tokens, width) = int(row["batch"]), described.text
    given = {"prompt_embeds": torch.zeros(batch, tokens, width, device="cuda", dtype=dtype)}
    if described.pooled:
        given["pooled_prompt_embeds"] = torch.zeros(batch, described.pooled, device="cuda", dtype=dtype)
    if described.masked:
        given["prompt_attention_mask"] = torch.ones(batch, tokens, device="cuda")
    if described.guided:
        given |= {f"negative_{name}": value for name, value in given.items()} | {"negative_prompt": None}
    given |= {name: int(row[name] or described.side) for name in ("height", "width")}
    return given | ({"num_frames": int(row["frames"])} if row["frames"] else {})


def capture(rows, folder):
    """Those of one model. It gives the two files of each row."""
    described, dtype = PIPELINES[rows[0]["model"]], getattr(torch, rows[0]["dtype"])
    name = rows[0]["model"].replace("/", "--")
    paths = [[folder / f"{name}-{row['batch']}-{steps}.twin" for steps in (1, 2)] for row in rows]
    if all(path.exists() for both in paths for path in both):
        return paths
    with fake_job(RankSetup()) as fake, sdpa_kernel(BACKENDS):
        with torch.device("cuda"):
            pipeline = described.make().to("cuda", dtype)
        pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config)  # on the host
        if rows[0]["frames"]:
            pipeline.vae.enable_slicing()  # A batch of videos does not fit otherwise.
        pipeline.set_progress_bar_config(disable=True)
        for row, both in zip(rows, paths, strict=True):
            given = arguments(described, row, dtype)
            for steps, path in enumerate(both, 1):

                def step(given=given, steps=steps):
                    pipeline(**given, num_inference_steps=steps, output_type="pt")
                    torch.cuda.synchronize()

                if not path.exists():
                    file.save(fake.record(step), path)
    return paths


def errors(row, paths):
    one, two = (torchtwin.estimate(path, target=TARGETS[row["gpu"]]) for path in paths)
    further = int(row["steps"]) - 1
    seconds = (one.step_ms + further * (two.step_ms - one.step_ms)) / 1000
    joules = one.energy_j + further * (two.energy_j - one.energy_j)
    found = seconds, joules / seconds, joules / int(row["batch"])
    measured = (float(row[name]) for name in ("batch_latency_s", "power_w_per_gpu", "energy_j_per_output"))
    return [100 * (each / truth - 1) for each, truth in zip(found, measured, strict=True)]


def line(name, found):
    cells = (f"{np.abs(each).mean():.1f}% ({np.median(each):+.0f}%)" for each in np.transpose(found))
    print(f"| {name} | {len(found)} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="only the models whose name has one")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the twins there, and use them again"
    )
    options = parser.parse_args()
    rows = read(Path(os.environ["TORCHTWIN_DATA"], "serving", "diffusion_mlenergy.csv"))
    rows = [row for row in rows if row["gpu_count"] == "1" and int(row["batch"]) in BATCHES]
    print("| Mean error (and median, signed) | Runs | Time | Power | Energy |\n|---|--:|--:|--:|--:|")
    groups = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        (folder := options.keep or Path(scratch)).mkdir(exist_ok=True)
        for model in (name for name in PIPELINES if any(word in name for word in options.words or [""])):
            own = [row for row in rows if row["model"] == model]
            found = list(map(errors, own, capture(own, folder)))
            line(model, found)
            for row, each in zip(own, found, strict=True):
                groups[f"{row['release']}, {TARGETS[row['gpu']]}"].append(each)
                groups["all"].append(each)
    for name, found in sorted(groups.items()):
        line(name, found)


if __name__ == "__main__":
    main()
