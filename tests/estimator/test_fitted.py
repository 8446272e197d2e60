"""The shipped figures are the fit's, with nothing adjusted afterwards."""

import pytest
from msgspec.structs import asdict

from benchmarks.estimation.fitting.corpus import Corpus
from benchmarks.estimation.fitting.networks import OF_A_CHIP
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.tuning import OF_LIBRARIES


def test_the_fit_gives_the_shipped_file(data):
    fitted, shipped = Corpus.read(data).fit(), catalog.shipped()
    # The last stage needs timm, so what it gives is left aside.
    networks = {board for board, sources in shipped.time_sources.items() if sources == ["timm"]}
    assert fitted.time_sources == {
        board: each for board, each in shipped.time_sources.items() if board not in networks
    }
    assert fitted.power_sources == shipped.power_sources
    assert fitted.curves == shipped.curves
    assert fitted.tunings.keys() == shipped.tunings.keys()
    for chip, tuning in shipped.tunings.items():
        later = OF_LIBRARIES + OF_A_CHIP * any(catalog.boards()[board].chip == chip for board in networks)
        wanted = asdict(tuning) | {name: getattr(fitted.tunings[chip], name) for name in later}
        # Another build of SciPy may stop a little earlier or later.
        assert asdict(fitted.tunings[chip]) == pytest.approx(wanted, rel=0.01, abs=1e-3), chip
