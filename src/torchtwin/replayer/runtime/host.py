"""The stand-in for a script's own Python between operators.

A twin says how long one unit of this took where it was recorded, so the loop is part of the file format:
changing it would change the meaning of every stored twin.
"""

import time


class _Layer:
    def __init__(self) -> None:
        self.settings = {"scale": 3, "shift": 1}

    def __call__(self, *values: int, **options: int) -> tuple[int, int]:
        return values[0] * self.settings["scale"] + options["shift"], len(values)


_LAYER = _Layer()


def host(units: int) -> None:
    """Calls, look-ups and small objects, as in model code. It gets faster on a faster host."""
    layer = _LAYER
    for unit in range(units):
        layer(unit, layer.settings["shift"], shift=unit)


def unit_us() -> float:
    """What a unit takes at this moment."""
    host(32)
    started = time.perf_counter()
    host(256)
    return (time.perf_counter() - started) * 1e6 / 256
