"""Target files: a design that a user describes or changes, or a device that `calibrate device` measured."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from torchtwin.errors import TorchtwinError
from torchtwin.files import PathLike, units
from torchtwin.files.text import shown, suggestion
from torchtwin.files.toml import VERSION, Table, quoted, read_toml, text
from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.spec import MEMORY_ENERGY, PRECISIONS, Spec
from torchtwin.hardware.gpus.target import CPU_TERMS, Cpu, Evidence, Gpu, Target
from torchtwin.hardware.gpus.tuning import AT_LEAST_ONE, AT_MOST_ONE, Tuning


def _figure(
    parse: Callable[[Any], float], least: str, most: str, unit: float = 1.0
) -> Callable[[Any], float]:
    return lambda value: units.within(parse, least, most)(value) / unit


_clock_mhz = _figure(units.parse_hertz, "10 MHz", "100 GHz", 1e6)
_gb_per_s = _figure(units.parse_bandwidth, "100 MB/s", "10 PB/s", 1e9)
_watts = _figure(units.parse_watts, "0.1 W", "1000 kW")
_memory = units.within(units.parse_bytes, "1 MiB", "1 PiB")
_constant = units.within(units.parse_number, "0", "1e9")


def _memory_type(value: object) -> str:
    if (kind := text(value).lower()) not in MEMORY_ENERGY:
        raise TorchtwinError(f"{shown(value)} is not a kind of memory. {suggestion(kind, MEMORY_ENERGY)}")
    return kind


# For each key: its field of Spec, how to read it, how to write it, and an example if a new design needs it.
_FIGURES: dict[str, tuple[str, Callable[[Any], Any], str, str | None]] = {
    "sms": ("sms", lambda value: units.parse_count(value, most=2**20), "{}", "132"),
    "clock": ("clock_mhz", _clock_mhz, '"{:g} MHz"', '"1980 MHz"'),
    "min_clock": ("min_clock_mhz", _clock_mhz, '"{:g} MHz"', None),
    "memory": ("memory_mib", lambda value: _memory(value) / 2**20, '"{:.0f} MiB"', '"80 GiB"'),
    "memory_type": ("memory_type", _memory_type, '"{}"', None),
    "memory_bandwidth": (
        "memory_gb_per_s",
        _gb_per_s,
        '"{:g} GB/s"',
        '"3.35 TB/s"',
    ),
    "cache": ("cache_mib", _figure(units.parse_bytes, "1 KiB", "1 TiB", 2**20), '"{:g} MiB"', None),
    "power_limit": ("power_limit_w", _watts, '"{:g} W"', '"700 W"'),
    "host_bandwidth": ("host_gb_per_s", _gb_per_s, '"{:g} GB/s"', None),
}
_LARGEST_POWER = 50
_COMMON_KEYS = ("name", "price_per_hour", "calibration")
_GPU_KEYS = (*_COMMON_KEYS, *_FIGURES, "base", "idle_power", "host_time", "peak", "tuning")


def load_target(name_or_path: PathLike) -> Target:
    """A built-in target by name, or a target file."""
    name = os.fspath(name_or_path)
    if not (name.lower().endswith(".toml") or os.sep in name or os.path.isfile(name)):  # noqa: PTH113
        return catalog.gpu(name)
    table = read_toml(name, "a target file")
    read = _read_cpu if "costs" in table else _read_gpu
    target = read(table, table.get("name", text) or Path(name).stem)
    return replace(target, price_per_hour=table.get("price_per_hour", units.parse_price))


def nearest_board(spec: Spec) -> str:
    """The measured board whose SMs, and then whose power, are most like these."""

    def distance(name: str) -> tuple[float, float]:
        other = catalog.boards()[name]
        rates = (
            math.log(other.flops_per_cycle.get(p, 64) / spec.flops_per_cycle.get(p, 64))
            for p in ("fp32", "fp16")
        )
        return round(sum(map(abs, rates))), abs(math.log(other.power_limit_w / spec.power_limit_w))

    return min(catalog.shipped().time_sources, key=distance)


def _read_gpu(table: Table, name: str) -> Gpu:
    table.allow(_GPU_KEYS)
    base = table.get("base", lambda value: _base(text(value)))
    figures = {}
    for key, (field, convert, _, example) in _FIGURES.items():
        if key in table or (base is None and example):
            figures[field] = table.require(
                key, convert, f'{example}, or start from a target: base = "h100-sxm"'
            )
    spec = replace((base or catalog.gpu("h100-sxm")).spec, **figures)
    rates = _read_rates(table, spec, base)
    if base is None:
        base = catalog.gpu(nearest_board(replace(spec, flops_per_cycle=rates)))
        plain = {"tensor_share": 1.0, "memory_clock_share": 1.0, "inline_ecc": False}
        spec = replace(base.spec, **figures, **plain, flops_per_cycle=rates, lanes=base.spec.lanes)
        gpu = _new_design(base, spec)
    else:
        gpu = replace(base, spec=replace(spec, flops_per_cycle=rates))
    if "min_clock" in table and gpu.spec.min_clock_mhz > gpu.spec.clock_mhz:
        raise table.error("min_clock", f"min_clock is above the clock of {spec.clock_mhz:g} MHz. Lower it.")
    spec = replace(gpu.spec, min_clock_mhz=min(gpu.spec.min_clock_mhz, gpu.spec.clock_mhz))
    spec = replace(spec, rated_tflops=_carried_ratings(base.spec, spec) if "base" in table else {})
    curve = gpu.curve.scaled(clock=max(spec.clock_mhz / gpu.curve.clock_mhz[-1], 1))
    if idle_w := table.get("idle_power", _watts):
        curve = curve.scaled(idle=idle_w / float(curve.idle_at(spec.clock_mhz)))
    if curve.idle_at(spec.clock_mhz) >= 0.8 * spec.power_limit_w:
        message = f"the GPU would idle at {curve.idle_at(spec.clock_mhz):.0f} W, too near its limit."
        raise table.error("power_limit", f"{message} Raise power_limit, or set a lower idle_power.")
    if spec != base.spec or curve != base.curve:
        gpu = replace(gpu, time=_unmeasured(base.time, True), power=_unmeasured(base.power, False))
    tuning = _read_tuning(table, gpu.tuning)
    time, power = _calibration(table)
    gpu = replace(gpu, time=time or gpu.time, power=power or gpu.power)
    return replace(gpu, name=name, spec=spec, curve=curve, tuning=tuning)


def _carried_ratings(base: Spec, spec: Spec) -> dict[str, float]:
    """A base's ratings grow with its SMs and its clock. A rate that the file changes is its own rating."""
    return {
        precision: rated * (spec.peak_flops(precision) / base.peak_flops(precision))
        for precision, rated in base.rated_tflops.items()
        if math.isclose(spec.flops_per_cycle[precision], base.flops_per_cycle[precision], rel_tol=1e-4)
    }


