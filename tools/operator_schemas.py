"""Write the table of aten schemas that the trace readers use, from the installed PyTorch.

Run `python tools/operator_schemas.py` after moving to a newer release.
"""

from collections import defaultdict

import torch

from torchtwin.ops.schemas import TABLE, Schema, parse_schema

_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def describe(qualified: str) -> Schema:
    name, _, overload = qualified.removeprefix("aten::").partition(".")
    operator = getattr(getattr(torch.ops.aten, name), overload or "default")
    schema = parse_schema(str(operator._schema))
    assert schema is not None, qualified

    def has(key: str) -> bool:
        return torch._C._dispatch_has_kernel_for_dispatch_key(qualified, key)

    composite = has("CompositeImplicitAutograd") and not any(map(has, _OWN_KERNELS))
    return schema._replace(composite=composite, pointwise=torch.Tag.pointwise in operator.tags)


def table() -> str:
    entries = defaultdict(list)
    for qualified in sorted(torch._C._dispatch_get_all_op_names()):
        if qualified.startswith("aten::"):
            entries[qualified.removeprefix("aten::").partition(".")[0]].append(str(describe(qualified)))
    lines = [
        f"# From torch {torch.__version__.partition('+')[0]}, by tools/operator_schemas.py. See schemas.py."
    ]
    return "\n".join(lines + [f"{name}\t{' '.join(schemas)}" for name, schemas in entries.items()]) + "\n"


if __name__ == "__main__":
    TABLE.write_text(table())
