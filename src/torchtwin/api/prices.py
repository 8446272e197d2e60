"""What an hour of a GPU costs, as users give it."""

import os
from collections.abc import Mapping, Sequence

from torchtwin.errors import TorchtwinError
from torchtwin.files.text import plain_key
from torchtwin.hardware.gpus.target import Target

Prices = float | Mapping[str, float]
"""One for every GPU, or one for each name of a target or a cluster. The name "" stands for all the others."""

_HIGHEST_PRICE = 1e15


def prices_of(places: Sequence[tuple[str, Target]], prices: Prices | None) -> list[float | None]:
    """For each cluster, by the name that it was given, with its GPU. A target file may have a price of its own."""
    given = dict(prices) if isinstance(prices, Mapping) else {} if prices is None else {"": prices}
    names = [(plain_key(os.fspath(cluster)), plain_key(gpu.name)) for cluster, gpu in places]
    for name, price in given.items():
        if not 0 <= price <= _HIGHEST_PRICE:
            raise TorchtwinError(
                f"{price:g} cannot be the price of {name or 'an hour'}. Give what an hour costs, such as 2.5."
            )
        if name and not any(plain_key(name) in own for own in names):
            known = ", ".join(dict.fromkeys(each for cluster, gpu in places for each in (gpu.name, cluster)))
            raise TorchtwinError(
                f"there is a price for {name.strip()}, which is not among the targets: {known}."
            )
    given = {plain_key(name): price for name, price in given.items()}
    return [
        next((given[name] for name in (*own, "") if name in given), gpu.price_per_hour)
        for own, (_, gpu) in zip(names, places, strict=True)
    ]
