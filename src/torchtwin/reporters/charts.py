"""Charts of one quantity against another, laid out for SVG."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

_LEFT, _RIGHT, _TOP, _BOTTOM = 86, 26, 30, 42
_HEIGHT = 290
_NEEDLESS_ZEROS = re.compile(r"(\.\d*?[1-9])0+\b|\.0+\b")


@dataclass(frozen=True)
class Axis:
    title: str
    spell: Callable[[float], str] = "{:,g}".format
    scale: Literal["from zero", "from zero in bytes", "fitted", "log"] = "from zero"
    ticks: Sequence[float] = ()
    """By default, round numbers."""


class Point(NamedTuple):
    x: float
    y: float
    tip: str = ""
    label: str = ""
    radius: float = 4.5
    interval: tuple[float, float] | None = None


@dataclass(frozen=True)
class Series:
    name: str
    """In the legend, unless it is empty."""
    colour: str
    style: Literal["dots", "line", "line with dots", "area", "guide"]
    points: Sequence[Point]


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: Sequence[Series]
    """Later ones are drawn over earlier ones."""

    @property
    def legend(self) -> list[tuple[str, str]]:
        return list({each.name: each.colour for each in self.series if each.name}.items())


class Plot(NamedTuple):
    """A chart in pixels."""

    width: int
    height: int
    left: int
    right: int
    top: int
    bottom: int
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]


def plot(chart: Chart, width: int) -> Plot:
    kept = [[p for p in each.points if _fits(chart.x, p.x) and _fits(chart.y, p.y)] for each in chart.series]
    points = [point for each in kept for point in each]
    ends = [end for point in points for end in point.interval or () if _fits(chart.y, end)]
    is_filled = any(each.style == "area" for each in chart.series)
    right, bottom = width - _RIGHT, _HEIGHT - _BOTTOM
    x = _Scale(chart.x, [point.x for point in points], _LEFT, right, width // 100, tight=is_filled)
    y = _Scale(chart.y, [*(point.y for point in points), *ends], bottom, _TOP, 5)

    def placed(point: Point) -> Point:
        interval = point.interval and (y.at(point.interval[0]), y.at(point.interval[1]))
        return point._replace(x=x.at(point.x), y=y.at(point.y), interval=interval)

    series = [
        Series(each.name, each.colour, each.style, [placed(point) for point in own])
        for each, own in zip(chart.series, kept, strict=True)
        if own
    ]
    return Plot(width, _HEIGHT, _LEFT, right, _TOP, bottom, x.labels(), y.labels(), series)


def _fits(axis: Axis, value: float) -> bool:
    return math.isfinite(value) and (value > 0 or axis.scale != "log")


class _Scale:
    def __init__(
        self, axis: Axis, values: list[float], start: int, stop: int, count: int, *, tight: bool = False
    ) -> None:
        self._axis, self._start, self._stop = axis, start, stop
        low, high = min(values, default=1.0), max(values, default=1.0)
        if axis.scale == "log":
            self._ticks = list(axis.ticks) or _decades(low, high, count)
            low, high = math.log10(min(low, self._ticks[0])), math.log10(max(high, self._ticks[-1]))
            margin = max((high - low) * 0.04, 0.02) if axis.ticks or low == high else 0
            self._low, self._high = low - margin, high + margin
            return
        # Values that hardly differ must not be spread over the whole axis.
        margin = max((high - low) * 0.06, abs(high) * 0.03) or 1
        low = max(low - margin, min(low, 0)) if axis.scale == "fitted" else min(low, 0)
        self._low, self._high = low, high if tight and high > low else high + margin
        least = (self._high - low) / count
        step = (
            2.0 ** math.ceil(math.log2(least / 1.25))
            if axis.scale == "from zero in bytes"
            else _round_step(least)
        )
        ticks = [at * step for at in range(math.ceil(low / step), math.floor(self._high / step) + 1)]
        self._ticks = list(axis.ticks) or ticks

    def at(self, value: float) -> float:
        if self._axis.scale == "log":
            value = math.log10(value) if value > 0 else self._low
        return round(
            self._start + (value - self._low) / (self._high - self._low) * (self._stop - self._start), 1
        )

    def labels(self) -> list[tuple[float, str]]:
        return [
            (self.at(tick), _NEEDLESS_ZEROS.sub(r"\1", self._axis.spell(tick)) if tick else "0")
            for tick in self._ticks
        ]


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power * 1.25 >= least)


def _decades(low: float, high: float, count: int) -> list[float]:
    first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
    if last - first > 2:
        return [10.0**power for power in range(first, last + 1, math.ceil((last - first) / (count + 1)))]
    ticks = [factor * 10.0**power for power in range(first, last + 1) for factor in (1, 2, 5)]
    return ticks[max(bisect_right(ticks, low) - 1, 0) : bisect_left(ticks, high) + 1]
