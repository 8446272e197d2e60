"""Linux's Landlock, which holds even native code and shell commands to the folders that they may write in."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITES = 0b1_1111_1111_0010
"""Writing a file, and removing or making any kind of entry."""
_LATER_RIGHTS = {2: 1 << 13, 3: 1 << 14}
"""Moving between folders and truncating, by the version that brought them."""


@cache
def version() -> int:
    """0 where the system has no Landlock."""
    return max(_call(_CREATE_RULESET, None, 0, _ASK_VERSION), 0) if sys.platform == "linux" else 0


def confine_this_thread(writable: Iterable[Path]) -> bool:
    """For good, and with every process that it starts. Other threads stay free. Whether it worked."""
    if not version():
        return False
    rights = _WRITES | sum(right for since, right in _LATER_RIGHTS.items() if version() >= since)
    ruleset = _call(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    if ruleset < 0:
        return False
    try:
        for folder in filter(Path.is_dir, writable):
            descriptor = os.open(folder, os.O_PATH)
            _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
        ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        return _call(_RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)


def _call(number: int, *arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    return int(ctypes.CDLL(None).syscall(*words))
