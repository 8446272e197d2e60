import pytest

from torchtwin.hardware import units


@pytest.mark.parametrize(
    ("spellings", "bytes_per_s"),
    [
        ("100 GB/s|100GB/s|100 GBps|100 gigabytes per second| 1e2 GB / sec|100\u00a0GByte/s|0.1 TB/s", 100e9),
        ("100 Gbit/s|100 Gb/s|100Gbps|100 gbit/s|100 GBIT/S|100gbit|100,000.0 Mbit/s", 12.5e9),
        ("1 GiB/s|1024 MiB/s|8 Gibit/s", 2**30),
    ],
)
def test_bandwidth_spellings(spellings, bytes_per_s):
    for spelling in spellings.split("|"):
        assert units.parse_bandwidth(spelling) == pytest.approx(bytes_per_s), spelling


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("100 gb/s", "bits or bytes"),
        ("100 gbps", "bits or bytes"),
        ("100 GBPS", "bits or bytes"),
        ("100", "no unit"),
        (100, "no unit"),
        ("100 GB", "not that of a bandwidth"),
        ("100G", "not that of a bandwidth"),
        ("12,5 GB/s", "comma"),
        ("1,250 GB/s", "comma"),
        ("-1 GB/s", "negative"),
        ("1e999 GB/s", "too large"),
        ("fast", "not a bandwidth"),
    ],
)
def test_doubtful_bandwidths_are_refused(value, cause):
    with pytest.raises(units.UnitError, match=cause):
        units.parse_bandwidth(value)


def test_other_quantities():
    for spelling in ("5 us", "5µs", "5 μs", "5 microseconds", "0.005 ms", "5000 NS"):
        assert units.parse_seconds(spelling) == pytest.approx(5e-6)
    assert units.parse_bytes("80 GB") == 80 * 10**9
    assert units.parse_bytes("64MiB") == units.parse_bytes("64M", bare=True) == 64 * 2**20
    assert units.parse_bytes(1024, bare=True) == 1024
    assert units.parse_hertz("1.41 GHz") == pytest.approx(units.parse_hertz("1410 mhz"))
    assert units.parse_watts("0.4 kW") == 400
    assert units.parse_flops("312 TFLOPS") == units.parse_flops("312 TFLOP/s") == 312e12
    with pytest.raises(units.UnitError, match="bits or bytes"):
        units.parse_bytes("80 Gb")
