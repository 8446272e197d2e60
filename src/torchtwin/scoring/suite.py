"""The suite file, which people type."""

import os
import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike, units
from torchtwin.files.text import plain_key, shown, suggestion, unpasted
from torchtwin.files.toml import Table, beside, read_toml, text
from torchtwin.files.units import parse_count, parse_number, parse_ranks
from torchtwin.results.compare import Scaling
from torchtwin.scoring.measures import MEASURES, measure_named

T = TypeVar("T")
Kind = Literal["measured", "emulated", "estimated"]
Words = tuple[str, ...]

KINDS: tuple[Kind, ...] = get_args(Kind)
REFERENCE = Path(__file__).with_name("reference") / "suite.toml"

_SETTING_KEYS = ("arguments", "batch", "price_per_hour", "peak_flops")
_RUN_KEYS = ("scaling", "tolerance", "gate_steps", "steps", "repeats", "step_on", "timeout")
_TOP_KEYS = ("baseline", "strategy", "cluster", "targets", "weights", *_RUN_KEYS, *_SETTING_KEYS, *KINDS)
_STRATEGY_KEYS = ("command", "ranks", *(f"{kind}_ranks" for kind in KINDS), "gate_ranks", "arguments_at")
_STRATEGY_EXTRAS = ("scaling", "sources", "traits")
_SHELL_WORDS = {"&&", "||", "|", ";", ">", ">>", "<", "&", "2>&1"}
_MOST_STEPS, _MOST_REPEATS = 10_000, 100

_timeout = units.within(partial(parse_number, unit="s"), "0.001 s", "168 h")
_steps = partial(parse_count, most=_MOST_STEPS)


@dataclass(frozen=True)
class Settings:
    """For all the runs of one kind."""

    arguments: Words = ()
    batch: int | None = None
    price_per_hour: float | None = None
    peak_flops: float | None = None


@dataclass(frozen=True, eq=False)
class Strategy:
    name: str
    command: Words
    ranks: tuple[tuple[int, Kind | None], ...]
    """Ascending. A kind of None is left to what the machine allows."""
    gate_ranks: int | None
    arguments_at: dict[int, Words]
    scalings: tuple[Scaling, ...]
    sources: tuple[Path, ...]
    traits: dict[str, bool | str]


@dataclass(frozen=True, eq=False)
class Suite:
    path: Path
    baseline: Strategy
    strategies: tuple[Strategy, ...]
    """The baseline first."""
    settings: dict[Kind, Settings]
    cluster: str | None
    targets: dict[str, str]
    """Each as it was written, and as it can be loaded."""
    weights: dict[str, float]
    tolerance: float
    gate_steps: int
    steps: int
    repeats: int
    step_on: str | None
    timeout_s: float


def read_suite(name: PathLike) -> Suite:
    """From a file, or the ready suite if `name` is "reference"."""
    path = REFERENCE if str(name).strip().lower() == "reference" and not Path(name).is_file() else Path(name)
    top, folder = read_toml(path, "a suite file"), path.resolve().parent
    top.allow(_TOP_KEYS)
    strategies = _strategies(top, folder)
    baseline = _baseline(top, strategies)
    shared = _settings(top, Settings())
    settings = {kind: _settings(top.table(kind), shared, own_section=True) for kind in KINDS}
    cluster = top.get("cluster", _filled)
    return Suite(
        path=path.resolve(),
        baseline=baseline,
        strategies=(baseline, *(strategy for strategy in strategies if strategy is not baseline)),
        settings=settings,
        cluster=cluster and beside(folder, cluster),
        targets={target: beside(folder, target) for target in top.get("targets", _list_of(_filled)) or ()},
        weights=_weights(top),
        tolerance=top.get("tolerance", _tolerance) or 0.01,
        gate_steps=top.get("gate_steps", _steps) or 3,
        steps=top.get("steps", _steps) or 20,
        repeats=top.get("repeats", partial(parse_count, most=_MOST_REPEATS)) or 1,
        step_on=top.get("step_on", _filled),
        timeout_s=top.get("timeout", _timeout) or 900.0,
    )


def _strategies(top: Table, folder: Path) -> list[Strategy]:
    section = top.table("strategy")
    if section is None or not list(section):
        raise top.error(None, 'it has no strategy. Add [strategy.NAME] with command = "python train.py".')
    scalings = top.get("scaling", _list_of(_scaling)) or ("strong",)
    return [
        _strategy(name.strip(), table, folder, scalings)
        for name, key in _as_written(top, "strategy")
        if (table := section.table(key)) is not None
    ]


