"""How much work a call is. Whatever a trace has lost of a call counts as nothing."""

from torchtwin.twin.calls import Call
from torchtwin.twin.operators.attention import attention
from torchtwin.twin.operators.convolutions import convolution
from torchtwin.twin.operators.families import Family, family
from torchtwin.twin.operators.products import products
from torchtwin.twin.operators.traffic import traffic


def flops(call: Call) -> int:
    """The arithmetic of matrix products, convolutions and attention, as `torch.utils.flop_counter` counts it.

    One figure differs: PyTorch counts the weight gradient of a grouped convolution as if it had one group.
    """
    shape = convolution(call) or attention(call)
    return shape.flops if shape else sum(product.flops for product in products(call))


def moved_bytes(call: Call) -> int:
    """The bytes that it must read and write, each counted once."""
    return sum(traffic(call))


def is_view(call: Call) -> bool:
    """Whether its results only look at its input's memory in another way."""
    return family(call) is Family.VIEW
