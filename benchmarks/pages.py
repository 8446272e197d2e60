"""How large a page is, and how soon it can be used, for a real trace and for a twin of a million operators.

TORCHTWIN_DATA=... python -m benchmarks.pages [--unrepeating 10000 100000 1000000]

"Usable" runs from opening the file in a new tab, at 1280 × 800, until its timeline is painted. The browser's times are
medians, and `report` runs once, with reading the input included. The made-up twins have random times, which pack badly.

It needs playwright, and chromium on PATH. Exits with status 1 if a page is over 10 MB or takes over 3 seconds.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import torchtwin
from torchtwin.ops import Call, tensor_spec
from torchtwin.twin import (
    NONE,
    Content,
    Environment,
    HostTimes,
    Kernels,
    ProgramBuilder,
    Rank,
    Step,
    Twin,
    file,
)

TRACE = "traces/public/astra-sim/megatron-tp8"
MOST_MB, MOST_SECONDS, OPENINGS = 10, 3, 3
READY = ".timeline[data-ready]"
NEXT_PAINT = "new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"
OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def launch(playwright):
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_FLAGS)


def large_twin(ops):
    """A chain of ops in 1,000 modules, with a kernel for each. Its times are random, so they pack badly."""
    random, builder = np.random.default_rng(0), ProgramBuilder()
    model = builder.scope("module", "Model")
    scopes = np.array([builder.scope("module", f"Model.layers.{n}", model) for n in range(1000)])
    specs = [tensor_spec("float16", (64 * n, 64 * n), device="cuda") for n in range(1, 51)]
    calls = [
        Call(f"aten::{name}", "", (x, x), (x,)) for x in specs for name in ("mm", "add", "mul", "maximum")
    ]
    numbers = np.array([builder.call(call) for call in calls])
    contents = np.array([builder.content(Content(call.outputs[0].nbytes)) for call in calls])
    index, zeros, chosen = np.arange(ops), np.zeros(ops, np.int64), random.integers(len(calls), size=ops)
    scope = scopes[index // 20 % len(scopes)]
    tensors = np.stack([index, index, index + 1], axis=1).ravel()
    builder.extend(
        np.stack([numbers[chosen], scope, zeros + NONE, zeros, zeros, index * 3 // ops], axis=1),
        np.stack([tensors, tensors, tensors * 0, np.repeat(contents[chosen], 3), tensors * 0], axis=1),
    )
    launch_us, gap_us, kernel_us = (random.lognormal(mean, 1, ops) for mean in (1.5, 1.5, 2.2))
    host = HostTimes(np.cumsum(launch_us + gap_us) - launch_us, launch_us, gap_us)
    ends = np.cumsum(kernel_us) + np.maximum.accumulate(host.start_us - np.cumsum(kernel_us) + kernel_us)
    names = tuple(f"kernel_{n}" for n in range(len(calls)))
    kernels = Kernels(names, chosen, zeros, index, zeros, ends - kernel_us, kernel_us)
    step = Step(builder.build(), float(ends[-1]) / 1000, host, kernels)
    return Twin(
        (Rank(0, (step,)),), "linked_traces", environment=Environment(device_name="NVIDIA H100 80GB HBM3")
    )


def unrepeating_twin(ops):
    """The worst for a page: each op has a shape, a label and a kernel name of its own, on 1,000 streams."""
    twin, builder, outer = large_twin(ops), ProgramBuilder(), NONE
    step = twin.ranks[0].steps[0]
    for _ in range(500):
        outer = builder.scope("module", "Recursive", outer)
    table, specs = step.program.table, (tensor_spec("float16", (n + 1,), device="cuda") for n in range(ops))
    table.column("call")[:] = [builder.call(Call("aten::add", "Tensor", (x, x), (x,))) for x in specs]
    table.column("scope")[:] = [builder.scope("label", f"request {n}", outer) for n in range(ops)]
    table.column("content")[:] = builder.content(Content(2 * ops))
    builder.extend(table.ops, table.operands)
    index, names = np.arange(ops), tuple(f"fused_kernel_{n}" for n in range(ops))
    kernels = replace(step.kernels, names=names, name=index, stream=index % 1000)
    return replace(twin, ranks=(Rank(0, (replace(step, program=builder.build(), kernels=kernels),)),))


def time_in_browser(browser, path):
    """Seconds until the timeline is painted, and for a zoom out to the whole step, which draws every slice."""
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    started = time.perf_counter()
    page.goto(path.as_uri())
    page.wait_for_selector(READY)
    page.evaluate(NEXT_PAINT)
    usable = time.perf_counter() - started
    page.click("[aria-label='Zoom in']")
    page.evaluate(NEXT_PAINT)
    started = time.perf_counter()
    page.evaluate(f"document.querySelector('[data-zoom=Infinity]').click(), {NEXT_PAINT}")
    zoom = time.perf_counter() - started
    page.close()
    return usable, zoom


def main():
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium") or "TORCHTWIN_DATA" not in os.environ:
        sys.exit("this needs chromium on PATH, and TORCHTWIN_DATA set to the folder of public traces")
    parser = argparse.ArgumentParser()
    parser.add_argument("--unrepeating", type=int, nargs="*", default=[], metavar="OPS")
    options, missed = parser.parse_args(), False
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        large, page, browser = Path(folder, "large.twin"), Path(folder, "page.html"), launch(playwright)
        file.save(large_twin(1_000_000), large)
        inputs = {
            "Megatron, 8 ranks": Path(os.environ["TORCHTWIN_DATA"], TRACE),
            "a million operators": large,
        }
        for ops in options.unrepeating:
            inputs[f"{ops:,}, all different"] = path = Path(folder, f"{ops}.twin")
            file.save(unrepeating_twin(ops), path)
        print(f"Chromium {browser.version}, median of {OPENINGS}")
        print(f"{'input':26}{'report':>9}{'size':>10}{'usable':>9}{'zoom':>9}")
        for name, source in inputs.items():
            started = time.perf_counter()
            torchtwin.report(source, page, force=True)
            written, megabytes = time.perf_counter() - started, page.stat().st_size / 1e6
            openings = [time_in_browser(browser, page) for _ in range(OPENINGS)]
            usable, zoom = map(statistics.median, zip(*openings, strict=True))
            print(f"{name:26}{written:7.1f} s{megabytes:7.2f} MB{usable:7.2f} s{zoom * 1000:6.0f} ms")
            missed |= megabytes > MOST_MB or usable > MOST_SECONDS
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
