import pytest

from torchtwin.files import units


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
        ("100 GB/S", "bits or bytes"),
        ("10³ GB/s", "not a bandwidth"),
        ("nan GB/s", "not a bandwidth"),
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
    assert units.parse_bytes("80 GB") == units.parse_bytes("80gb") == 80 * 10**9
    assert units.parse_bytes("64MiB") == units.parse_bytes("64M", bare=True) == 64 * 2**20
    assert units.parse_bytes(1024, bare=True) == 1024
    assert units.parse_hertz("1.41 GHz") == pytest.approx(units.parse_hertz("1410 mhz"))
    assert units.parse_watts("0.4 kW") == 400
    assert units.parse_flops("312 TFLOPS") == units.parse_flops("312 TFLOP/s") == 312e12
    with pytest.raises(units.UnitError, match="bits or bytes"):
        units.parse_bytes("80 Gb")


@pytest.mark.parametrize(
    ("value", "unit", "expected"),
    [
        ("1.41 GHz", "MHz", 1410),
        (1410, "MHz", 1410),
        ("0.3kW", "W", 300),
        ("2 min", "s", 120),
        ("1.2×", "x", 1.2),
    ],
)
def test_a_number_is_given_in_the_unit_asked_for(value, unit, expected):
    assert units.parse_number(value, unit) == pytest.approx(expected)


@pytest.mark.parametrize("value", ["nan", float("inf"), "-1", "12,5", "1e99", "5 W", "", True, [1], "0x10"])
def test_what_is_no_plain_amount_is_refused(value):
    with pytest.raises(units.UnitError):
        units.parse_number(value, "MHz")


def test_counts():
    assert {units.parse_count(value) for value in (4096, 4096.0, "4096", " 4,096", "4 096", "4_096")} == {
        4096
    }
    for value in ("4.096", "1.000", "4k", 0, 2.5, "40,96", 2**41, 16**5000):
        with pytest.raises(units.UnitError):
            units.parse_count(value)


def test_a_list_is_not_taken_for_a_number_with_commas():
    assert units.split_list("8, 64;512,") == ["8", "64", "512"]
    with pytest.raises(units.UnitError, match="comma within a number"):
        units.split_list("8,1,024")
