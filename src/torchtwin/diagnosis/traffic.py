"""What a call moves between the host and the GPU."""

from torchtwin.ops import Call, crosses_host_link


def on_device(call: Call) -> bool:
    return any(spec.device not in ("cpu", "meta", "") for spec in (*call.input_tensors, *call.output_tensors))


def direction_of(call: Call) -> int:
    """1 for an upload, also of an index; -1 for a download; or else 0."""
    tensors, name = call.input_tensors, call.stem
    if tensors and crosses_host_link(call):
        return 1 if tensors[-1 if name == "copy" else 0].device == "cpu" else -1
    if not tensors or tensors[0].device == "cpu":
        return 0
    if name in ("index", "index_put", "_index_put_impl"):
        return int(any(spec.device == "cpu" and spec.shape for spec in tensors[1:]))
    return -(name in ("_local_scalar_dense", "item"))