def _base(name: str) -> Gpu:
    try:
        return catalog.gpu(name)
    except TorchtwinError:
        raise TorchtwinError(
            f"{shown(name)} is not a built-in target. {suggestion(name, catalog.boards())}"
        ) from None


def _new_design(like: Gpu, spec: Spec) -> Gpu:
    """Its tensor cores are taken to be sized to its power, as those of each new generation have been."""
    watts = spec.power_limit_w / like.spec.power_limit_w
    known = all("fp16" in each.flops_per_cycle for each in (spec, like.spec))
    energy = watts * like.spec.peak_flops("fp16") / spec.peak_flops("fp16") if known else 1
    tuning = replace(like.tuning, tensor_pj=like.tuning.tensor_pj * energy)
    curve = like.curve.scaled(spec.clock_mhz / like.spec.clock_mhz, watts**0.5)
    return replace(like, spec=spec, tuning=tuning, curve=curve)


def _unmeasured(evidence: Evidence, of_time: bool) -> Evidence:
    errors = catalog.shipped().time_errors if of_time else catalog.shipped().power_errors
    return Evidence("spec sheet", errors.get("spec sheet"), evidence.sources)


def _read_rates(table: Table, spec: Spec, base: Gpu | None) -> dict[str, float]:
    """A base's rates are those of one SM in one cycle, so they grow with its SMs and its clock."""
    rates = dict(base.spec.flops_per_cycle) if base else {}
    peak = table.table("peak")
    if peak is not None:
        peak.allow(PRECISIONS)
        convert = _figure(units.parse_flops, "1 GFLOP/s", "1e6 PFLOP/s", spec.sms * spec.clock_mhz * 1e6)
        given = {precision: peak.require(precision, convert, "") for precision in peak}
        for one, other in (("fp16", "bf16"), ("bf16", "fp16")):
            if one in given and (other in rates or other == "fp16"):
                given.setdefault(other, given[one])
        rates |= given
    if "fp32" not in rates:
        raise table.error(
            "peak", 'a new design needs a [peak] section, with a line such as fp32 = "67 TFLOP/s"'
        )
    return rates


