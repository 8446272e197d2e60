"""Numbers and quantities as people spell them. A spelling that could mean two things is an error, never a guess."""

import re
import unicodedata
from collections.abc import Callable
from numbers import Real

from torchtwin.errors import TorchtwinError
from torchtwin.files.text import shown


class UnitError(TorchtwinError):
    """The message starts with the value, so that a caller can put its file and key in front."""


MOST_TOKENS = 10**18
MOST_RANKS = 2**20

_QUANTITY = re.compile(r"([+-]?(?:\d[\d,_]*\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(.*)", re.IGNORECASE | re.DOTALL)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([, ]\d{3})+")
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
        60.0: "min minute",
        3600.0: "h hr hour",
    }.items()
    for word in spellings.split()
    for spelling in ([word] if word.endswith("s") or len(word) == 1 else [word, f"{word}s"])
}
_HERTZ = {"hz": 1.0, "khz": 1e3, "mhz": 1e6, "ghz": 1e9}
_WATTS = {"w": 1.0, "watt": 1.0, "watts": 1.0, "kw": 1e3, "kilowatt": 1e3, "kilowatts": 1e3}
_PERCENT = {"%": 1.0, "percent": 1.0}
_TIMES = {"x": 1.0, "×": 1.0}
_LARGEST = 1e24
_LONGEST_SPELLING = 100


def parse_number(value: object, unit: str = "") -> float:
    """Zero or more, and finite.

    With a `unit` (of time, frequency or power, or "%" or "x"), the answer is in it. A bare number is taken to
    be so already, and one with a unit of that kind is converted: "1.4 GHz" is 1400 in "MHz".
    """
    kind = next((kind for kind in (_SECONDS, _HERTZ, _WATTS, _PERCENT, _TIMES) if unit.lower() in kind), {})
    factors = {"": 1.0} | {name: factor / kind[unit.lower()] for name, factor in kind.items()}
    what = f"a number of {unit}" if unit not in ("", "x") else "a number of 0 or more"
    return _parse(value, lambda given: factors.get(given.lower()), what, f"2.5 {unit}".strip())


def parse_count(value: object, least: int = 1, most: int = 2**40) -> int:
    """A whole number, such as "4096", "4,096" or "1e6"."""
    if type(value) is int and least <= value <= most:
        return value
    text = unicodedata.normalize("NFKC", value).strip() if isinstance(value, str) else ""
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise UnitError(f"{shown(value)} has a point. Write a whole number, with nothing for thousands.")
    try:
        amount = parse_number(re.sub("[, ]", "", text) if _GROUPED.fullmatch(text) else value)
    except UnitError:
        amount = -1.0
    if amount > most:
        raise UnitError(f"{shown(value)} is above the limit of {most:,}.")
    if amount < least or not amount.is_integer():
        raise UnitError(f"{shown(value)} is not a whole number of {least} or more.")
    return int(amount)


def parse_tokens(value: object) -> int:
    """A count that may end in K, M, B or T, such as "15T"."""
    found = (
        re.fullmatch(r"(.*[\d\s])([kmbt])(\s*tokens)?", value.strip().lower())
        if isinstance(value, str)
        else None
    )
    if not found:
        return parse_count(value, most=MOST_TOKENS)
    return parse_count(
        round(parse_number(found[1].strip()) * 1000 ** ("kmbt".index(found[2]) + 1)), most=MOST_TOKENS
    )


def parse_ranks(value: object) -> int:
    return parse_count(value, most=MOST_RANKS)


def parse_price(value: object) -> float:
    """In any one currency, with or without its sign."""
    return parse_number(value.strip(" $€£¥") if isinstance(value, str) else value)


def parse_share(value: object) -> float:
    """From "0.6" or "60%"."""
    is_percent = isinstance(value, str) and value.rstrip().endswith("%")
    return parse_number(value, "%") / 100 if is_percent else parse_number(value)


def parse_rate(value: object) -> float:
    """Requests a second, from "40", "40 rps", "40 req/s" or "600/min"."""

    def factor(unit: str) -> float | None:
        per = re.fullmatch(
            r"(?:req\w* ?)?(?:/ ?|per )(\w+)",
            {"": "/s", "rps": "/s", "qps": "/s", "rpm": "/min"}.get(unit.lower(), unit.lower()),
        )
        return 1 / _SECONDS[per[1]] if per and per[1] in _SECONDS else None

    return _parse(value, factor, "a rate of requests", '"40" or "600/min"')


