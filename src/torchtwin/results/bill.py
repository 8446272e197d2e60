"""What a whole run of training comes to."""

from typing import NamedTuple

_J_PER_KWH = 3.6e6


class Bill(NamedTuple):
    """The fields go by their names in a result. Each is None unless what it needs was given."""

    days: float | None = None
    gpu_hours: float | None = None
    cost: float | None = None
    energy_kwh: float | None = None
    cost_per_billion_tokens: float | None = None


def bill_for(
    tokens: int | None,
    price: float | None,
    devices: int,
    step_tokens: int,
    step_ms: float,
    step_j: float | None,
) -> Bill:
    """`price` is for an hour of one device. Nothing is added for failures, checkpoints or evaluation."""
    step_hours = devices * step_ms / 3.6e6
    rate = None if price is None else price * step_hours * 1e9 / step_tokens
    if tokens is None:
        return Bill(cost_per_billion_tokens=rate)
    steps = -(-tokens // step_tokens)
    hours = steps * step_hours
    cost, kwh = (
        None if price is None else price * hours,
        None if step_j is None else steps * step_j / _J_PER_KWH,
    )
    return Bill(hours / devices / 24, hours, cost, kwh, rate)
