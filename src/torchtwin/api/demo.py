"""`demo`: capture a small real model, replay it, and see how close it came."""

import sys
from importlib.util import find_spec

from torchtwin.api.verify import verify
from torchtwin.errors import TorchtwinError
from torchtwin.results import VerifyResult


def demo(*, seconds: float = 8.0) -> VerifyResult:
    """`verify`, on the training script of a small GPT that comes with torchtwin."""
    if find_spec("torch") is None:
        raise TorchtwinError("the demo needs PyTorch. Install it with: pip install torch")
    return verify([sys.executable, "-m", "torchtwin.examples.tiny_gpt"], seconds=seconds)
