"""timm's published step times against estimates from fake captures, on cases that were left out of the fit.

TORCHTWIN_DATA=... python -m benchmarks.vision --keep FOLDER [--models N] [--rows]

Models are drawn at random from every family. The families are dealt into folds, and each is scored with the constants
that the other folds gave. Then each GPU is scored with those that the other two gave. It needs timm.
"""

import argparse
import os
import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.estimation.fitting.corpus import Corpus
from benchmarks.estimation.fitting.networks import fit_networks, read_networks
from benchmarks.estimation.fitting.timm_runs import BOARDS, captured_runs
from torchtwin.estimator import price
from torchtwin.estimator.power import settle
from torchtwin.hardware.gpus import catalog

_FOLDS = 5


def fold_of(run):
    return zlib.crc32(run.job.family.encode()) % _FOLDS


class LeftOut(NamedTuple):
    by_fold: list
    by_board: dict

    @classmethod
    def read(cls, data, keep, models=1):
        base = Corpus.read(data).fit()
        return cls.of(read_networks(captured_runs(data, keep, models), base), base)

    @classmethod
    def of(cls, networks, base):
        def fit(keeps):
            return fit_networks([each for each in networks if keeps(each.run)], base)

        return cls(
            [fit(lambda run, fold=fold: fold_of(run) != fold) for fold in range(_FOLDS)],
            {board: fit(lambda run, board=board: run.board != board) for board in BOARDS.values()},
        )

    def without_family(self, run):
        return catalog.gpu(run.board, self.by_fold[fold_of(run)])

    def without_gpu(self, run):
        return catalog.gpu(run.board, self.by_board[run.board])


def print_table(scores):
    """`scores` has each run, with its error when its family is left out and when its GPU is."""
    kinds = defaultdict(list)
    for run, *errors in sorted(scores, key=lambda score: score[0].kind[1:]):
        for kind in (" ".join(run.kind[1:]), run.kind[0]), (f"all {run.kind[2]}", "all"):
            kinds[kind].append(errors)
    print(
        "| Runs | GPU | Cases | Family left out | Median | Bias | GPU left out |\n|---|---|--:|--:|--:|--:|--:|"
    )
    for kind, errors in sorted(kinds.items(), key=lambda item: item[0][1] == "all"):
        family, gpu = 100 * np.array(errors).T
        figures = f"{abs(family).mean():.1f}% | {np.median(abs(family)):.1f}% | {family.mean():+.1f}%"
        print(f"| {' | '.join(kind)} | {len(errors)} | {figures} | {abs(gpu).mean():.1f}% |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", required=True, help="where the twins are kept")
    parser.add_argument("--models", type=int, default=1, metavar="N", help="of each family")
    parser.add_argument("--rows", action="store_true", help="print every run")
    options = parser.parse_args()
    source = Path(os.environ["TORCHTWIN_DATA"]), options.keep, options.models
    fits, scores = LeftOut.read(*source), []
    for run, twin in captured_runs(*source):
        gpus = fits.without_family(run), fits.without_gpu(run)
        priced = price(twin, gpus[0])
        scores.append(
            (run, *(settle(replace(priced, gpu=gpu)).step_us / 1000 / run.step_ms - 1 for gpu in gpus))
        )
        if options.rows:
            print(run.job.model, *run.kind, f"{run.step_ms} ms {scores[-1][1]:+.1%}")
    print_table(scores)


if __name__ == "__main__":
    main()
