"""What `convert` wrote."""

from torchtwin.results.base import Result


class ConvertResult(Result, kw_only=True):
    format: str
    files: list[str]
    ranks: int
    ops: int
    """In one step of the first rank."""
    anonymous: bool
