"""Doing a suite's runs one after another. One that fails does not stop the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from torchtwin import progress
from torchtwin.agent.script import Script
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.hardware.clusters import Cluster
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.scoring.absent import dense_peak, emulate_run, estimate_run, estimate_twin
from torchtwin.scoring.code import source_files
from torchtwin.scoring.journal import Journal
from torchtwin.scoring.real import run_for_real
from torchtwin.scoring.runs import OnGpu, Outcome, Run, script_of
from torchtwin.scoring.suite import Strategy, Suite
from torchtwin.twin import Twin

DEFAULT_LINKS = "dgx-h100"


@dataclass
class Runner:
    suite: Suite
    cluster: Cluster | None
    targets: Mapping[str, Gpu]
    common: Script
    """How every run is started, apart from its command."""
    outcomes: dict[Run, Outcome] = field(default_factory=dict)
    failures: dict[Run, str] = field(default_factory=dict)
    warnings: list[Notice] = field(default_factory=list)

    def do(self, runs: Mapping[Run, Strategy], *, fresh: bool) -> None:
        suite, journal, recalled, kept = self.suite, Journal(self.suite.path), 0, True
        if fresh:
            journal.clear()
        settings = suite.gate_steps, suite.steps, suite.step_on, self.cluster, self.targets
        for done, (run, strategy) in enumerate(runs.items()):
            entry = journal.entry(run, settings, self._files_of(run, strategy))
            if outcome := journal.recall(entry):
                self.outcomes[run], recalled = outcome, recalled + 1
                continue
            try:
                with progress.stage("running the strategies", done, len(runs)):
                    self.outcomes[run] = self._perform(run)
            except TorchtwinError as error:
                self.failures[run] = str(error)
            else:
                kept &= journal.keep(entry, self.outcomes[run])
        if recalled:
            self.warnings.append(
                Notice(
                    "resumed",
                    f"{recalled} of the {len(runs)} runs come from an earlier compare that stopped or had failures. "
                    "--fresh does them again.",
                )
            )
        # After a failure, the user mends that strategy and need not wait for the others again.
        if not self.failures:
            journal.clear()
        elif not kept:
            self.warnings.append(
                Notice(
                    "no-cache", f"{journal.folder} cannot be written, so the next compare will start afresh."
                )
            )

    def _files_of(self, run: Run, strategy: Strategy) -> list[Path]:
        folder = self.suite.path.parent
        named = [folder / word.rpartition("=")[2] for word in run.words]
        return [*strategy.sources, *source_files(run.words, folder), *named]

    def _perform(self, run: Run) -> Outcome:
        script = script_of(run.words, self.common)
        if run.kind == "measured":
            outcome, twin = run_for_real(script, run, self.suite)
        else:
            assert self.cluster is not None
            perform = estimate_run if run.kind == "estimated" else emulate_run
            outcome, twin = perform(script, run, self.suite, self.cluster)
        if twin and outcome.work:
            if run.kind == "measured" and (board := catalog.board_called(twin.environment.device_name)):
                outcome.peak_flops = dense_peak(twin, outcome.work, catalog.gpu(board))
            outcome.targets = {name: self._on(name, twin, outcome) for name in self.targets}
        return outcome

    def _on(self, target: str, twin: Twin, outcome: Outcome) -> OnGpu:
        try:
            estimate = estimate_twin(twin, self.cluster or load_cluster(DEFAULT_LINKS), self.targets[target])
        except TorchtwinError as error:
            outcome.notes.append(
                Notice("unsupported-target", f"it counts as unsupported on {target}: {error}")
            )
            return OnGpu(None, None)
        if estimate.step_ms is None:
            outcome.notes += [each for each in estimate.warnings if each.code == "unmodelled-work"]
        return OnGpu(estimate.step_ms, estimate.fits)
