"""`compare`: score parallel strategies against a baseline."""

import os
from collections.abc import Sequence
from pathlib import Path

from torchtwin.agent.script import AllowWrites, Script, allowed_paths
from torchtwin.api.arguments import at_least, listed
from torchtwin.api.busy import says_if_busy
from torchtwin.api.history import with_history
from torchtwin.api.inputs import protects_inputs
from torchtwin.errors import Notice, ScriptError
from torchtwin.estimator import gpu_of
from torchtwin.files import PathLike, check_output
from torchtwin.files.ledger import note_command
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.results import CompareResult
from torchtwin.results.compare import format_of
from torchtwin.scoring.cells import Machine, RunPlan
from torchtwin.scoring.runner import DEFAULT_LINKS, Runner
from torchtwin.scoring.scorecard import scorecard
from torchtwin.scoring.suite import read_suite


@says_if_busy
@protects_inputs
def compare(
    suite: PathLike,
    *,
    output: PathLike | Sequence[PathLike] = (),
    force: bool = False,
    cluster: PathLike | None = None,
    devices: int | None = None,
    fresh: bool = False,
    strict: bool = False,
    allow_writes: AllowWrites = (),
) -> CompareResult:
    """Run every strategy of a suite file, or of the ready suite "reference", check it, and score it.

    Each `output` is a .json, .csv or .md file. `cluster` replaces the suite's. `devices` is how many ranks this
    machine runs for real: by default one for each GPU, or else for each core. A compare that was stopped
    resumes, unless `fresh` is set. With `strict`, a strategy that fails or does not pass the gate counts as a
    missed threshold. Scripts run in the suite's folder.
    """
    at_least(1, devices=devices)
    read = read_suite(suite)
    name = cluster or read.cluster
    given: list[PathLike] = listed(output)
    outputs = list(dict.fromkeys(map(Path, given)))
    for path in outputs:
        format_of(path)
        check_output(path, force=force)
    # Absolute, because the runs are in the suite's folder and a cluster file may name a target beside it.
    described = load_cluster(Path(name).absolute() if os.path.isfile(name) else name) if name else None  # noqa: PTH113
    links = described or load_cluster(DEFAULT_LINKS)
    targets = {written: gpu_of(links, target) for written, target in read.targets.items()}
    run_plan = RunPlan(read, Machine.here(devices), described)
    for words in {cell.words for cell in run_plan.cells} | {run.words for run in run_plan.runs()}:
        note_command(words, read.path.parent)
    if described and any(cell.kind == "estimated" for cell in run_plan.cells):
        gpu_of(described, None)
    common = Script([], None, read.step_on, allowed_paths(allow_writes), cwd=read.path.parent.absolute())
    runner = Runner(read, described, targets, common)
    if targets and not described:
        runner.warnings.append(
            Notice(
                "no-network", f"the suite names no cluster, so its targets are linked as in {DEFAULT_LINKS}."
            )
        )
    runner.do(run_plan.runs(), fresh=fresh)
    result = with_history(scorecard(run_plan, runner), common.history)
    if all(score.error for score in result.strategies):
        causes = dict.fromkeys(f"{score.name}: {score.error}" for score in result.strategies)
        raise ScriptError("\n  ".join([f"every strategy of {suite} failed.", *causes]))
    result.strict = strict
    for path in outputs:
        result.save(path, force=force)
    return result
