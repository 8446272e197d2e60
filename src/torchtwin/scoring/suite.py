"""The suite file, which people type."""

import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike
from torchtwin.hardware import units
from torchtwin.hardware.typed_files import Table, count, number, read_toml, suggestion, text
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
_MOST_RANKS = 2**20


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
    top, folder = read_toml(path), path.resolve().parent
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
        cluster=cluster and _beside(folder, cluster),
        targets={target: _beside(folder, target) for target in top.get("targets", _list_of(_filled)) or ()},
        weights=_weights(top),
        tolerance=top.get("tolerance", _tolerance) or 0.01,
        gate_steps=top.get("gate_steps", count) or 3,
        steps=top.get("steps", count) or 20,
        repeats=top.get("repeats", count) or 1,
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
        for size in table.get(f"{kind}_ranks" if kind else "ranks", _list_of(_rank_count)) or ()
    ]
    arguments_at = {}
    for key in (extras := table.table("arguments_at")) or ():
        assert extras is not None
        if not key.isdecimal():
            raise extras.error(key, f'{key} is not a rank count. Write as in: arguments_at.64 = "--tp 8"')
        arguments_at[int(key)] = extras.require(key, _words, "")
    traits = table.table("traits")

    def source(value: object) -> Path:
        if not (folder / text(value)).is_file():
            raise TorchtwinError(f"{value!r} is not a file in {folder}.")
        return folder / text(value)

    return Strategy(
        name=name,
        command=table.require("command", _command, '"python train.py"'),
        ranks=tuple(sorted(ranks, key=lambda pair: pair[0])) or ((1, None),),
        gate_ranks=table.get("gate_ranks", _rank_count),
        arguments_at=arguments_at,
        scalings=table.get("scaling", _list_of(_scaling)) or scalings,
        sources=table.get("sources", _list_of(source, separators=",")) or (),
        traits={} if traits is None else {key: traits.require(key, _trait, "") for key in traits},
    )


def _baseline(top: Table, strategies: list[Strategy]) -> Strategy:
    def plain(name: str) -> str:
        return re.sub(r"[-_\s]+", "_", name.lower())

    wanted = top.require("baseline", _filled, f'"{strategies[0].name}", above the first section')
    for strategy in strategies:
        if plain(strategy.name) == plain(wanted):
            return strategy
    hint = suggestion(wanted, (strategy.name for strategy in strategies))
    raise top.error("baseline", f"there is no strategy named {wanted}. {hint}")


def _settings(table: Table | None, shared: Settings, *, own_section: bool = False) -> Settings:
    if table is None:
        return shared
    if own_section:
        table.allow(_SETTING_KEYS)
    price = table.get("price_per_hour", number)
    return Settings(
        (*shared.arguments, *(table.get("arguments", _words) or ())),
        table.get("batch", count) or shared.batch,
        shared.price_per_hour if price is None else price,
        table.get("peak_flops", units.parse_flops) or shared.peak_flops,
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
        weights[name] = table.require(key, number, "")
    if weights and not any(weights.values()):
        raise top.error("weights", "every weight is 0. Give one such as step_time = 1.")
    return {name: weight for name, weight in weights.items() if weight}


def _as_written(table: Table, key: str) -> Iterable[tuple[str, str]]:
    """A section's keys as they were typed, each with the form by which `Table` knows it."""
    return zip(table.require(key, list, ""), table.table(key) or (), strict=True)


def _beside(folder: Path, name: str) -> str:
    """A file, relative to the suite, or else the name of something built in."""
    is_file = name.lower().endswith(".toml") or "/" in name or (folder / name[:255]).is_file()
    return str(folder / Path(name).expanduser()) if is_file else name


def _list_of(convert: Callable[[Any], T], separators: str = ",;") -> Callable[[Any], tuple[T, ...]]:
    """One value or several, in brackets or in one string."""

    def read(value: object) -> tuple[T, ...]:
        items = re.split(f"[{separators}]", value) if isinstance(value, str) else value
        return tuple(dict.fromkeys(map(convert, items if isinstance(items, list) else [items])))

    return read


def _filled(value: object) -> str:
    if not text(value) or "\0" in text(value):
        raise TorchtwinError(f"{value!r} is empty or damaged. Fill it in, or remove the line.")
    return text(value)


def _words(value: object) -> Words:
    if isinstance(value, list):
        return tuple(map(str, value))
    try:
        words = tuple(shlex.split(text(value).replace("\\\n", " ").replace("\u00a0", " ")))
    except ValueError as error:
        raise TorchtwinError(f"{value!r} cannot be split into words: {str(error).lower()}.") from None
    if used := _SHELL_WORDS.intersection(words):
        raise TorchtwinError(f"{value!r} uses {min(used)}, but no shell runs it. Put that in a script.")
    return words


def _command(value: object) -> Words:
    words = _words(value)
    if all(re.match(r"\w+=", word) for word in words) or any("\0" in word for word in words):
        raise TorchtwinError(f'{value!r} names no program. Give one such as "python train.py".')
    return words


def _rank_count(value: object) -> int:
    if count(value) > _MOST_RANKS:
        raise TorchtwinError(f"{value!r} is more than {_MOST_RANKS:,} ranks.")
    return count(value)


def _scaling(value: object) -> Scaling:
    word = text(value).lower()
    if word not in get_args(Scaling):
        raise TorchtwinError(f'{value!r} is neither "strong" nor "weak".')
    return "weak" if word == "weak" else "strong"


def _tolerance(value: object) -> float:
    is_percent = isinstance(value, str) and value.strip().endswith("%")
    share = number(str(value).strip()[:-1]) / 100 if is_percent else number(value)
    if not 0 < share < 0.5:
        raise TorchtwinError(f'{value!r} is not a share above 0 and below 0.5. Write 0.01 or "1%".')
    return share


def _timeout(value: object) -> float:
    try:
        seconds = number(value)
    except TorchtwinError:
        seconds = units.parse_seconds(value)
    if not seconds:
        raise TorchtwinError(f"{value!r} leaves no time. Give seconds, such as 600.")
    return seconds


def _trait(value: object) -> bool | str:
    return (
        value
        if isinstance(value, bool)
        else ", ".join(map(str, value if isinstance(value, list) else [value]))
    )
