"""What a twin keeps of a tensor's values: enough to do the same work, too coarse to read a value from."""

from msgspec import Struct


class FloatSummary(Struct, frozen=True, tag="float", omit_defaults=True):
    mean: float = 0.0
    """Of the finite elements that are not zero, rounded to a power of two; so is `spread`."""
    spread: float = 0.0
    non_negative: bool = False
    at_most_one: bool = False
    zero_share: float = 0.0
    masked_share: float = 0.0
    """Elements at minus infinity or close to the type's minimum, as in an attention mask."""
    denormal_share: float = 0.0
    """Some CPUs take a hundred times as long over those. The momentum of a row that is seldom used ends there."""


class IntegerSummary(Struct, frozen=True, tag="integer", omit_defaults=True):
    low: int = 0
    """With `high`, the rounded range of the elements that are not negative."""
    high: int = 0
    distinct: int | None = None
    """How many different values those elements take. It decides the shapes of sparse gradients."""
    top_share: float = 0.0
    """The share of those elements that the commonest hundredth of the values takes: the skew."""
    negative_share: float = 0.0
    """Padding and ignored labels."""
    ascending: bool = False


class MaskSummary(Struct, frozen=True, tag="mask", omit_defaults=True):
    true_share: float = 0.0
    causal: bool = False
    """Nothing above the diagonal of the last two dimensions is set."""


class SegmentSummary(Struct, frozen=True, tag="segments", omit_defaults=True):
    """Offsets or lengths that cut a list into bags, sequences or experts' shares."""

    empty_share: float = 0.0
    variation: float = 0.0
    """The standard deviation of the lengths that are not zero, over their mean."""


Summary = FloatSummary | IntegerSummary | MaskSummary | SegmentSummary
