"""Making `flash_attn` and `flash_attn_interface` importable, whether or not they are installed.

The stand-ins are real folders with metadata, so every way of looking for a package finds them, and so do the
workers that a script spawns.
"""

import importlib
import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtwin.errors import Notice, TorchtwinError
from torchtwin.fake_cuda import flash
from torchtwin.fake_cuda.gpus import Gpus
from torchtwin.fake_cuda.overrides import Overrides
from torchtwin.patches import Function, Patches

VARIABLE = "TORCHTWIN_FLASH_ATTN"
_FOLDER = Path(__file__).with_name("packages")
_MODULES = {2: "flash_attn", 3: "flash_attn_interface"}


def offer_flash_attention(overrides: Overrides, patches: Patches, gpus: Gpus) -> None:
    importlib.import_module("torch.nn.attention.varlen")
    overrides.add("torch_attn::_varlen_attn", _varlen)
    installed = {version for version, name in _MODULES.items() if _is_installed(name)}
    for version in _wanted(installed, gpus):
        folder = str(_FOLDER / f"flash{version}")
        sys.path.insert(0, folder)
        patches.callback(_withdraw, folder, _MODULES[version])
        if version not in installed:
            gpus.notices.stand_ins[version] = Notice(
                "flash-attention-assumed",
                f"FlashAttention {version} is not installed here, and was stood in for. If the real job lacks it "
                f"too and falls back to other code, capture with {VARIABLE}=none, or =2 or =3 for only that one.",
            )


def _varlen(call: Function, q: Tensor, k: Tensor, v: Tensor, *args: Any) -> Any:
    if not flash.is_3_active():
        return call(q, k, v, *args)
    given = dict(enumerate(args))  # Releases differ in how many there are, and defaults are left out.
    how = flash.settings(
        3, given.get(4, False), given.get(6) or (-1, -1), packing=args[:4], used=given.get(8)
    )
    return *flash.attend(how, q, k, v), q.new_empty(2, dtype=torch.uint64)


def _wanted(installed: set[int], gpus: Gpus) -> set[int]:
    """Where one is installed, this is taken to be the job's own environment, and the other to be left out of it."""
    text = os.environ.get(VARIABLE, "").lower()
    if not text:
        major = gpus.identity.capability[0]
        runs = {2: major >= 8, 3: major in (8, 9) and not gpus.identity.is_amd}
        return installed or {version for version in _MODULES if runs[version]}
    if text not in ("none", "2", "3", "2,3"):
        raise TorchtwinError(f"{VARIABLE} is {text!r}. Use none, 2, 3 or 2,3.")
    return installed | {version for version in _MODULES if str(version) in text}


def _is_installed(name: str) -> bool:
    """FlashAttention 4 alone makes a `flash_attn` with no code of its own."""
    spec = PathFinder.find_spec(name)
    return spec is not None and spec.origin is not None


def _withdraw(folder: str, package: str) -> None:
    sys.path.remove(folder)
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and str(getattr(module, "__file__", "")).startswith(folder):
            del sys.modules[name]
