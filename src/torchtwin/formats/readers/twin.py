"""Our own `.twin` files."""

from torchtwin.formats.input_file import InputFile
from torchtwin.twin import Twin
from torchtwin.twin import file as twin_file
from torchtwin.twin.limits import MAX_UNPACKED_BYTES
from torchtwin.twin.redaction import redacted

NAME = "twin"


def recognises(file: InputFile) -> bool:
    return file.head.startswith(twin_file.SIGNATURE[:5])


def read(file: InputFile) -> Twin:
    # An earlier release stored secrets.
    return redacted(twin_file.decode(file.whole(MAX_UNPACKED_BYTES), str(file)))
