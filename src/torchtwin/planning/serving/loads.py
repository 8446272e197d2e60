"""The requests that a server gets."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from torchtwin.twin import Floats, Ints

LONGEST_REQUEST = 10_000_000
"""In tokens, of a prompt or an output."""
ROUNDS = 10
"""A closed loop sends so many requests from each client, as the engines' own benchmarks usually do."""
USUAL_SPREAD = 0.065
"""The standard deviation of lengths over their mean. It is that of the benchmarks' random prompts, and keeps requests
from ending in step."""


@dataclass(frozen=True, eq=False)
class Requests:
    prompts: Ints
    outputs: Ints
    arrivals_s: Floats | None = None
    """In order. None in a closed loop."""
    clients: int = 0
    """Of a closed loop. They start together, and each sends its next request when the last one has ended."""
    hit_rate: float = 0.0
    """The share of each prompt that is found in the prefix cache."""
    settled_after: int = 0
    """If they stand for an endless load: how many must have had a token before the server is as busy as it stays."""

    def __len__(self) -> int:
        return len(self.prompts)

    @property
    def longest(self) -> int:
        return int((self.prompts + self.outputs).max())

    @property
    def rate_per_s(self) -> float | None:
        """None if they all come at once."""
        span_s = 0.0 if self.arrivals_s is None else float(np.ptp(self.arrivals_s))
        return (len(self) - 1) / span_s if span_s else None

    def dealt(self, replica: int, replicas: int) -> "Requests":
        """Arrivals go to the replicas in turn."""
        assert self.arrivals_s is not None
        own = slice(replica, None, replicas)
        return replace(
            self, prompts=self.prompts[own], outputs=self.outputs[own], arrivals_s=self.arrivals_s[own]
        )


class Lengths(NamedTuple):
    """Means and standard deviations, in tokens."""

    prompt: float
    output: float
    prompt_sd: float
    output_sd: float
    longest: int
    """The whole request that a server must have room for. The usual spread does not count towards it."""
    hit_rate: float = 0.0

    @classmethod
    def around(
        cls, prompt: int, output: int, prompt_sd: float | None, output_sd: float | None, hit_rate: float
    ) -> "Lengths":
        given = (prompt, prompt_sd), (output, output_sd)
        first, second = (USUAL_SPREAD * mean if sd is None else sd for mean, sd in given)
        return cls(
            prompt,
            output,
            first,
            second,
            prompt + output + round(5 * np.hypot(prompt_sd or 0, output_sd or 0)),
            hit_rate,
        )

    @classmethod
    def of(cls, requests: Requests) -> "Lengths":
        both = requests.prompts, requests.outputs
        prompt, output, prompt_sd, output_sd = (float(f(each)) for f in (np.mean, np.std) for each in both)
        return cls(prompt, output, prompt_sd, output_sd, requests.longest, requests.hit_rate)

    @property
    def context(self) -> float:
        """Of the mean request that is decoding. Long ones stay longer."""
        return min(self.prompt + (self.output + self.output_sd**2 / self.output) / 2, self.longest)

    def closed_loop(self, clients: int, count: int) -> Requests:
        return replace(self._drawn(count), clients=clients, settled_after=clients)

    def at_rate(self, rate_per_s: float, replicas: int, count: int) -> Requests:
        """One replica's turns of arrivals that come at random."""
        gaps = np.random.default_rng(2).gamma(replicas, size=count)
        arrivals_s = np.cumsum(gaps) * replicas / rate_per_s / gaps.mean()
        return replace(self._drawn(count), arrivals_s=arrivals_s, settled_after=count // 4)

    def _drawn(self, count: int) -> Requests:
        pairs = (self.prompt, self.prompt_sd), (self.output, self.output_sd)
        prompts, outputs = (_lengths(*each, count, seed) for seed, each in enumerate(pairs))
        return Requests(prompts, outputs, hit_rate=self.hit_rate)


def _lengths(mean: float, sd: float, count: int, seed: int) -> Ints:
    """From a gamma distribution, scaled to the very mean."""
    draws = (
        np.random.default_rng(seed).gamma((mean / sd) ** 2, size=count) + 1e-9
        if sd > 1e-3
        else np.ones(count)
    )
    return np.asarray(np.maximum(np.rint(draws * mean / draws.mean()), 1), np.int64)
