"""Figures and names, spelled the same way in every report."""

import re
from collections.abc import Callable, Iterator
from itertools import groupby

UNKNOWN = "unknown"

_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)
_COMMAND_LINE = 100
_CODE = re.compile(
    r"`([^`\n]+)`|(?<![\w./-])(--[a-z]+(?:-[a-z]+)*|torch(?:\.\w+)+|[a-z_]+=(?:True|False)|\.?[a-z_]+\(\))"
)


def printable(text: str) -> str:
    """Text from a user's file, with nothing left in it that a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    """The same, for where a line break would pass for another row."""
    return printable(text).replace("\n", "\\n")


def shortened(text: str, longest: int = 600) -> str:
    """A name may be long enough to bury all else. JSON has it whole."""
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def duration(ms: float | None) -> str:
    if ms is None:
        return UNKNOWN
    if abs(ms) >= 1000:
        return f"{_three_digits(ms / 1000)} s"
    return f"{_three_digits(ms)} ms" if abs(ms) >= 1 else f"{_three_digits(round(ms * 1000, 6) or 0)} µs"


def ranged(value: float | None, least: float, most: float | None, spell: Callable[[float], str]) -> str:
    """A figure, or else its bounds."""
    if value is not None:
        return spell(value)
    if most is not None:
        return f"{spell(least)} to {spell(most)}"
    return f"at least {spell(least)}" if least else UNKNOWN


def band(low: float | None, high: float | None, spell: Callable[[float], str]) -> str | None:
    if low is None or high is None:
        return None
    (first, _, unit), last = spell(low).partition(" "), spell(high)
    return f"{first if last.endswith(f' {unit}') else spell(low)} to {last}"


def with_band(text: str, low: float | None, high: float | None, spell: Callable[[float], str]) -> str:
    return f"{text} (80% band: {ends})" if (ends := band(low, high, spell)) else text


def code_spans(sentence: str) -> Iterator[tuple[str, bool]]:
    """Its pieces, and whether each is code: what stands between backticks, a flag, or plain Python."""
    for at, piece in enumerate(_CODE.split(sentence)):
        if piece:
            yield piece, at % 3 > 0


def size(nbytes: float | None) -> str:
    return _scaled(nbytes, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def flops(count: float | None) -> str:
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"))


def watts(power_w: float | None) -> str:
    return UNKNOWN if power_w is None else f"{power_w:.0f} W"


def joules(energy_j: float | None) -> str:
    if energy_j is None:
        return UNKNOWN
    if abs(energy_j) >= 10_000:
        return f"{_three_digits(energy_j / 1000)} kJ"
    return f"{_three_digits(energy_j)} J" if abs(energy_j) >= 1 else f"{_three_digits(energy_j * 1000)} mJ"


def share(fraction: float | None) -> str:
    return UNKNOWN if fraction is None else f"{fraction:.1%}"


def signed_percent(percent: float | None) -> str:
    return UNKNOWN if percent is None else f"{percent:+z,.1f}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _scaled(value: float | None, base: int, units: tuple[str, ...]) -> str:
    if value is None:
        return UNKNOWN
    power = 0
    while abs(value) >= base and power + 1 < len(units):
        value, power = value / base, power + 1
    return f"{_three_digits(value) if power else round(value)} {units[power]}"


def _three_digits(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 99.95 or not value else 1 if abs(value) >= 9.995 else 2}f}"


def trust(basis: str, error_percent: float | None) -> str:
    return basis if error_percent is None else f"{basis}, {error_percent:.0f}% off"


def place(file: str | None, number: int | None) -> str:
    return "(line unknown)" if file is None else f"{file}:{number}"


def cost(money: float | None) -> str:
    return "no price" if money is None else f"{money:,.2f}" if money >= 1 else f"{money:.3g}"


def ranks_text(ranks: list[int]) -> str:
    """Such as "ranks 0–3, 8"."""
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    named = [f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(named[:3])}" + f", … ({len(ranks):,})" * (len(named) > 3)


def link_rate(gb_per_s: float) -> str:
    return f"{8 * gb_per_s:.4g} Gbit/s"


def joined(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))


def wrapped(command: str) -> str:
    """A command, broken at flags that stand outside quotes."""
    lines = [""]
    for words in re.split(r" (?=-(?:[^']*'[^']*')*[^']*$)", command) if "\n" not in command else [command]:
        lines += [""] * (len(lines[-1]) + len(words) > _COMMAND_LINE and bool(lines[-1]))
        lines[-1] += " " * bool(lines[-1]) + words
    return " \\\n    ".join(lines)
