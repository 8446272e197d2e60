"""`demo`: capture a small real model, replay it, and see how close it came."""

import sys

from torchtwin.api.verify import verify
from torchtwin.results.verify import VerifyResult


def demo(*, seconds: float = 8.0) -> VerifyResult:
    """`verify`, on the training script of a small GPT that comes with torchtwin."""
    return verify([sys.executable, "-m", "torchtwin.examples.tiny_gpt"], seconds=seconds)