def _read_tuning(table: Table, tuning: Tuning) -> Tuning:
    if (host_s := table.get("host_time", units.within(units.parse_seconds, "0 s", "1 s"))) is not None:
        tuning = replace(tuning, host_us=host_s * 1e6)
    section = table.table("tuning")
    if section is None:
        return tuning
    section.allow(Tuning.__struct_fields__)
    values = {
        key: section.require(key, units.within(units.parse_number, "1e-6", "1e9"), "") for key in section
    }
    for key, value in values.items():
        if (key in AT_MOST_ONE and value > 1) or (key in AT_LEAST_ONE and value < 1):
            raise section.error(key, f"{key} cannot be {'above' if value > 1 else 'below'} 1.")
        if key.endswith(("exponent", "overlap")) and value > _LARGEST_POWER:
            raise section.error(key, f"{key} is a power, and cannot be above {_LARGEST_POWER}.")
    return replace(tuning, **values)


def _calibration(table: Table) -> tuple[Evidence | None, Evidence | None]:
    """Of time, and of power."""
    section = table.table("calibration")
    if section is None:
        return None, None
    section.allow(("device", "time_error_percent", "power_error_percent"))
    sources = (f"calibrate device ({section.get('device', text) or 'a device'})",)
    time, power = (
        Evidence("calibrated", section.get(f"{what}_error_percent", _constant), sources)
        for what in ("time", "power")
    )
    return time, None if power.error_percent is None else power


def _read_cpu(table: Table, name: str) -> Cpu:
    def terms(value: object) -> tuple[float, ...]:
        if not isinstance(value, list) or len(value) != len(CPU_TERMS):
            raise TorchtwinError(
                f"{shown(value)} is not a list of {len(CPU_TERMS)} numbers. Calibrate the device again."
            )
        return tuple(map(_constant, value))

    table.allow((*_COMMON_KEYS, "threads", "memory", "costs"))
    section = table.table("costs")
    costs = {key: section.require(key, terms, "") for key in section} if section else {}
    if "other" not in costs:
        raise table.error("costs", "[costs] has no entry named other. Calibrate the device again.")
    memory_bytes = round(table.require("memory", _memory, '"64 GiB"'))
    time = _calibration(table)[0] or Evidence("calibrated", None)
    return Cpu(name, table.require("threads", units.parse_count, "8"), memory_bytes, costs, time)


def target_text(target: Target, device: str, base: str = "") -> str:
    """A calibrated target as a file. A GPU's is written as changes to `base`."""
    lines = [
        "# Written by `torchtwin calibrate device`.",
        f"version = {VERSION}",
        f"name = {quoted(target.name)}",
    ]
    if isinstance(target, Cpu):
        lines += [f"threads = {target.threads}", f'memory = "{target.memory_bytes >> 20} MiB"']
        lines += ["", f"[costs] # Microseconds for: {', '.join(CPU_TERMS)}."]
        lines += [
            f'"{key}" = [{", ".join(f"{x:.4g}" for x in terms)}]' for key, terms in target.costs.items()
        ]
    else:
        lines.append(f'base = "{base}"')
        lines += [
            f"{key} = {form.format(getattr(target.spec, field))}"
            for key, (field, _, form, _) in _FIGURES.items()
        ]
        lines.append(f'idle_power = "{target.curve.idle_at(target.spec.clock_mhz):.1f} W"')
        lines += ["", "[peak]"]
        lines += [
            f'{p} = "{target.spec.peak_flops(p) / 1e12:.6g} TFLOP/s"' for p in target.spec.flops_per_cycle
        ]
        lines += ["", "[tuning]", *(f"{key} = {value:.4g}" for key, value in asdict(target.tuning).items())]
    lines += ["", "[calibration]", f"device = {quoted(device)}"]
    if target.time.error_percent is not None:
        lines.append(f"time_error_percent = {target.time.error_percent:.1f}")
    if isinstance(target, Gpu) and target.power.basis == "calibrated":
        lines.append(f"power_error_percent = {target.power.error_percent:.1f}")
    return "\n".join(lines) + "\n"
