"""Fix each script in scripts/, and print the table for the docs.

python -m benchmarks.fixes [--gpu] [--seconds S] [NAME...]

We wrote the scripts, so they show what the rewrites can win, and not how often other code has the patterns.
Steps are timed in turns. The prediction is made before any changed code runs. references/ holds the files that
differ in a version written without the patterns; "share" is the part of its saved time that the fixed script
saves too. With --gpu, the scripts run on the GPU that is there, and `wide` measures the transfer rewrites.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from torchtwin.agent.script import Script
from torchtwin.api.fix import fix
from torchtwin.diagnosis.comparison import compare
from torchtwin.diagnosis.trial import Trial

SCRIPTS, REFERENCES = (Path(__file__).with_name(name) for name in ("scripts", "references"))
ON_CPU, ON_GPU = ("click_model", "session_graph", "tabular", "tagger"), ("wide", "click_model")
CONTRIBUTES = 0.01
"""The share of the step that a rule must win to be counted."""


def script(folder: Path) -> Script:
    return Script([sys.executable, str(folder / "train.py")], 2, None)


def share_of_reference(name: str, fixed: Path, seconds: float) -> tuple[float, float]:
    """The reference's speedup, and how much of the time that it saves the fixed script saves too."""
    reference = Path(shutil.copytree(SCRIPTS / name, fixed.with_name("reference")))
    shutil.copytree(REFERENCES / name, reference, dirs_exist_ok=True)
    with Trial(script(SCRIPTS / name)) as old, Trial(script(fixed)) as new, Trial(script(reference)) as best:
        times: dict[Trial, list[float]] = {old: [], new: [], best: []}
        for trial in times:
            trial.warm_up()
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for trial, taken in times.items():
                taken += trial.ask("run", 4).step_ms[1:]
        difference = compare(old.outcomes, best.outcomes).difference
        assert difference is None, f"the reference of {name} computes something else: {difference}"
    old_ms, new_ms, best_ms = map(median, times.values())
    return old_ms / best_ms, (old_ms - new_ms) / (old_ms - best_ms)


def row(name: str, seconds: float) -> str:
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(shutil.copytree(SCRIPTS / name, Path(folder, "fixed")))
        result = fix(script(copy).words, write=True, seconds=seconds)
        against = "| | "
        if result.applied and (REFERENCES / name).exists():
            against = "| {:.2f}× | {:.0%} ".format(*share_of_reference(name, copy, seconds))
    for each in result.rejected:
        print(f"{name}: line {each.line}, {each.rule}: {each.reason}", file=sys.stderr)
    if not result.applied:
        reasons = "; ".join(result.warnings)
        return f"| {name} | {result.original_ms:.1f} ms | | | | | | {reasons} | | {len(result.rejected)} |"
    measured = [each for each in result.applied if each.provenance == "measured"]
    gains = [(each.rule, each.predicted_ms if each.gain_ms is None else each.gain_ms) for each in measured]
    rules = {rule for rule, ms in gains if (ms or 0) >= CONTRIBUTES * result.original_ms}
    error = (1 - 1 / result.predicted_speedup) / (1 - 1 / result.speedup) - 1
    return (
        f"| {name} | {result.original_ms:.1f} ms | {result.speedup:.2f}× | {result.predicted_speedup:.2f}× "
        f"| {error:+.0%} {against}| {'identical' if result.identical else 'within rounding'} "
        f"| {', '.join(sorted(rules))} | {len(result.rejected)} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--gpu", action="store_true")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    if options.gpu:
        import torch

        if not torch.cuda.is_available():
            parser.error("--gpu needs a CUDA device")
        print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    print(
        "| Script | Step | Speedup | Predicted | Error in time saved | Reference | Share of its gain "
        "| Results | Rules that won 1% or more | Rejected |\n|---|--:|--:|--:|--:|--:|--:|---|---|--:|"
    )
    for name in options.names or (ON_GPU if options.gpu else ON_CPU):
        print(row(name, options.seconds), flush=True)


if __name__ == "__main__":
    main()
