"""Results made from their types alone, so that a new field needs no change here."""

import msgspec.inspect as types
from msgspec.structs import replace

from torchtwin import results
from torchtwin.errors import Notice


def filled(kind, text, rows):
    """A value of that type with every optional part present, and `text` for every string."""
    match kind:
        case types.StructType():
            return kind.cls(**{each.name: filled(each.type, text, rows) for each in kind.fields})
        case types.UnionType():
            return filled(
                next(each for each in kind.types if not isinstance(each, types.NoneType)), text, rows
            )
        case types.CustomType():
            return Notice("sample", text)
        case types.LiteralType():
            return kind.values[0]
        case types.DictType():
            return {text: filled(kind.value_type, text, rows)}
        case types.TupleType():
            return tuple(filled(each, text, rows) for each in kind.item_types)
        case types.CollectionType():
            return [filled(kind.item_type, text, rows) for _ in range(rows)]
    return {types.StrType: text, types.IntType: 2, types.FloatType: 0.5, types.BoolType: True}[type(kind)]


def result_of(name, text="text", rows=0, **fields):
    return replace(filled(types.type_info(getattr(results, name)), text, rows), **fields)