def _strategy(name: str, table: Table, folder: Path, scalings: tuple[Scaling, ...]) -> Strategy:
    table.allow((*_STRATEGY_KEYS, *_STRATEGY_EXTRAS))
    ranks: list[tuple[int, Kind | None]] = [
        (size, kind)
        for kind in (None, *KINDS)
        for size in table.get(f"{kind}_ranks" if kind else "ranks", _list_of(parse_ranks)) or ()
    ]
    gate_ranks, arguments_at = table.get("gate_ranks", parse_ranks), {}
    for key in (extras := table.table("arguments_at")) or ():
        assert extras is not None
        if not re.fullmatch(r"\d{1,7}", key):
            raise extras.error(key, f'{key} is not a rank count. Write as in: arguments_at.64 = "--tp 8"')
        if int(key) not in (gate_ranks, *(size for size, _ in ranks or [(1, None)])):
            raise extras.error(
                key, f"{name} never runs at {key} ranks. Add {key} to its ranks, or remove this."
            )
        arguments_at[int(key)] = extras.require(key, _words, "")
    traits = table.table("traits")

    def source(value: object) -> Path:
        if not os.path.isfile(folder / text(value)):  # noqa: PTH113 (this never raises)
            raise TorchtwinError(f"{shown(value)} is not a file in {folder}.")
        return folder / text(value)

    return Strategy(
        name=name,
        command=table.require("command", _command, '"python train.py"'),
        ranks=tuple(sorted(ranks, key=lambda pair: pair[0])) or ((1, None),),
        gate_ranks=gate_ranks,
        arguments_at=arguments_at,
        scalings=table.get("scaling", _list_of(_scaling)) or scalings,
        sources=table.get("sources", _list_of(source)) or (),
        traits={} if traits is None else {key: traits.require(key, _trait, "") for key in traits},
    )


def _baseline(top: Table, strategies: list[Strategy]) -> Strategy:
    wanted = top.require("baseline", _filled, f'"{strategies[0].name}", above the first section')
    for strategy in strategies:
        if plain_key(strategy.name) == plain_key(wanted):
            return strategy
    hint = suggestion(wanted, (strategy.name for strategy in strategies))
    raise top.error("baseline", f"there is no strategy named {wanted}. {hint}")


def _settings(table: Table | None, shared: Settings, *, own_section: bool = False) -> Settings:
    if table is None:
        return shared
    if own_section:
        table.allow(_SETTING_KEYS)
    price = table.get("price_per_hour", units.parse_price)
    return Settings(
        (*shared.arguments, *(table.get("arguments", _words) or ())),
        table.get("batch", parse_count) or shared.batch,
        shared.price_per_hour if price is None else price,
        table.get("peak_flops", units.within(units.parse_flops, "1 MFLOP/s", "1e6 PFLOP/s"))
        or shared.peak_flops,
    )


def _weights(top: Table) -> dict[str, float]:
    table, weights = top.table("weights"), dict[str, float]()
    if table is None:
        return weights
    for key in table:
        if (name := measure_named(key)) is None:
            raise table.error(key, f"{key} is not a measure. {suggestion(key, MEASURES)}")
        if name in weights:
            raise table.error(key, f"{name} is weighted twice. Keep one.")
        weights[name] = table.require(key, parse_number, "")
    if weights and not any(weights.values()):
        raise top.error("weights", "every weight is 0. Give one such as step_time = 1.")
    return {name: weight for name, weight in weights.items() if weight}


def _as_written(table: Table, key: str) -> Iterable[tuple[str, str]]:
    """A section's keys as they were typed, each with the form by which `Table` knows it."""
    return zip(table.require(key, list, ""), table.table(key) or (), strict=True)


def _list_of(convert: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    """One value or several, in brackets or in one string."""

    def read(value: object) -> tuple[T, ...]:
        items = units.split_list(value) if isinstance(value, str) else value
        items = items if isinstance(items, list) else [items]
        return tuple(dict.fromkeys(map(convert, items)))

    return read


def _filled(value: object) -> str:
    if not text(value):
        raise TorchtwinError(f"{shown(value)} is empty. Fill it in, or remove the line.")
    return text(value)


def _word(value: object) -> str:
    return shown(value) if isinstance(value, int | float) else text(value)


def _words(value: object) -> Words:
    if isinstance(value, list):
        return tuple(map(_word, value))
    try:
        words = tuple(shlex.split(unpasted(text(value)).replace("\\\n", " ")))
    except ValueError as error:
        raise TorchtwinError(f"{shown(value)} cannot be split into words: {str(error).lower()}.") from None
    if used := _SHELL_WORDS.intersection(words):
        raise TorchtwinError(f"{shown(value)} uses {min(used)}, but no shell runs it. Put that in a script.")
    if dashed := next((word for word in words if word.startswith(("\u2013", "\u2014"))), None):
        raise TorchtwinError(f"{shown(value)} has a typographic dash in {shown(dashed)}. Type - or -- there.")
    return words


def _command(value: object) -> Words:
    words = _words(value)
    if all(re.match(r"\w+=", word) for word in words):
        raise TorchtwinError(f'{shown(value)} names no program. Give one such as "python train.py".')
    return words


def _scaling(value: object) -> Scaling:
    word = text(value).lower()
    if word not in get_args(Scaling):
        raise TorchtwinError(f'{shown(value)} is neither "strong" nor "weak".')
    return "weak" if word == "weak" else "strong"


def _tolerance(value: object) -> float:
    is_percent = isinstance(value, str) and "%" in value
    share = parse_number(value, "%") / 100 if is_percent else parse_number(value)
    if not 0 < share < 0.5:
        raise TorchtwinError(f'{shown(value)} is not a share above 0 and below 0.5. Write 0.01 or "1%".')
    return share


def _trait(value: object) -> bool | str:
    return (
        value
        if isinstance(value, bool)
        else ", ".join(map(_word, value if isinstance(value, list) else [value]))
    )
