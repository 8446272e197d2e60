"""What `serving` returns."""

from msgspec import Struct

from torchtwin.results.base import Provenance, Result

BATCH_PARTS = {
    "gemm_ms": "GEMMs",
    "experts_ms": "experts",
    "attention_ms": "attention",
    "other_kernels_ms": "other kernels",
    "communication_ms": "communication",
}
"""The keys of a layout's `decode_time`, and what to call them."""


class LoadPoint(Struct):
    """One replica, under a closed loop."""

    concurrency: int
    ttft_ms: float | None
    tpot_ms: float | None
    output_tokens_per_s_per_gpu: float
    energy_per_token_j: float


class ServedLayout(Struct, kw_only=True):
    """Its figures are None if it does not fit. Those for a token are for an output token, with its share of prefill."""

    target: str
    gpus: int
    tp: int
    pp: int
    dp: int
    ep: int
    """The GPUs that share one set of experts."""
    replicas: int
    """How many copies of the command run."""
    max_batch: int
    """The most requests that a data-parallel rank runs at once."""
    max_batch_tokens: int
    clock_mhz: float | None
    """None unless it is locked."""
    fits: bool
    missing_bytes: int
    """What a GPU lacks for the longest request alone."""
    weight_bytes: int
    working_bytes: int
    kv_cache_bytes: int
    """These three are of the fullest GPU."""
    kv_cache_requests: int
    """How many of the load's requests all the caches hold at a time."""
    concurrency: float | None = None
    """The clients of a closed loop, or else the mean of the requests in flight."""
    ttft_ms: float | None = None
    """The mean. Each of the three is None under a rate that cannot be served."""
    ttft_median_ms: float | None = None
    ttft_p99_ms: float | None = None
    tpot_ms: float | None = None
    """Over the requests, of each one's mean time from token to token. None if none has two tokens."""
    tpot_median_ms: float | None = None
    tpot_p99_ms: float | None = None
    requests_per_s: float | None = None
    output_tokens_per_s: float | None = None
    """Of all GPUs."""
    output_tokens_per_s_per_gpu: float | None = None
    power_w: float | None = None
    """The mean of one GPU."""
    mean_clock_mhz: float | None = None
    energy_per_token_j: float | None = None
    """Of all GPUs."""
    energy_per_million_tokens_j: float | None = None
    cost_per_million_tokens: float | None = None
    preemptions_per_request: float | None = None
    prefill_share: float | None = None
    """Of the GPUs' working time, that of batches with a prefill chunk."""
    decode_time: dict[str, float] = {}
    """The GPU's time for the mean decoding batch, at its highest clock."""
    meets_limits: bool = False
    keeps_up: bool | None = None
    """This and the next two are for a rate or a file of arrivals."""
    highest_rate_per_s: float | None = None
    """Of random arrivals, on these GPUs and within the limits."""
    gpus_needed: int | None = None
    """The fewest that serve the load within the limits, in this layout."""
    bands: dict[str, list[float]] = {}
    """For some of its keys, where the truth lay in 80% of the held-out runs of models like this one."""
    curve: list[LoadPoint] = []
    """After a search, with ever more requests in flight."""
    command: str | None = None


class ServingResult(Result, kw_only=True):
    provenance: Provenance = "estimated"
    engine: str
    dtype: str
    kv_dtype: str
    parameters: int
    active_parameters: int
    input_len: float
    output_len: float
    """These two are means."""
    prefix_hit_rate: float
    rate_per_s: float | None
    power_limit_w: float | None
    max_ttft_ms: float | None
    max_tpot_ms: float | None
    limits_on: str
    objective: str
    layouts: list[ServedLayout]
    """Best first, with the best of each target. If nothing fits, the one that comes nearest."""
    considered: int
    too_large: int
    would_fit: list[str] = []
    """If nothing fits, flags with which something does."""

    @property
    def threshold_missed(self) -> bool:
        return bool(self.max_ttft_ms or self.max_tpot_ms) and not self.layouts[0].meets_limits
