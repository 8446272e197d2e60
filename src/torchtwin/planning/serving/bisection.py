"""Finding where a limit is reached, in few tries, since each try is a simulation."""

import math
from collections.abc import Callable

_CLOSE_ENOUGH, _MOST_TRIES = 0.96, 7


def most_load(
    strain: Callable[[float], float], guess: float, least: float, most: float, step: float
) -> float:
    """About the largest load with a strain of at most 1, or else the least load. `step` is 1 for whole numbers."""
    load, within, beyond = guess, (0.0, 0.0), (math.inf, math.inf)
    for _ in range(_MOST_TRIES):
        found = strain(load)
        within, beyond = ((load, found), beyond) if found <= 1 else (within, (load, found))
        (low, low_strain), (high, high_strain) = within, beyond
        if low >= most or high <= least or low_strain >= _CLOSE_ENOUGH or high - low <= max(step, low / 50):
            break
        if low and high < math.inf:
            load = low + (high - low) * min(max((0.985 - low_strain) / (high_strain - low_strain), 0.2), 0.8)
        else:
            load *= (0.98 / max(found, 0.1)) ** 1.5 * (0.9 if found > 1 else 1)
        load = min(max(round(load) if step else load, low + step, least), high - step, most)
    return within[0] or least


def fewest(suffices: Callable[[int], bool], guess: int, least: int, most: int) -> int | None:
    """None if not even the most do."""
    low, high = least - 1, min(guess, most)
    while not suffices(high):
        if high >= most or (high > 4 * guess and not suffices(min(most, 64 * high))):
            return None
        low, high = high, min(max(high + 1, high * 3 // 2), most)
    while high - low > max(high // 100, 1):
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
