"""Linux's Landlock, which refuses any write that gets past the private view."""

import os
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress

from torchtwin.agent.view.seccomp import forbid_new_privileges, syscall

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE, _MOVE, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = 0b1_1111_1111_0000


def confine_this_thread(writable: Iterable[str], *, truncating: bool) -> bool:
    """For good, and with every process that it starts. Whether the system can.

    To watch for `truncating`, the kernel walks the path of every file that is opened, even for reading.
    """
    try:
        version = syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return False
    of_files = _WRITE | (_TRUNCATE if truncating and version >= 3 else 0)
    rights = of_files | _REMOVE_AND_MAKE | (_MOVE if version >= 2 else 0)
    ruleset = syscall(_CREATE_RULESET, struct.pack("Q", rights), 8, 0)
    for path in writable:
        with suppress(OSError):  # it does not exist, or is a pipe
            descriptor = os.open(path, os.O_PATH)
            granted = rights if stat.S_ISDIR(os.fstat(descriptor).st_mode) else of_files
            syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", granted, descriptor), 0)
    forbid_new_privileges()
    syscall(_RESTRICT_SELF, ruleset, 0)
    return True
