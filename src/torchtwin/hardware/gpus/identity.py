"""What a GPU tells a program about itself, by which libraries choose their paths."""

from msgspec import Struct

from torchtwin.hardware.gpus import catalog
from torchtwin.hardware.gpus.target import Gpu

# From the CUDA programming guide's table of compute capabilities, and AMD's of its accelerators: the KiB of
# shared memory that an SM has and that a block may ask for, and the threads that an SM holds.
_SM_LIMITS = {
    "6.0": (64, 48, 2048),
    "6.1": (96, 48, 2048),
    "7.0": (96, 96, 2048),
    "7.5": (64, 64, 1024),
    "8.0": (164, 163, 2048),
    **dict.fromkeys(("8.6", "8.9", "12.0"), (100, 99, 1536)),
    **dict.fromkeys(("9.0", "10.0", "10.3"), (228, 227, 2048)),
    **dict.fromkeys(("gfx908", "gfx90a", "gfx942"), (64, 64, 2048)),
    "gfx950": (160, 160, 2048),
}
_DRIVER_NAMES = {
    "a100-pcie-40gb": "NVIDIA A100-PCIE-40GB",
    "a100-pcie-80gb": "NVIDIA A100 80GB PCIe",
    "a100-sxm4-40gb": "NVIDIA A100-SXM4-40GB",
    "a100-sxm4-80gb": "NVIDIA A100-SXM4-80GB",
    "h100-pcie": "NVIDIA H100 PCIe",
    "h100-sxm": "NVIDIA H100 80GB HBM3",
    "gh200": "NVIDIA GH200 480GB",
    "rtx-6000-ada": "NVIDIA RTX 6000 Ada Generation",
    "rtx-pro-6000": "NVIDIA RTX PRO 6000 Blackwell Server Edition",
    "rtx-pro-6000-workstation": "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
    "rtx-pro-6000-max-q": "NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition",
    "rtx-2080-ti": "NVIDIA GeForce RTX 2080 Ti",
    **{f"rtx-{model}": f"NVIDIA GeForce RTX {model}" for model in (3090, 4090, 5090)},
    **{
        f"v100-{kind}".lower(): f"Tesla V100-{kind}"
        for kind in ("PCIE-16GB", "PCIE-32GB", "SXM2-16GB", "SXM2-32GB")
    },
    "t4": "Tesla T4",
    "p4": "Tesla P4",
    "p100": "Tesla P100-PCIE-16GB",
}
"""Where that is not the maker's name and the target's in capitals."""
_LATER_ARCHITECTURES = {"b300": "10.3", "gb300": "10.3"}
"""Of the boards that do not have their chip's first."""


class Identity(Struct, frozen=True):
    """The defaults are those of the fake device when no target is named: an H100's, under a name of its own."""

    name: str = "torchtwin fake GPU"
    architecture: str = "9.0"
    """CUDA's compute capability, or AMD's gfx name."""
    sms: int = 132
    memory_bytes: int = 80 * 2**30
    cache_bytes: int = 50 * 2**20
    clock_mhz: float = 1980
    memory_gb_per_s: float = 3352

    @classmethod
    def of(cls, gpu: Gpu) -> "Identity":
        """A target file goes by the name and the architecture of the board that it is built on."""
        spec = gpu.spec
        board = next(
            name for name, each in catalog.boards().items() if each.device_names == spec.device_names
        )
        architecture = _LATER_ARCHITECTURES.get(board) or catalog.chips()[spec.chip].architectures[0]
        maker = "AMD Instinct" if architecture.startswith("gfx") else "NVIDIA"
        name = _DRIVER_NAMES.get(board, f"{maker} {board.upper().replace('-', ' ')}")
        cache_bytes = round(spec.cache_mib * 2**20)
        return cls(
            name, architecture, spec.sms, spec.memory_bytes, cache_bytes, spec.clock_mhz, spec.memory_gb_per_s
        )

    @property
    def is_amd(self) -> bool:
        return self.architecture.startswith("gfx")

    @property
    def capability(self) -> tuple[int, int]:
        """ROCm gives gfx942 as 9.4."""
        major, minor = list(self.architecture[3:5]) if self.is_amd else self.architecture.split(".")
        return int(major), int(minor)

    @property
    def sm_limits(self) -> tuple[int, int, int]:
        """The bytes of shared memory that an SM has and that a block may ask for, and an SM's threads."""
        per_sm, per_block, threads = _SM_LIMITS[self.architecture]
        return per_sm * 2**10, per_block * 2**10, threads

    def facts(self) -> dict[str, str]:
        """Its answer to each question that a twin keeps track of."""
        is_modern = self.is_amd or self.capability >= (8, 0)
        has_tf32 = self.capability >= ((9, 4) if self.is_amd else (8, 0))
        return {
            "name": self.name,
            "compute capability": self.architecture,
            "memory": f"{self.memory_bytes / 2**30:.0f} GiB",
            "SM count": str(self.sms),
            "shared memory": f"{self.sm_limits[1] // 2**10} KiB",
            "cache size": f"{self.cache_bytes / 2**20:g} MiB",
            "bf16 support": "yes" if is_modern else "no",
            "TF32 support": "yes" if has_tf32 else "no",
        }
