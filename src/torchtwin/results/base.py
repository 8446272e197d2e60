"""What every result has."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

Provenance = Literal["measured", "replayed", "emulated", "estimated"]


class Result(Struct, kw_only=True):
    """Field names carry their unit. An unknown is None, with the reason among the warnings."""

    warnings: list[str] = []

    @property
    def threshold_missed(self) -> bool:
        """Whether a limit that the user set was passed, which makes the command exit with status 1."""
        return False

    @property
    def is_printed_elsewhere(self) -> bool:
        """True in all but one of the processes that a launcher started, which all hold the same result."""
        return False

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    def to_dict(self) -> dict[str, Any]:
        return msgspec.json.decode(self.to_json(), type=dict[str, Any])
