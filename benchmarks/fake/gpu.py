"""Fake captures beside captures on a real GPU, of the same scripts: python -m benchmarks.fake.gpu

Operators agree if they have the same name, and give tensors of the same types and shapes. Peak memory is set
against what CUDA's allocator measured, which also holds the libraries' workspaces. With --keep, a twin that
the folder already holds is not captured again, so the real ones may come from another machine.
"""

import argparse
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torchtwin.api.capture import capture
from torchtwin.twin import file, lifetimes

ZOO = Path(__file__).parent / "scripts/zoo.py"
MODELS = ("llama", "bert", "gpt2", "resnet", "resnet-bf16", "lstm", "layers")


def step_of(model, folder, *, fake):
    path = folder / f"{model}{'-fake' * fake}.twin"
    if not path.exists():
        capture([sys.executable, ZOO, model], path, fake=fake)
    return file.load(path).rank().typical_step


def operators(step):
    return Counter((op.call.name, *map(str, op.call.output_tensors)) for op in step.program)


def row(model, folder):
    real, fake = (step_of(model, folder, fake=fake) for fake in (False, True))
    ran, faked = operators(real), operators(fake)
    agreeing = (ran & faked).total() / (ran | faked).total()
    tensors, peak = (lifetimes(step.program).peak_bytes("cuda") for step in (real, fake))
    memory = f"{peak / tensors - 1:+.1%} | {peak / real.peak_memory_bytes - 1:+.1%}"
    differences = {"real only": ran - faked, "fake only": faked - ran}
    return f"| {model} | {ran.total():,} | {agreeing:.1%} | {memory} |", differences


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--keep", type=Path, metavar="DIR")
    parser.add_argument("--differences", action="store_true")
    options = parser.parse_args()
    print(
        "| Model | Operators | Agreeing | Peak, against tensors | against the allocator |\n|---|--:|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(4) as pool:
        for line, differences in pool.map(lambda m: row(m, options.keep or Path(scratch)), options.models):
            print(line, flush=True)
            for side, found in differences.items() if options.differences else ():
                for operator, count in found.items():
                    print(f"    {side}: {count} × {' '.join(operator)[:160]}")


if __name__ == "__main__":
    main()
