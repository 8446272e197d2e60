"""`calibrate device`: a target file from operators timed on this machine."""

from pathlib import Path

from msgspec.structs import replace

from torchtwin.calibration.device import measure_cpu, measure_gpu
from torchtwin.errors import Notice
from torchtwin.files import PathLike, atomic_file, check_output
from torchtwin.files.units import parse_count
from torchtwin.hardware.gpus.files import target_text
from torchtwin.hardware.gpus.target import Gpu, Target
from torchtwin.replayer.machine import choose_device
from torchtwin.results import CalibrateDeviceResult

_MOST_THREADS = 4096


def calibrate_device(
    output: PathLike,
    *,
    device: str | None = None,
    threads: int | None = None,
    quick: bool = False,
    force: bool = False,
) -> CalibrateDeviceResult:
    """Time single operators on `device` (a GPU if there is one, or else the CPU), and write a target for it.

    `threads` is for a CPU. `quick` times small operators only, which is enough to try things out.
    """
    threads = None if threads is None else parse_count(threads, most=_MOST_THREADS)
    path = check_output(output, force=force)
    chosen = choose_device(device, "cuda")
    target: Target
    target, called, measurements = (
        measure_cpu(threads, quick) if chosen == "cpu" else measure_gpu(chosen, quick)
    )
    with atomic_file(path, force=force) as stream:
        text = target_text(replace(target, name=Path(path).stem), called, base=target.name)
        stream.write(text.encode())
    warnings = (
        [
            Notice(
                "quick-calibration",
                "Only small operators were timed, so estimates of large ones will be rough.",
            )
        ]
        if quick
        else []
    )
    power_error_percent = None
    if isinstance(target, Gpu) and target.power.basis == "calibrated":
        power_error_percent = target.power.error_percent
    elif isinstance(target, Gpu) and not quick:
        warnings.append(
            Notice(
                "power-unmeasured",
                f"Power could not be measured, so it is that of {target.name}. `torchtwin doctor` says why.",
            )
        )
    return CalibrateDeviceResult(
        output=str(path),
        device=called,
        measurements=measurements,
        time_error_percent=target.time.error_percent,
        power_error_percent=power_error_percent,
        warnings=warnings,
    )
