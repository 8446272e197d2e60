"""Quantities as people spell them. A spelling that could mean two things is an error, never a guess."""

import math
import re
import unicodedata
from collections.abc import Callable

from torchtwin.errors import TorchtwinError


class UnitError(TorchtwinError):
    """The message starts with the value, so that a caller can put its file and key in front."""


_QUANTITY = re.compile(r"([+-]?(?:\d[\d,_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(.*)", re.IGNORECASE | re.DOTALL)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_DATA = re.compile(r"(?:(k|m|g|t|p|kilo|mega|giga|tera|peta)(i)?)?[ -]?(b|bits?|bytes?)", re.IGNORECASE)
_PER_SECOND = re.compile(r"(.+?)(?: ?/ ?| per |p)(?:s|sec|second)", re.IGNORECASE)
_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}

_SECONDS = {
    spelling: factor
    for factor, spellings in {
        1e-9: "ns nsec nanosecond",
        1e-6: "us usec μs μsec microsecond",
        1e-3: "ms msec millisecond",
        1.0: "s sec second",
    }.items()
    for word in spellings.split()
    for spelling in ([word] if word.endswith("s") else [word, f"{word}s"])
}
_HERTZ = {"hz": 1.0, "khz": 1e3, "mhz": 1e6, "ghz": 1e9}
_WATTS = {"w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3, "kilowatt": 1e3, "kilowatts": 1e3}


def parse_bytes(value: object, *, bare: bool = False) -> int:
    """Bytes, from "80 GB" (powers of 1000) or "80 GiB" (of 1024).

    With `bare`, a plain number is bytes, and "8M" is 8 MiB as it is to nccl-tests.
    """

    def factor(unit: str) -> float | None:
        if bare and unit.lower() in _POWERS:
            return float(1024 ** _POWERS[unit.lower()])
        if (match := _DATA.fullmatch(unit)) and match[3] == "b":
            raise UnitError(
                f'{_shown(value)} could be bits or bytes. Write "{unit[:-1].upper()}B" for bytes.'
            )
        return _data_factor(unit)

    return round(_parse(value, factor, "a size", '"80 GB" or "64 MiB"'))


def parse_bandwidth(value: object) -> float:
    """Bytes a second, from "300 GB/s", "100 Gbit/s", "100 Gb/s" or "100 Gbps"."""

    def factor(unit: str) -> float | None:
        rate = _PER_SECOND.fullmatch(unit)
        data = _DATA.fullmatch(rate[1] if rate else unit)
        if not data:
            return None
        # The case of a lone "b" means something only if the writer minded case at all.
        careless = (unit.islower() and data[3] == "b") or (unit.isupper() and unit.endswith("BPS"))
        if careless and len(data[0]) > 1:
            prefix = data[0][0].upper() + ("i" if data[2] else "")
            raise UnitError(
                f'{_shown(value)} could be bits or bytes. Write "{prefix}bit/s" or "{prefix}B/s".'
            )
        return _data_factor(data[0]) if rate or data[3].lower() == "bit" else None

    return _parse(value, factor, "a bandwidth", '"300 GB/s" or "100 Gbit/s"')


def parse_seconds(value: object) -> float:
    return _parse(value, lambda unit: _SECONDS.get(unit.lower()), "a time", '"5 us" or "0.1 ms"')


def parse_hertz(value: object) -> float:
    return _parse(value, lambda unit: _HERTZ.get(unit.lower()), "a frequency", '"1410 MHz" or "1.41 GHz"')


def parse_watts(value: object) -> float:
    return _parse(value, lambda unit: _WATTS.get(unit.lower()), "a power", '"400 W"')


def parse_flops(value: object) -> float:
    """Operations a second, from "312 TFLOP/s", "312 TFLOPS" or "624 TOPS"."""

    def factor(unit: str) -> float | None:
        match = re.fullmatch(r"([kmgtp]?)(?:fl)?op(?:s|s? ?/ ?s)", unit.lower())
        return 1000.0 ** _POWERS[match[1]] if match else None

    return _parse(value, factor, "a rate of arithmetic", '"312 TFLOP/s"')


def spell_bandwidth(bytes_per_s: float) -> str:
    """In a form that `parse_bandwidth` reads back to four digits."""
    return f"{bytes_per_s / 1e9:.4g} GB/s" if bytes_per_s >= 1e9 else f"{bytes_per_s / 1e6:.4g} MB/s"


def spell_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.4g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.4g} us"


def _parse(value: object, factor_of: Callable[[str], float | None], what: str, examples: str) -> float:
    text = " ".join(unicodedata.normalize("NFKC", str(value)).split())
    match = _QUANTITY.fullmatch(text)
    if not match or isinstance(value, bool):
        raise UnitError(f"{_shown(value)} is not {what}. Write a number and its unit, such as {examples}.")
    digits, unit = match.groups()
    if "," in digits and (not _THOUSANDS.fullmatch(digits) or re.fullmatch(r"[^,.]+,\d{3}", digits)):
        raise UnitError(f"{_shown(value)} has a comma. Use a point for decimals, and nothing for thousands.")
    factor = factor_of(unit)
    if factor is None:
        fault = f"has the unit {_shown(unit)}, which is not that of {what}" if unit else "has no unit"
        raise UnitError(f"{_shown(value)} {fault}. Write it like {examples}.")
    quantity = float(digits.replace(",", "").replace("_", "")) * factor
    if quantity < 0 or not math.isfinite(quantity):
        raise UnitError(f"{_shown(value)} is {'negative' if quantity < 0 else 'too large'}.")
    return quantity


def _data_factor(unit: str) -> float | None:
    match = _DATA.fullmatch(unit)
    if not match:
        return None
    prefix, binary, base = match.groups()
    scale = (1024.0 if binary else 1000.0) ** _POWERS[(prefix or "")[:1].lower()]
    return scale / 8 if base == "b" or base.lower().startswith("bit") else scale


def _shown(value: object) -> str:
    text = str(value)
    text = text if len(text) <= 40 else f"{text[:39]}…"
    return f'"{text}"' if isinstance(value, str) else text
