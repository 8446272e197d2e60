"""What a call moves between the host and the GPU."""

from torchtwin.ops import Call, Wait, crosses_host_link, operator_of


def on_device(call: Call) -> bool:
    return any(spec.device not in ("cpu", "meta", "") for spec in (*call.input_tensors, *call.output_tensors))


def direction_of(call: Call) -> int:
    """1 for an upload, also of an index; -1 for a download; or else 0."""
    tensors, wait = call.input_tensors, operator_of(call).waits_for
    if tensors and crosses_host_link(call):
        return 1 if tensors[-1 if call.stem == "copy" else 0].device == "cpu" else -1
    if not tensors or tensors[0].device == "cpu":
        return 0
    if wait is Wait.INDICES:
        return int(any(spec.device == "cpu" and spec.shape for spec in tensors[1:]))
    return -(wait is Wait.VALUE)


def cause_of_wait(call: Call, direction: int) -> str | None:
    """The rule that a wait at this call falls under."""
    wait = operator_of(call).waits_for
    if wait is Wait.CONDITION:
        return "branch-on-tensor"
    # A trace shows `torch.where(mask)` and `unique` above the operators that wait.
    if wait in (Wait.SHAPE, Wait.INDICES) or call.stem.startswith(("where", "unique", "index")):
        return "host-index" if direction > 0 else "data-dependent-shape"
    if wait is Wait.VALUE or direction < 0:
        return "scalar-readback"
    return "blocking-upload" if direction > 0 else None
