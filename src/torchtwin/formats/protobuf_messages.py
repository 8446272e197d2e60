"""Protobuf message classes from a short declaration, so that no generated code or heavy package is needed."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


def declare(package: str, messages: dict[str, str]) -> dict[str, Any]:
    """Each message is its fields, as "TYPE NAME NUMBER; ...". A TYPE that ends in [] is repeated."""
    fields = descriptor_pb2.FieldDescriptorProto
    # In proto2 a field that is set to zero is still written, as a member of a `oneof` must be.
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto2")
    for name, declared in messages.items():
        message = file.message_type.add(name=name)
        for kind, field_name, number in map(str.split, declared.split(";")):
            label = fields.LABEL_REPEATED if kind.endswith("[]") else fields.LABEL_OPTIONAL
            field, kind = (
                message.field.add(name=field_name, number=int(number), label=label),
                kind.removesuffix("[]"),
            )
            if kind in messages:
                field.type, field.type_name = fields.TYPE_MESSAGE, f".{package}.{kind}"
            else:
                field.type = getattr(fields, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}"))
        for name in messages
    }


def varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes((*encoded, number))


def text_for_protobuf(text: str) -> str:
    """A lone surrogate, as an undecodable file name leaves, is not UTF-8."""
    return text.encode(errors="replace").decode()
