"""One colour for each kind of work, on every page. The style sheet says what the colours look like."""

from torchtwin.ops import Family

KINDS = {
    "GEMMs and convolutions": "blue",
    "attention": "purple",
    "norms and reductions": "green",
    "elementwise": "teal",
    "copies and indexing": "yellow",
    "communication": "orange",
    "waiting": "pink",
    "other": "grey",
}
COLOURS = (*KINDS.values(), "scope")
SERIES = ("blue", "orange", "green", "purple", "teal", "pink", "yellow", "grey")

_FAMILIES = {
    "blue": (Family.GEMM, Family.CONVOLUTION, Family.LINALG),
    "purple": (Family.ATTENTION,),
    "green": (
        Family.NORMALIZATION,
        Family.BATCH_NORM,
        Family.SOFTMAX,
        Family.REDUCTION,
        Family.SCAN,
        Family.SORT,
        Family.POOLING,
    ),
    "teal": (Family.ELEMENTWISE, Family.FILL, Family.FOREACH, Family.FUSED_OPTIMIZER, Family.TRITON),
    "yellow": (Family.GATHER, Family.SCATTER, Family.COPY),
    "orange": (Family.COMMUNICATION,),
    "pink": (Family.SYNCHRONIZATION,),
}


def colour_of(family: str) -> str:
    return next((colour for colour, families in _FAMILIES.items() if family in families), "grey")


def legend_of(used: set[str]) -> list[tuple[str, str]]:
    return [(name, colour) for name, colour in KINDS.items() if colour in used]
