"""`serving` against the measured runs, each with constants that were fitted without its model, or without its GPU.

TORCHTWIN_DATA=... python -m benchmarks.serving [--fit]

It takes about 15 minutes on two cores. A left-out fit is one step from the shipped constants, along the slopes that
are found there. With --fit, the shipped constants take a few steps first, and are written with their bands.

- ML.ENERGY ran an older vLLM on real text, and is slower at experts and on the host than the later runs on random
  prompts. One set of constants serves both.
- It records no prompts. They are taken as 500 tokens in chat, 250 in GPQA and 2,000 in code, and as cached where a
  task's prompts must have been sent twice. Its runs on images and video, and those of models with no config, are
  not scored.
- A GPU is left out of the engines' constants only: its own kernel and power models keep their fit. The form of the
  model, and how runs are weighed, were chosen with all runs in view. Only vLLM's top-p sampling was measured.

- Arrivals at a rate or from a file, percentiles, and lower clocks come from the same scheduler and prices, but no
  measurement checks them.
"""

import argparse
import os
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.serving.fit import Linearised, bands_of, logs_of, model_of, tunings_of
from benchmarks.serving.predictions import kind_of
from benchmarks.serving.runs import all_runs
from torchtwin.planning.serving import engines

SOURCES = {"aiconfigurator": {"TPOT": 0, "TTFT": 1}, "ML.ENERGY": {"Power": 2, "Energy a token": 3}}


def report(title, runs, found, *keys):
    for source, figures in SOURCES.items():
        print(f"\n| {source}, {title} | Runs | {' | '.join(figures)} |\n|---|--:|--:|--:|")
        own = [(run, row) for run, row in zip(runs, found, strict=True) if run.source == source]
        trusted = [(run, row) for run, row in own if not run.note]
        groups = {"all": trusted} | ({"with the suspect runs": own} if len(own) > len(trusted) else {})
        for key in keys:
            for name in sorted({key(run) for run, _ in trusted}):
                groups[name] = [(run, row) for run, row in trusted if key(run) == name]
        for name, rows in groups.items():
            errors = 100 * np.abs(np.array([row for _, row in rows])[:, list(figures.values())] - 1)
            cells = (f"{each.mean():.1f}% (median {np.median(each):.1f}%)" for each in errors.T)
            print(f"| {name} | {len(rows)} | {' | '.join(cells)} |", flush=True)


def target_of(run):
    return run.flags["target"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", action="store_true")
    options, runs = parser.parse_args(), all_runs(Path(os.environ["TORCHTWIN_DATA"]))
    near = Linearised(runs, logs_of(engines.shipped().tunings))
    for share in (1, 0.5) if options.fit else ():
        near.move_to(near.logs + share * (near.best() - near.logs))
    found = near.left_out(runs, model_of)
    sizes = lambda run: "up to 256 in flight" if run.flags["concurrency"] <= 256 else "with more in flight"  # noqa: E731
    report("a model left out", runs, found, kind_of, target_of, lambda run: run.flags["engine"], sizes)
    if options.fit:
        fitted = engines.Fitted(tunings_of(near.logs), bands_of(runs, found))
        engines.FITTED_PATH.write_bytes(msgspec.json.format(msgspec.json.encode(fitted), indent=1) + b"\n")
    report("a GPU left out", runs, near.left_out(runs, target_of), target_of)
    plain = [run._replace(details={}) for run in runs]
    report("a model left out, and only the usual flags", plain, near.left_out(plain, model_of))


if __name__ == "__main__":
    main()
