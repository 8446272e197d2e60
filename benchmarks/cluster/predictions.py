"""Runs put through `plan`, and their errors."""

import json
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.cluster.runs import cluster_file
from torchtwin.api.plan import plan


def planned(run):
    with tempfile.TemporaryDirectory() as folder:
        (config := Path(folder, "config.json")).write_text(json.dumps(run.config))
        return plan(config, cluster_file(run.cluster, Path(folder)), **run.flags)


def _layout(run):
    return planned(run).layouts[0]


def predicted(runs):
    """Each run's layout. Workers are forked, so they see a constant that is patched."""
    with ProcessPoolExecutor(mp_context=get_context("fork")) as pool:
        return list(pool.map(_layout, runs, chunksize=4))


def errors_of(runs, layouts):
    return [100 * (each.step_ms / run.measured_ms - 1) for run, each in zip(runs, layouts, strict=True)]


def summary(errors):
    absolute = [abs(error) for error in errors]
    return (
        f"{len(errors):4} runs  mean {statistics.mean(absolute):5.1f}%  median {statistics.median(absolute):5.1f}%  "
        f"worst {max(absolute):5.1f}%  bias {statistics.mean(errors):+5.1f}%"
    )
