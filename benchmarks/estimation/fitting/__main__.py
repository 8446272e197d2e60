"""Refit every shipped constant and error band: `python -m benchmarks.estimation.fitting DATA_FOLDER`.

It reads EnergAIzer's passes and voltage curves, the kernel tables of aiconfigurator, NeuSight and Vidur, and the
profiler traces named in traces.py. Last it reads
timm's runs, which needs timm. It reads neither the H100's traces, NeuSight's whole runs, nor Zeus's sweep.

The A10's and the A100 PCIe 40 GB's error bands are those with a model family left out. The MI300X's is the error
on each trace when fitted on the others. That of another fitted board is the error on kernels over 100 µs that the
fit did not sample, which is usually more than that of a whole step. "Same chip" takes the worse of H100 from H200
and GB200 from B200. "Spec sheet" takes the worse of a whole GPU left out and the B200 from older chips.
"""

import sys
from argparse import ArgumentParser
from pathlib import Path

import msgspec

from benchmarks.estimation.fitting.corpus import Corpus
from benchmarks.estimation.fitting.networks import fit_networks, read_networks
from benchmarks.estimation.fitting.timm_runs import captured_runs
from benchmarks.estimation.fitting.validation import Validation
from torchtwin.errors import TorchtwinError
from torchtwin.files import atomic_file
from torchtwin.hardware.gpus.catalog import FITTED_PATH


def main() -> None:
    parser = ArgumentParser(
        prog="python -m benchmarks.estimation.fitting", description="Refit the built-in targets."
    )
    parser.add_argument("data", type=Path, help="the folder of public traces and measurements")
    parser.add_argument(
        "-o", "--output", type=Path, default=FITTED_PATH, help="default: the package's own file"
    )
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep timm's twins there, and use them again"
    )
    options = parser.parse_args()
    try:
        corpus = Corpus.read(options.data)
        fitted = Validation(options.data, corpus, corpus.fit()).with_error_bands()
        fitted = fit_networks(read_networks(captured_runs(options.data, options.keep), fitted), fitted)
        with atomic_file(options.output, force=True) as stream:
            stream.write(msgspec.json.format(msgspec.json.encode(fitted), indent=1) + b"\n")
    except TorchtwinError as error:
        parser.exit(2, f"error: {error}\n")
    sys.stdout.write(f"Fitted {len(fitted.tunings)} chips, and wrote {options.output}.\n")


if __name__ == "__main__":
    main()
