"""The shipped figures are the fit's, with nothing adjusted afterwards."""

import pytest
from msgspec.structs import asdict

from benchmarks.estimation.fitting.corpus import Corpus
from torchtwin.hardware.gpus import catalog


def test_the_fit_gives_the_shipped_file(data):
    fitted, shipped = Corpus.read(data).fit(), catalog.shipped()
    assert (fitted.time_sources, fitted.power_sources) == (shipped.time_sources, shipped.power_sources)
    assert fitted.curves == shipped.curves
    assert fitted.tunings.keys() == shipped.tunings.keys()
    for chip, tuning in shipped.tunings.items():
        # Another build of SciPy may stop a little earlier or later.
        assert asdict(fitted.tunings[chip]) == pytest.approx(asdict(tuning), rel=0.01, abs=1e-3), chip
