"""`torch.cuda` and its neighbours, answering alike on every build of PyTorch and never reaching a driver."""

import importlib
import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, update_wrapper
from typing import Any, NoReturn

import torch
import torch.backends.cudnn

from torchtwin.fake_cuda.generators import DefaultGenerator
from torchtwin.fake_cuda.gpus import Event, Gpus, Stream
from torchtwin.fake_cuda.graphs import graph_answers
from torchtwin.fake_cuda.notices import Unsupported
from torchtwin.fake_cuda.placement import Device
from torchtwin.patches import Function, Patches, returning
from torchtwin.torch_private.allocator import GET_SETTINGS, SET_SETTINGS

_LEFT_AS_THEY_ARE = ("stream", "check_error", "make_graphed_callables")
_DO_NOTHING = """init _lazy_init _lazy_call ipc_collect manual_seed manual_seed_all seed seed_all empty_host_cache
    set_sync_debug_mode reset_accumulated_memory_stats _sleep
    reset_accumulated_host_memory_stats reset_peak_host_memory_stats _record_memory_history _dump_snapshot"""
_CONSTANTS = {
    "is_available can_device_access_peer": True,
    "_is_in_bad_fork": False,
    "utilization memory_usage temperature power_draw clock_rate get_sync_debug_mode initial_seed": 0,
    "memory_summary list_gpu_processes": "torchtwin fake GPU",
    "get_allocator_backend": "native",
    "memory_snapshot": [],
    _DO_NOTHING: None,
}


def answer_for_cuda(patches: Patches, gpus: Gpus) -> None:
    cuda: Any = torch.cuda
    answers = {name: returning(value) for names, value in _CONSTANTS.items() for name in names.split()}
    answers |= (
        _devices(gpus)
        | _memory(gpus)
        | _allocator(patches)
        | _random_states(gpus)
        | gpus.questions.answers()
        | graph_answers(patches, gpus)
    )
    for name in {*cuda.__all__} - {*answers, *_LEFT_AS_THEY_ARE}:
        if inspect.isfunction(getattr(cuda, name, None)):
            answers[name] = _lacking(name)
    for module in (
        cuda,
        cuda.memory,
        cuda.random,
        cuda.streams,
        cuda.graphs,
        torch.accelerator,
        torch.accelerator.memory,
    ):
        for name in answers.keys() & vars(module).keys():
            answer = answers[name]
            # torch.compile's tables need a function of its own under each name.
            own = (
                answer if isinstance(answer, type) else update_wrapper(partial(answer), getattr(module, name))
            )
            patches.set(module, name, own)
    patches.set(cuda, "_initialized", True)
    generators = tuple(DefaultGenerator(Device("cuda", index)) for index in range(gpus.count))
    patches.set(cuda, "default_generators", generators)
    patches.set(torch.accelerator, "device_index", cuda.device)
    patches.set(
        torch.accelerator, "synchronize", lambda device=None: cuda.synchronize()
    )  # as that is recorded
    patches.set(torch, "Stream", Stream)
    patches.set(torch, "Event", Event)
    patches.set(torch._C, "_get_accelerator", returning(Device("cuda")))
    importlib.import_module("torch.utils.flop_counter")  # told of CUDA, it warns that Triton is missing
    is_amd = gpus.identity.is_amd
    patches.set(torch.version, "cuda", None if is_amd else torch.version.cuda or "12.8")
    patches.set(torch.version, "hip", torch.version.hip or "7.0.0" if is_amd else None)
    torch.get_device_module.cache_clear()
    patches.callback(torch.get_device_module.cache_clear)
    _answer_for_libraries(patches)


def _answer_for_libraries(patches: Patches) -> None:
    backends: Any = torch.backends
    cuda: Any = torch.cuda
    for name in ("is_built", "is_flash_attention_available"):
        patches.set(backends.cuda, name, returning(True))
    for name, value in {"is_available": True, "_init": True, "version": 91000}.items():
        patches.set(backends.cudnn.m, name, returning(value))
    for verb in ("get", "set"):  # `cudnn.flags` calls these, and a CPU build lacks them
        patches.set(torch._C, f"_cuda_{verb}_cudnn_benchmark_limit", returning(10))
    patches.set(torch, "_use_cudnn_rnn_flatten_weight", returning(False))
    patches.set(cuda.nccl, "version", returning((2, 27, 5)))
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        patches.set(cuda.nvtx, name, returning(0))
    for name in ("start", "stop"):
        patches.set(cuda.profiler, name, returning(None))
    # DTensor moves the generator's offset round a random operator, which makes no difference here.
    if shifting := getattr(importlib.import_module("torch._prims.rng_prims"), "run_dtensor_rng_op", None):
        patches.set(
            type(shifting), "__call__", lambda _, start, end, op, *args, **kwargs: op(*args, **kwargs)
        )
    # On seeing a GPU, Hugging Face's `kernels` would download compiled kernels, which cannot run here.
    patches.set_variables({"DISABLE_KERNEL_MAPPING": "1"})
    patches.set(torch.autograd.profiler, "emit_nvtx", returning(nullcontext()))
    patches.wrap(torch.autograd.profiler.profile, "__init__", _profiling_the_host)


