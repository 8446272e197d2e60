"""Small traces in PyTorch's formats, for what a machine without a GPU cannot record."""

import json

from torchtwin.formats.inputs import read_inputs

PID = 4321


def event(name, start, duration, category="cpu_op", tid=1, **args):
    args = {key.replace("_", " "): value for key, value in args.items()}
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": PID,
        "tid": tid,
        "ts": start,
        "dur": duration,
        "args": args,
    }


def operator(name, start, duration, *dims, **args):
    return event(name, start, duration, Input_Dims=list(dims), Input_type=["float"] * len(dims), **args)


def launch(start, correlation, name="cudaLaunchKernel", duration=1):
    return event(name, start, duration, "cuda_runtime", correlation=correlation)


def kernel(name, start, duration, correlation, stream=7, category="kernel"):
    return event(name, start, duration, category, stream, correlation=correlation, stream=stream, device=0)


def profiler_trace(path, events, **header):
    path.write_text(json.dumps({"schemaVersion": 1, **header, "traceEvents": events}, indent=1))
    return path


def tensor(number, storage, *shape):
    count = 1
    for size in shape:
        count *= size
    return [number, storage, 0, count, 4, "cuda:0"], list(shape), "Tensor(float)"


def listed(*items):
    types = ",".join(item[2] for item in items)
    return [item[0] for item in items], [item[1] for item in items], f"GenericList[{types}]"


def plain(value):
    if isinstance(value, list):
        return listed(*map(plain, value))
    return value, [], {int: "Int", str: "String", bool: "Bool", float: "Double"}[type(value)]


def node(number, name, inputs=(), outputs=(), parent=1, schema=""):
    """In schema 1.0.1."""
    record = {"name": name, "id": number, "rf_id": number, "parent": parent, "tid": 1, "op_schema": schema}
    for side, items in (("input", inputs), ("output", outputs)):
        items = [item if isinstance(item, tuple) else plain(item) for item in items]
        for at, key in enumerate((f"{side}s", f"{side}_shapes", f"{side}_types")):
            record[key] = [item[at] for item in items]
    return record


def execution_trace(path, nodes, pid=PID):
    path.write_text(json.dumps({"schema": "1.0.1", "pid": pid, "nodes": nodes}, indent=1))
    return path


def step_of(*paths, **options):
    return read_inputs(paths, **options).rank().typical_step


def names(step):
    return [op.call.name for op in step.program]


def kernel_count(twin):
    return sum(
        rank.outside_kernels.launched + sum(step.kernels.launched for step in rank.steps)
        for rank in twin.ranks
    )


MM = "aten::mm(Tensor self, Tensor mat2) -> Tensor"
RELU = "aten::relu_(Tensor(a!) self) -> Tensor(a!)"


def gpu_pair(folder):
    """mm, relu_ on its result, an all-reduce of that, a wait, and an mm that reads it."""
    x, w, y, z = tensor(20, 21, 4, 4), tensor(22, 23, 4, 4), tensor(24, 25, 4, 4), tensor(26, 27, 4, 4)
    nodes = [
        node(2, "aten::mm", [x, w], [y], schema=MM),
        node(3, "aten::relu_", [y], [y], schema=RELU),
        node(4, "record_param_comms", [listed(y), 7, 99, 0, "allreduce", [], [], 2], [listed(y)]),
        node(5, "nccl:all_reduce", [y], parent=4),
        node(6, "record_param_comms", [7, 0, 0, "wait", [], [], 1]),
        node(7, "aten::mm", [y, w], [z], schema=MM),
    ]
    events = [
        event("ProfilerStep#3", 0, 1000, "user_annotation"),
        *(event("aten::mm", 10, 10), launch(12, 1), kernel("gemm", 20, 100, 1)),
        *(event("aten::relu_", 30, 10), launch(32, 2), kernel("clamp", 120, 20, 2)),
        *(event("record_param_comms", 50, 10), event("nccl:all_reduce", 51, 8, "user_annotation")),
        *(launch(52, 3), kernel("ncclKernel_AllReduce", 140, 300, 3, stream=20)),
        event("record_param_comms", 70, 5),
        *(event("aten::mm", 80, 10), launch(82, 4), kernel("gemm", 440, 100, 4)),
    ]
    info = {"backend": "nccl", "rank": 0, "world_size": 2}
    return execution_trace(folder / "et.json", nodes), profiler_trace(
        folder / "kineto.json", events, distributedInfo=info
    )
