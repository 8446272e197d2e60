"""MLCommons Chakra execution traces: length-prefixed protobuf messages, the metadata and then the nodes."""

from torchtwin.formats.chakra import read_varint
from torchtwin.formats.input_file import InputFile
from torchtwin.formats.traces.events import Trace
from torchtwin.twin import Twin

NAME = "Chakra file"

_METADATA_TAGS, _NODE_TAGS = b"\x0a\x12", b"\x08\x12\x18"


def recognises(file: InputFile) -> bool:
    """The format has no signature, so this checks that the first message is laid out as the metadata is."""
    head = file.head
    try:
        length, at = read_varint(head, 0)
        end = at + length
        while at < min(end, len(head)):
            if head[at] not in _METADATA_TAGS:
                return False
            length, start = read_varint(head, at + 1)
            if head[at] == _METADATA_TAGS[1] and head[start] != _METADATA_TAGS[0]:
                return False
            at = start + length
        if end >= len(head):
            return 1 < at <= end and (at == end or len(head) > 1 << 16)
        return at == end and head[read_varint(head, end)[1]] in _NODE_TAGS
    except IndexError:
        return False


def read(file: InputFile) -> Twin | Trace:
    from torchtwin.formats.chakra.reader import read_chakra  # protobuf takes a while to import

    return read_chakra(file)
