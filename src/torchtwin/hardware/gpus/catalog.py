"""The built-in targets: the makers' figures, joined with the constants that the last refit wrote."""

import difflib
import re
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from torchtwin.errors import TorchtwinError
from torchtwin.hardware.gpus.spec import Chip, Spec
from torchtwin.hardware.gpus.target import Basis, ClockCurve, Evidence, Gpu
from torchtwin.hardware.gpus.tuning import Tuning

FITTED_PATH = Path(__file__).with_name("fitted.json")


class Fitted(Struct):
    """Everything that comes from measurements."""

    tunings: dict[str, Tuning] = {}
    """For each chip that had any."""
    curves: dict[str, ClockCurve] = {}
    """For each board whose idle power was measured."""
    time_sources: dict[str, list[str]] = {}
    """For each board, the data sets that hold its times."""
    power_sources: dict[str, list[str]] = {}
    time_errors: dict[str, float] = {}
    """In percent, for each board that has its own, and for each basis."""
    power_errors: dict[str, float] = {}


@cache
def chips() -> dict[str, Chip]:
    return msgspec.toml.decode(Path(__file__).with_name("chips.toml").read_bytes(), type=dict[str, Chip])


@cache
def boards() -> dict[str, Spec]:
    listed = msgspec.toml.decode(Path(__file__).with_name("boards.toml").read_bytes(), type=dict[str, Spec])
    return {name: _with_chip(spec, chips()[spec.chip]) for name, spec in listed.items()}


@cache
def shipped() -> Fitted:
    return msgspec.json.decode(FITTED_PATH.read_bytes(), type=Fitted)


def board_name(name: str) -> str:
    """The catalog's spelling of a name that a user typed."""
    plain = re.sub(r"[\s_]+", "-", name.strip().lower())
    if plain in boards():
        return plain
    near = [
        known for known in boards() if plain and (known.startswith(plain) or plain.startswith(f"{known}-"))
    ]
    near = near or difflib.get_close_matches(plain, boards(), n=3, cutoff=0.5)
    names = " or ".join(filter(None, [", ".join(near[:-1]), *near[-1:]]))
    hint = f"Did you mean {names}? " if near else ""
    raise TorchtwinError(
        f"there is no target or file named {name}. {hint}`torchtwin targets` lists them all."
    )


def board_called(device_name: str | None) -> str | None:
    """The board that a driver or a trace calls by this name. A MIG slice or a virtual GPU is not its board."""
    if re.search(r"\bMIG\b|-\d+[ABCQ]$", device_name or ""):
        return None
    for name, spec in boards().items():
        if any(re.search(pattern, device_name or "", re.IGNORECASE) for pattern in spec.device_names):
            return name
    return None


def gpu(name: str, fitted: Fitted | None = None) -> Gpu:
    """A built-in target, with the shipped constants unless others are given."""
    name, fitted = board_name(name), fitted or shipped()
    spec = boards()[name]
    tuning = fitted.tunings.get(spec.chip) or inherited(spec.chip, fitted)
    energies = {
        name: getattr(tuning, name) * spec.energy_share
        for name in ("tensor_pj", "vector_pj", "cache_pj", "cycle_pj")
    }
    tuning = replace(tuning, native_score_cycles=tuning.native_score_cycles / spec.softmax_rate, **energies)
    curve = fitted.curves.get(name) or borrowed_curve(spec, fitted).scaled(idle=tuning.idle_scale)
    time = _evidence(name, fitted.time_sources, fitted.time_errors)
    return Gpu(name, spec, tuning, curve, time, _evidence(name, fitted.power_sources, fitted.power_errors))


def inherited(chip: str, fitted: Fitted) -> Tuning:
    """A chip's constants before any measurement of it: its nearest relative's, with energies carried over."""
    own = chips()[chip]
    donor = next((name for name in _lineage(chip) if name in fitted.tunings), None)
    tuning, other = (fitted.tunings[donor], chips()[donor]) if donor else (Tuning(), chips()["ga100"])
    gates = own.process_energy / other.process_energy
    tuning = replace(
        tuning,
        # Tensor cores change with each generation, and makers size them to the power that they can feed.
        tensor_pj=tuning.tensor_pj * _design_energy(own) / _design_energy(other),
        vector_pj=tuning.vector_pj * gates,
        cache_pj=tuning.cache_pj * gates,
        cycle_pj=tuning.cycle_pj * gates,
        idle_scale=1.0,
        attention_activity=Tuning().attention_activity,
        op_list_gap_us=Tuning().op_list_gap_us,
    )
    unassumed = {name: getattr(Tuning(), name) for name in other.assumed if chip in other.relatives}
    return replace(tuning, **(unassumed | own.assumed))


def borrowed_curve(spec: Spec, fitted: Fitted) -> ClockCurve:
    """The curve of the measured board that is most alike, stretched to this one."""
    top = max(chips()[spec.chip].top_clock_mhz, spec.clock_mhz)

    def distance(name: str) -> tuple[bool, float, float]:
        other = boards()[name]
        clocks = abs(chips()[other.chip].top_clock_mhz - top)
        return other.chip != spec.chip, clocks, abs(other.power_limit_w - spec.power_limit_w)

    donor = min(fitted.curves, key=distance)
    other = boards()[donor]
    # On the measured boards, idle power grows as the square root of the limit, to within 6%.
    idle = (spec.power_limit_w / other.power_limit_w) ** 0.5
    return fitted.curves[donor].scaled(top / chips()[other.chip].top_clock_mhz, idle)


def _with_chip(spec: Spec, chip: Chip) -> Spec:
    rates = chip.flops_per_cycle | spec.flops_per_cycle
    share = rates.get("fp16", 1) / chip.flops_per_cycle.get("fp16", 1)
    return replace(spec, flops_per_cycle=rates, lanes=chip.lanes, tensor_share=share)


def _lineage(chip: str) -> list[str]:
    found = [chip]
    for name in found:
        found += [relative for relative in chips()[name].relatives if relative not in found]
    return found[1:]


def _design_energy(chip: Chip) -> float:
    return chip.design_w_per_sm / (chip.flops_per_cycle.get("fp16", 256) * chip.top_clock_mhz)


def _evidence(name: str, sources: dict[str, list[str]], errors: dict[str, float]) -> Evidence:
    chip = boards()[name].chip
    basis: Basis = "fitted"
    measured = [name] if name in sources else [other for other in sources if boards()[other].chip == chip]
    if name not in sources:
        basis = "same chip" if measured else "spec sheet"
        nearest = ([other for other in sources if boards()[other].chip == kin] for kin in _lineage(chip))
        measured = measured or next(filter(None, nearest), [])
    named = tuple(f"{source} ({board})" for board in measured for source in sources[board])
    # A board with too few measurements to leave any out is trusted no further than another board of its chip.
    return Evidence(basis, errors.get(name, errors.get("same chip" if basis == "fitted" else basis)), named)
