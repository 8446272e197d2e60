"""How traces spell dtypes and enums, and what the names of their events mean."""

import re
from enum import IntEnum
from functools import lru_cache

from torchtwin.ops import Argument, Symbol
from torchtwin.twin import Phase

# In the order of c10::ScalarType.
_DTYPES = (
    "uint8 int8 int16 int32 int64 float16 float32 float64 complex32 complex64 complex128 bool qint8 quint8 "
    "qint32 bfloat16 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16 float8_e5m2 float8_e4m3fn "
    "float8_e5m2fnuz float8_e4m3fnuz uint16 uint32 uint64 uint1 uint2 uint3 uint4 uint5 uint6 uint7 "
    "int1 int2 int3 int4 int5 int6 int7 float8_e8m0fnu float4_e2m1fn_x2"
)
_LAYOUTS = "strided sparse_coo sparse_csr _mkldnn sparse_csc sparse_bsr sparse_bsc jagged"
_MEMORY_FORMATS = "contiguous_format preserve_format channels_last channels_last_3d"
_QSCHEMES = "per_tensor_affine per_channel_affine per_tensor_symmetric per_channel_symmetric"
ENUMS = {
    "d": [Symbol("dtype", name) for name in _DTYPES.split()],
    "y": [Symbol("layout", name) for name in _LAYOUTS.split()],
    "m": [Symbol("memory_format", name) for name in _MEMORY_FORMATS.split()],
    "q": [Symbol("qscheme", name) for name in _QSCHEMES.split()],
}
"""By the letters of `schemas.py`."""

CPP_TYPES = {
    "float32": ("float",),
    "float64": ("double",),
    "float16": ("c10::Half",),
    "bfloat16": ("c10::BFloat16",),
    "int64": ("long int", "long", "long long", "long long int", "__int64", "int64_t"),
    "int32": ("int",),
    "int16": ("short int", "short"),
    "int8": ("signed char", "char"),
    "uint8": ("unsigned char", "byte"),
    "uint16": ("short unsigned int", "unsigned short"),
    "uint32": ("unsigned int",),
    "uint64": ("long unsigned int", "unsigned long", "unsigned long long"),
    "complex32": ("c10::complex<c10::Half>", "ComplexHalf"),
    "complex64": ("c10::complex<float>", "ComplexFloat"),
    "complex128": ("c10::complex<double>", "ComplexDouble"),
}


def _plain(name: str) -> str:
    return re.sub(r"c10::|struct |class ", "", name).lower().strip()


_BY_CPP_NAME = {name: name for name in _DTYPES.split()} | {
    _plain(spelling): dtype for dtype, spellings in CPP_TYPES.items() for spelling in spellings
}


@lru_cache(maxsize=256)
def dtype_named(name: str) -> str | None:
    """From a C++ type ("c10::Half") or a ScalarType's name ("Half")."""
    return _BY_CPP_NAME.get(_plain(name))


def as_kind(value: Argument, kind: str) -> Argument:
    """A plain value as the schema means it: the number of an enum becomes its name."""
    names = ENUMS.get(kind[:1], ())
    if type(value) is int and 0 <= value < len(names):
        return names[value]
    if type(value) is int and kind[:1] in ("f", "e"):
        return float(value)
    return bool(value) if type(value) is int and kind[:1] == "b" else value


class Role(IntEnum):
    """What an event is. Those up to FUNCTION can be ops."""

    OPERATOR = 0
    COMPOSITE = 1
    COLLECTIVE = 2
    FUNCTION = 3
    """It has no schema, but may do work of its own: a custom autograd function, or a Triton kernel."""
    LABEL = 4
    AUTOGRAD = 5
    COMPILED = 6
    MODULE = 7
    STEP = 8
    SUBCLASS = 9
    """Python took over the operator around it, as DTensor does."""
    IGNORED = 10
    LAUNCH = 11
    """From here on, calls of the device's runtime."""
    GRAPH_LAUNCH = 12
    SYNCHRONIZE = 13
    EVENT = 14


AUTOGRAD_PREFIX = "autograd::engine::evaluate_function: "
MODULE_PREFIX = "nn.Module: "

_ROLES = {
    Role.STEP: r"ProfilerStep#\d+$",
    Role.IGNORED: r"\[pytorch\|profiler\||## process_group:init|profiler::_record_function"
    r"|(aten::)?(detach_|requires_grad_|retain_grad|set_data|_version)$|detach$",
    Role.SUBCLASS: r"Python(Subclass|DispatchMode)$",
    Role.COLLECTIVE: r"record_param_comms$|(nccl|gloo|xccl|ucc|mpi|hccl):[a-z_]|c10d::(?!check_for_nan)"
    r"|_?c10d_functional(_autograd)?::(?!_wrap)",
    Role.MODULE: re.escape(MODULE_PREFIX),
    Role.AUTOGRAD: re.escape(AUTOGRAD_PREFIX) + r"|\w+Backward\d+$|torch::autograd::(?!CppNode)",
    Role.COMPILED: r"Torch-Compiled Region|CompiledFunction(Backward)?$|## Call CompiledFxGraph",
}
_ROLE = re.compile("|".join(f"(?P<{role.name}>{pattern})" for role, pattern in _ROLES.items()))
_RUNTIME_ROLE = re.compile(
    r"(?P<GRAPH_LAUNCH>GraphLaunch)|(?P<SYNCHRONIZE>(Device|Stream|Event|Ctx|Thread)Synchronize)"
    r"|(?P<EVENT>EventRecord|StreamWaitEvent)|(?P<LAUNCH>Launch(?!HostFunc)|Mem(cpy|set)|[eE]nqueue)"
)
_PHASE = re.compile(
    r"(?P<OPTIMIZER>Optimizer\.(step|zero_grad)#)|(?P<LOADING>enumerate\(Data(Loader|Pipe)\))"
    r"|(?P<BACKWARD>autograd::engine::|torch::autograd::|\w+Backward\d*$|torch\.distributed\.ddp\.reducer::)"
)


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


ALLOCATIONS = _aten("empty empty_like empty_strided new_empty new_empty_strided resize_")
SPARSE_CONSTRUCTOR = "aten::_sparse_coo_tensor_with_dims_and_tensors"
PREPARATIONS = ALLOCATIONS | _aten(
    "zeros zeros_like new_zeros zero_ fill_ select slice as_strided view _reshape_alias detach lift_fresh "
    "_local_scalar_dense unsqueeze squeeze t transpose permute expand alias record_stream"
)
"""What a hand-written kernel's wrapper calls around the kernel."""
IDLE_COMPOSITES = _aten(
    "to contiguous type_as dropout dropout_ feature_dropout feature_dropout_ alpha_dropout flatten reshape "
    "resolve_conj resolve_neg conj conj_physical real data pin_memory coalesce to_dense broadcast_tensors "
    "atleast_1d atleast_2d atleast_3d sum_to_size positive"
)
"""Composite operators that did nothing if they called nothing."""


@lru_cache(maxsize=1 << 14)
def role_named(name: str, *, label: bool) -> Role:
    """`label` says that the trace marks the event as the user's own."""
    if match := _ROLE.match(name):
        return Role[match.lastgroup or ""]
    if label:
        return Role.LABEL
    return Role.OPERATOR if re.fullmatch(r"\w+::\w+(\.\w+)?", name) else Role.FUNCTION


def runtime_role(name: str) -> Role:
    match = _RUNTIME_ROLE.search(name)
    return Role[match.lastgroup or ""] if match else Role.IGNORED


def phase_named(name: str) -> Phase | None:
    match = _PHASE.match(name)
    return Phase[match.lastgroup or ""] if match else None