def _profiling_the_host(initialise: Function) -> Function:
    """Asked for CUDA's activity, the script's own profiler would print a backtrace at every operator."""

    def initialised(*args: Any, **kwargs: Any) -> None:
        kwargs.pop("use_cuda", None)
        initialise(*args, **kwargs | {"use_device": None, "use_cpu": True})

    return initialised


def _devices(gpus: Gpus) -> dict[str, Any]:
    def set_device(device: Any) -> None:
        gpus.exchange_device(device)
        gpus.was_chosen = True

    properties = list(
        map(gpus.questions.properties, range(gpus.count))
    )  # Dynamo could not trace their making.

    return {
        "device_count": lambda: gpus.count,
        "current_accelerator": returning(Device("cuda")),
        **dict.fromkeys(
            ("current_device", "current_device_index", "current_device_idx"), lambda: gpus.current
        ),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), set_device),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), gpus.exchange_device),
        # DeviceMesh picks a rank's GPU for it unless this says that the script has begun to use one.
        "is_initialized": lambda: gpus.was_chosen or gpus.memory.device_usage.peak > 0,
        "get_device_properties": lambda device=None: properties[gpus.index_or_current(device) % gpus.count],
        "Stream": Stream,
        "Event": Event,
        "default_stream": gpus.default_stream,
        "current_stream": gpus.current_stream,
        "set_stream": gpus.set_stream,
        "synchronize": lambda device=None: gpus.wait("torch.cuda.synchronize"),
        "empty_cache": lambda: gpus.wait("torch.cuda.empty_cache"),
    }


def _memory(gpus: Gpus) -> dict[str, Any]:
    usage = gpus.memory.device_usage

    def reset(device: Any = None) -> None:
        usage.peak = usage.now

    def statistics(device: Any = None) -> dict[str, int]:
        pools, moments = (
            ("allocated", "reserved", "active", "requested"),
            {"current": usage.now, "peak": usage.peak},
        )
        return defaultdict(int, {f"{p}_bytes.all.{m}": value for p in pools for m, value in moments.items()})

    def free_and_total(device: Any = None) -> tuple[int, int]:
        gpus.questions.note("memory")
        return max(gpus.identity.memory_bytes - usage.now, 0), gpus.identity.memory_bytes

    answers: dict[str, Any] = {"memory_stats": statistics, "reset_peak_memory_stats": reset}
    for kind in ("allocated", "reserved", "cached"):
        answers[f"memory_{kind}"] = lambda device=None: usage.now
        answers[f"max_memory_{kind}"] = lambda device=None: usage.peak
        answers[f"reset_max_memory_{kind}"] = reset
    answers["mem_get_info"] = answers["get_memory_info"] = free_and_total
    answers["device_memory_used"] = answers["memory_allocated"]
    return answers


def _allocator(patches: Patches) -> dict[str, Any]:
    """Its settings are only kept, for the twin."""
    settings, fractions = list[str](), [1.0]
    patches.set(torch._C, SET_SETTINGS, settings.append)
    patches.set(torch._C, GET_SETTINGS, lambda: ",".join(settings))
    return {
        "_set_allocator_settings": lambda env: settings.append(env),
        "set_per_process_memory_fraction": lambda fraction, device=None: fractions.append(fraction),
        "get_per_process_memory_fraction": lambda device=None: fractions[-1],
    }


def _random_states(gpus: Gpus) -> dict[str, Any]:
    """Random numbers come from the host's generator. This state is only handed back and forth."""
    state = bytearray(16)

    def get_state(device: Any = None) -> torch.Tensor:
        return torch.tensor(list(state), dtype=torch.uint8, device="cpu")

    def set_state(new_state: torch.Tensor, device: Any = None) -> None:
        state[:] = new_state.tolist()

    return {
        "get_rng_state": get_state,
        "set_rng_state": set_state,
        "get_rng_state_all": lambda: [get_state() for _ in range(gpus.count)],
        "set_rng_state_all": returning(None),
    }


def _lacking(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(
            f"the fake device has no torch.cuda.{name}. It needs a real driver. Skip that call for the capture."
        )

    return refuse