def parse_bytes(value: object, *, bare: bool = False) -> int:
    """Bytes, from "80 GB" (powers of 1000) or "80 GiB" (of 1024).

    With `bare`, a plain number is bytes, and "8M" is 8 MiB as it is to nccl-tests.
    """

    def factor(unit: str) -> float | None:
        if bare and unit.lower() in _POWERS:
            return float(1024 ** _POWERS[unit.lower()])
        if (match := _DATA.fullmatch(unit)) and match[3] == "b":
            if unit.islower():  # its writer did not mind case, and nobody gives a size in bits
                return _data_factor(unit.upper())
            raise UnitError(f'{shown(value)} could be bits or bytes. Write "{unit[:-1]}B" for bytes.')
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
        if rate and (unit.islower() or unit.isupper()) and data[3].lower() == "b":
            prefix = (data[1] or "")[:1].upper() + ("i" if data[2] else "")
            raise UnitError(f'{shown(value)} could be bits or bytes. Write "{prefix}bit/s" or "{prefix}B/s".')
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


def split_list(text: str) -> list[str]:
    """Items between commas or semicolons. "1,024" could be one number or two, and so is refused."""
    if re.search(r"\d,0\d\d(?!\d)", text):
        raise UnitError(f"{shown(text)} has a comma within a number. Write nothing for thousands.")
    return [item.strip() for item in re.split("[,;]", text.strip(",; "))]


def within(parse: Callable[[object], float], least: str, most: str) -> Callable[[object], float]:
    """A parser that also refuses what is absurd. The limits are spelled as it reads them."""

    def bounded(value: object) -> float:
        if not parse(least) <= (quantity := parse(value)) <= parse(most):
            raise UnitError(
                f"{shown(value)} is not between {least} and {most}. Check the figure and its unit."
            )
        return quantity

    return bounded


def spell_bandwidth(bytes_per_s: float) -> str:
    """In a form that `parse_bandwidth` reads back to four digits."""
    return f"{bytes_per_s / 1e9:.4g} GB/s" if bytes_per_s >= 1e9 else f"{bytes_per_s / 1e6:.4g} MB/s"


def spell_seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.4g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.4g} us"


def _parse(value: object, factor_of: Callable[[str], float | None], what: str, examples: str) -> float:
    text = value if isinstance(value, str) else shown(value)
    if isinstance(value, Real) and not isinstance(value, int):
        text = str(value)  # NumPy's numbers show their type otherwise
    # Normalising would turn 10³ into 103.
    raised = any(unicodedata.category(character) == "No" for character in text[:_LONGEST_SPELLING])
    match = _QUANTITY.fullmatch(" ".join(unicodedata.normalize("NFKC", text[:_LONGEST_SPELLING]).split()))
    if not match or raised or len(text) > _LONGEST_SPELLING:
        raise UnitError(f"{shown(value)} is not {what}. Write it like {examples}.")
    digits, unit = match.groups()
    if "," in digits and (not _THOUSANDS.fullmatch(digits) or re.fullmatch(r"[^,.]+,\d{3}", digits)):
        raise UnitError(f"{shown(value)} has a comma. Use a point for decimals, and nothing for thousands.")
    factor = factor_of(unit)
    if factor is None:
        fault = f"has the unit {shown(unit)}, which is not that of {what}" if unit else "has no unit"
        raise UnitError(f"{shown(value)} {fault}. Write it like {examples}.")
    quantity = float(digits.replace(",", "").replace("_", "")) * factor
    if not 0 <= quantity < _LARGEST:
        raise UnitError(f"{shown(value)} is {'negative' if quantity < 0 else 'too large'}.")
    return abs(quantity)  # "-0" is zero


def _data_factor(unit: str) -> float | None:
    match = _DATA.fullmatch(unit)
    if not match:
        return None
    prefix, binary, base = match.groups()
    scale = (1024.0 if binary else 1000.0) ** _POWERS[(prefix or "")[:1].lower()]
    return scale / 8 if base == "b" or base.lower().startswith("bit") else scale
