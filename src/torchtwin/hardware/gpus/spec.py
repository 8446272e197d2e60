"""What a maker says of a GPU."""

from msgspec import Struct

PRECISIONS = ("fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "fp4", "int8")

MEMORY_ENERGY = {
    "hbm2": 1.0,
    "hbm2e": 0.95,
    "hbm3": 0.85,
    "hbm3e": 0.75,
    "gddr5": 2.5,
    "gddr6": 1.8,
    "gddr7": 1.3,
}
"""The energy that each kind of memory spends on a byte, as a multiple of HBM2's. These are assumed."""


class Chip(Struct, frozen=True, forbid_unknown_fields=True):
    """A design that several boards share. They run the same kernels, so measurements of them are pooled."""

    architectures: tuple[str, ...]
    """CUDA's compute capabilities, or AMD's gfx names."""
    relatives: tuple[str, ...]
    """The chips to borrow constants from, nearest first."""
    flops_per_cycle: dict[str, float]
    """Of one SM in a GEMM, for each precision that it has."""
    lanes: int
    """The fp32 lanes of one SM."""
    top_clock_mhz: float
    """Of its fastest board. Voltage curves are carried between chips as fractions of this."""
    design_w_per_sm: float
    """The power limit of its strongest board, over that board's SMs."""
    process_energy: float
    """What its manufacturing process spends on a gate, as a multiple of TSMC's 7 nm. This is assumed."""
    assumed: dict[str, float] = {}
    """Constants that differ from its relatives' and that no measurement at hand shows."""


class Spec(Struct, frozen=True, forbid_unknown_fields=True):
    """One board. An AMD compute unit counts as an SM."""

    chip: str
    sms: int
    clock_mhz: float
    """The highest that it runs at."""
    min_clock_mhz: float
    memory_mib: float
    memory_type: str
    memory_gb_per_s: float
    cache_mib: float
    """The last level before memory."""
    power_limit_w: float
    host_gb_per_s: float
    """The link to the host, in one direction."""
    flops_per_cycle: dict[str, float] = {}
    rated_tflops: dict[str, float] = {}
    """The dense rates on the maker's data sheet, where they are not those at `clock_mhz`."""
    lanes: int = 0
    tensor_share: float = 1.0
    """Its tensor cores' rate over that of its chip. The rest of an SM is as fast as on any other board."""
    energy_share: float = 1.0
    """What its SMs spend on the same work, over what its chip's do."""
    softmax_rate: float = 1.0
    """That of its unit for exponentials, over its chip's."""
    memory_clock_share: float = 1.0
    """Graphics cards hold their memory below its rated clock while CUDA runs."""
    inline_ecc: bool = False
    """Its error codes lie among the data, and take a part of the bandwidth."""
    device_names: tuple[str, ...] = ()
    """Patterns that match what the driver calls it."""
    checked_against: tuple[str, ...] = ()
    """Where else the maker's figures were looked up."""

    @property
    def memory_bytes(self) -> int:
        return round(self.memory_mib * 2**20)

    def peak_flops(self, precision: str) -> float:
        """At the highest clock, so that no kernel beats it."""
        return self.flops_per_cycle[precision] * self.sms * self.clock_mhz * 1e6

    def rated_flops(self, precision: str) -> float:
        """The maker's figure, which users are shown and against which MFU is taken."""
        return self.rated_tflops.get(precision, 0) * 1e12 or self.peak_flops(precision)
