"""How a script has set up CUDA's caching allocator."""

import re
from contextlib import suppress

from msgspec import Struct

_OPTION = re.compile(r"(\w+):(\[[^]]*]|[^,]*)")
_SIZE_CLASSES = 16


class AllocatorSettings(Struct, frozen=True, omit_defaults=True):
    """The options of PYTORCH_ALLOC_CONF that change what is reserved, under their own names."""

    expandable_segments: bool = False
    max_split_size_mb: int | None = None
    max_non_split_rounding_mb: int = 20
    large_segment_size_mb: int = 20
    roundup_power2_divisions: tuple[int, ...] = ()
    """For sizes under 2 MiB, under 4 MiB and so on. The last holds for all that are larger."""
    per_process_memory_fraction: float = 1.0

    @classmethod
    def parse(cls, text: str) -> "AllocatorSettings":
        """What PyTorch would refuse is left at its default."""
        options = dict(_OPTION.findall(re.sub(r"\s", "", text)))
        # The driver's own pool also maps pages into one range.
        is_expandable = options.get("expandable_segments") == "True"
        found = {"expandable_segments": is_expandable or options.get("backend") == "cudaMallocAsync"}
        for name in {*cls.__struct_fields__} & options.keys() - {"expandable_segments"}:
            read = _divisions if "divisions" in name else float if "fraction" in name else int
            with suppress(ValueError):
                if cls(**(one := {name: read(options[name])})).is_valid:  # type: ignore[arg-type]
                    found |= one
        return cls(**found)  # type: ignore[arg-type]

    @property
    def is_valid(self) -> bool:
        sizes = (self.max_split_size_mb, self.max_non_split_rounding_mb, self.large_segment_size_mb)
        return (
            all(size is None or 10 <= size <= 2**40 for size in sizes)
            and all(0 <= each <= 2**16 and not each & (each - 1) for each in self.roundup_power2_divisions)
            and len(self.roundup_power2_divisions) <= _SIZE_CLASSES
            and 0 <= self.per_process_memory_fraction <= 1
        )


def _divisions(text: str) -> tuple[int, ...]:
    """Either one number, or a list such as [256:1,512:2,>:8], whose sizes are in MiB."""
    if not text.startswith("["):
        return (int(text),)
    found: list[int] = []
    for size, count in (pair.split(":") for pair in text.strip("[]").split(",")):
        end = _SIZE_CLASSES if size == ">" else min(int(size).bit_length(), _SIZE_CLASSES)
        # The first entry also holds for all smaller sizes, and ">" for all larger ones.
        between = int(count) if size == ">" or not found else 0
        found += [between] * (end - len(found) - 1) + [int(count)]
    return (*found, *[0] * (_SIZE_CLASSES - len(found)))
