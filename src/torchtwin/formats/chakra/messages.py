"""What Chakra's numbers mean, and the attributes of its nodes."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from torchtwin.twin.builder import as_text

TWIN_ATTRIBUTE = "torchtwin_rank"
DIGEST_ATTRIBUTE = "torchtwin_nodes_sha256"


class NodeType(IntEnum):
    METADATA = 1
    COMPUTE = 4
    SEND = 5
    RECV = 6
    COLLECTIVE = 7


COLLECTIVE_TYPES = (
    "all_reduce",
    "reduce",
    "all_gather",
    "gather",
    "scatter",
    "broadcast",
    "all_to_all",
    "reduce_scatter",
    "reduce_scatter",  # in equal blocks
    "barrier",
)

# As simulators read them. Any other whole number is an int64.
_FIELDS = {
    "comm_src": "int32_val",
    "comm_dst": "int32_val",
    "comm_tag": "int32_val",
    "tensor_size": "uint64_val",
}
_FIELDS_BY_TYPE = {bool: "bool_val", int: "int64_val", str: "string_val", bytes: "bytes_val"}


def attributes_of(attributes: Iterable[Any]) -> dict[str, Any]:
    found = ((attribute.name, attribute.ListFields()) for attribute in attributes)
    return {name: fields[-1][1] for name, fields in found if len(fields) > 1}


def set_attributes(message: Any, **values: bool | int | str | bytes) -> None:
    for name, value in values.items():
        field = _FIELDS.get(name, _FIELDS_BY_TYPE[type(value)])
        if type(value) is int:
            value = min(value, 2**31 - 1 if field == "int32_val" else 2**63 - 1)
        message.attr.add(name=name, **{field: as_text(value) if isinstance(value, str) else value})
