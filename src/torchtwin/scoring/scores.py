"""From the outcomes of a suite's runs to the figures of each cell."""

import shlex
from collections.abc import Mapping
from statistics import median

from torchtwin.errors import Notice
from torchtwin.results.compare import Gate, OnTarget, Score
from torchtwin.scoring import formulas, gate
from torchtwin.scoring.cells import Cell, Check, RunPlan
from torchtwin.scoring.runs import Outcome, Run
from torchtwin.twin import Floats

_SURPRISING_WORK = 1.5
_MS_AN_HOUR = 3.6e6


class Scorer:
    def __init__(
        self, run_plan: RunPlan, outcomes: Mapping[Run, Outcome], failures: Mapping[Run, str]
    ) -> None:
        self._agenda, self._outcomes, self._failures = run_plan, outcomes, failures
        self.notes: dict[Notice, list[Score]] = {}
        """Each with the cells that it is about."""

    def scores(self) -> list[Score]:
        scores = {cell: self._own_figures(cell) for cell in self._agenda.cells}
        for cell, score in scores.items():
            baseline = self._agenda.baseline_of(cell)
            if score.step_ms and scores[baseline].step_ms:
                self._add_scaling(cell, score, baseline, scores[baseline])
                self._add_utilization(cell, score, baseline)
            elif score.step_ms:
                self._note(
                    score, Notice("baseline-failed", "there is no speedup, since the baseline failed.")
                )
            self._add_portability(cell, score, scores)
        return list(scores.values())

    def _note(self, score: Score, note: Notice) -> None:
        self.notes.setdefault(note, []).append(score)

    def _first(self, cell: Cell) -> Outcome | None:
        return self._outcomes.get(cell.runs[0]) if cell.runs else None

    def _launches(self, cell: Cell) -> list[list[float]]:
        return [self._outcomes[run].step_ms for run in cell.runs if run in self._outcomes]

    def _resampled(self, cell: Cell) -> Floats | None:
        return formulas.resampled_medians(self._launches(cell), self._agenda.cells.index(cell))

    def _own_figures(self, cell: Cell) -> Score:
        verdict = self._gate(cell)
        score = Score(
            name=cell.strategy.name,
            ranks=cell.ranks,
            provenance=cell.kind,
            scaling=cell.scaling,
            command=shlex.join(cell.words),
            equivalent=verdict.equivalent,
            gate=verdict,
            batch=cell.batch,
            traits=cell.strategy.traits,
            error=next((self._failures[run] for run in cell.runs if run in self._failures), None),
        )
        machine = self._agenda.machine
        if not cell.runs:
            lack = (
                f"this machine cannot run {cell.ranks} ranks"
                if cell.kind == "measured"
                else "it needs a cluster"
            )
            score.error = f'{lack}. Add a line such as cluster = "dgx-h100" at the top of the suite.'
        if score.error or (outcome := self._first(cell)) is None:
            score.equivalent = False if verdict.equivalent is False else None
            return score
        if cell.kind == "measured" and cell.ranks > machine.devices:
            self._note(
                score,
                Notice(
                    "shared-cores",
                    f"the ranks shared {machine.devices} cores, so times are too long. Name a cluster.",
                ),
            )
        for note in dict.fromkeys(note for run in cell.runs for note in self._outcomes[run].notes):
            self._note(score, note)
        times = [time for launch in self._launches(cell) for time in launch]
        score.step_ms, score.timed_steps = median(times), 0 if cell.kind == "estimated" else len(times)
        if (resampled := self._resampled(cell)) is not None:
            score.step_interval_ms = formulas.interval(resampled)
        score.step_band_ms = outcome.step_band_ms
        score.device, score.fits, score.energy_j = outcome.device, outcome.fits, outcome.energy_j
        score.exposed_communication_share, score.load_balance = outcome.exposed_share, outcome.load_balance
        if work := outcome.work:
            score.flops = round(work.flops) if work.is_counted else None
            score.peak_memory_bytes = work.peak_memory_bytes
            score.sent_bytes, score.pipeline_bubble_share = work.sent_bytes, work.pipeline_bubble_share
        price = self._agenda.suite.settings[cell.kind].price_per_hour
        if (price := outcome.price_per_hour if price is None else price) is not None:
            score.cost_per_step = price * cell.ranks * score.step_ms / _MS_AN_HOUR
        if cell.batch:
            score.samples_per_s = cell.batch / score.step_ms * 1000
            score.energy_per_sample_j = score.energy_j and score.energy_j / cell.batch
            score.cost_per_sample = score.cost_per_step and score.cost_per_step / cell.batch
        return score

    def _add_scaling(self, cell: Cell, score: Score, baseline: Cell, baseline_score: Score) -> None:
        assert score.step_ms and baseline_score.step_ms
        ranks = cell.ranks / baseline.ranks
        batches = ranks if cell.scaling == "weak" else 1.0
        score.speedup = formulas.speedup(baseline_score.step_ms, score.step_ms, batches)
        score.efficiency = score.speedup / ranks
        if cell.scaling == "strong" and ranks > 1:
            score.serial_fraction = formulas.serial_fraction(score.speedup, ranks)
        own, theirs = self._resampled(cell), self._resampled(baseline)
        if cell is not baseline and own is not None and theirs is not None:
            low, high = score.speedup_interval = formulas.interval(theirs / own * batches)
            score.efficiency_interval = low / ranks, high / ranks

    def _add_utilization(self, cell: Cell, score: Score, baseline: Cell) -> None:
        own, theirs = self._first(cell), self._first(baseline)
        if not (own and own.work and theirs and theirs.work and theirs.work.flops and score.step_ms):
            return
        if not (own.work.is_counted and theirs.work.is_counted):
            text = "FLOP utilisation is unknown: the FLOPs of some operators cannot be counted."
            self._note(score, Notice("uncounted-flops", text))
            return
        batches = cell.ranks / baseline.ranks if cell.scaling == "weak" else 1.0
        useful = (theirs.work.flops - theirs.work.recomputed_flops) * batches
        excess = (own.work.flops - own.work.recomputed_flops) / useful
        if not 1 / _SURPRISING_WORK < excess < _SURPRISING_WORK:
            hint = 'If each rank keeps its batch, set scaling = "weak".' if cell.scaling == "strong" else ""
            self._note(
                score,
                Notice(
                    "other-arithmetic",
                    f"it does {excess:.2g} times the baseline's arithmetic for its batch. {hint}".strip(),
                ),
            )
        if peak := self._agenda.suite.settings[cell.kind].peak_flops or own.peak_flops:
            score.model_flop_utilization, score.hardware_flop_utilization = (
                formulas.flop_utilization(done, score.step_ms, cell.ranks, peak)
                for done in (useful, own.work.flops)
            )
        else:
            self._note(
                score,
                Notice(
                    "no-peak-flops", "FLOP utilisation is unknown: give the device's peak_flops in the suite."
                ),
            )

    def _add_portability(self, cell: Cell, score: Score, scores: Mapping[Cell, Score]) -> None:
        if score.error or not (outcome := self._first(cell)) or not outcome.targets:
            return
        if any(own.fits and own.step_ms is None for own in outcome.targets.values()):
            return  # Its time there is unknown, which is not the same as unsupported.
        rivals = [
            found.targets
            for other in scores
            if (other.kind, other.scaling, other.ranks) == (cell.kind, cell.scaling, cell.ranks)
            and (other is cell or scores[other].equivalent is not False)
            and (found := self._first(other))
        ]
        for name, own in outcome.targets.items():
            times = [
                each.step_ms for rival in rivals if (each := rival.get(name)) and each.fits and each.step_ms
            ]
            efficiency = min(times) / own.step_ms if own.fits and own.step_ms else 0.0
            score.targets.append(
                OnTarget(target=name, step_ms=own.step_ms, fits=own.fits, efficiency=efficiency)
            )
        means = formulas.portability([target.efficiency for target in score.targets])
        score.portability, score.portability_arithmetic = means

    def _gate(self, cell: Cell) -> Gate:
        """The cell's own check, or else the least favourable of its strategy's."""
        strategy, run_plan = cell.strategy, self._agenda
        if strategy is run_plan.suite.baseline and cell.ranks == run_plan.baseline_ranks:
            return Gate(equivalent=True, reason="it is the baseline")
        own = [check for check in run_plan.checks[strategy] if check.strategy in cell.runs]
        gates = [self._checked(check) for check in own or run_plan.checks[strategy]]
        if gates:
            return min(gates, key=lambda each: (False, True, None).index(each.equivalent))
        if strategy.scalings == ("weak",):
            remedy = "Under weak scaling that needs {batch} in the commands, and a real run."
        else:
            remedy = "Set gate_ranks to a count that this machine can run."
        return Gate(equivalent=None, reason=f"no real run of it has the baseline's global batch. {remedy}")

    def _checked(self, check: Check) -> Gate:
        theirs, own = map(self._outcomes.get, check)
        if not (own and own.curve):
            reason = f"its run at {check.strategy.ranks} ranks failed: {self._failures.get(check.strategy)}"
            return Gate(equivalent=None, reason=reason)
        if not (theirs and theirs.curve):
            return Gate(equivalent=None, reason="the baseline's run failed")
        verdict = gate.check(theirs.curve, own.curve, self._agenda.suite.tolerance, check.strategy.ranks)
        dtypes = [each.work and each.work.dtype for each in (own, theirs)]
        if all(dtypes) and dtypes[0] != dtypes[1]:
            verdict.equivalent = False
            verdict.reason = f"it computes in {dtypes[0]}, and the baseline in {dtypes[1]}"
        return verdict
