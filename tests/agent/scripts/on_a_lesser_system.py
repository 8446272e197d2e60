"""Runs a command where seccomp's one listener is taken, as on WSL; with `bare`, without Landlock too."""

import ctypes
import errno
import os
import platform
import struct
import subprocess
import sys

from torchtwin.agent.view import seccomp

verdict = 0x50000 | errno.ENOSYS if sys.argv[1] == "bare" else 0x7FFF0000
code = [(0x20, 0, 0, 0), (0x15, 0, 1, 444), (0x06, 0, 0, verdict), (0x06, 0, 0, 0x7FFF0000)]
instructions = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in code))
seccomp.forbid_new_privileges()
program = struct.pack("HP", len(code), ctypes.addressof(instructions))
listener = seccomp.syscall({"x86_64": 317, "aarch64": 277}[platform.machine()], 1, 8, program)
status = subprocess.run(sys.argv[2:]).returncode
os.close(listener)
sys.exit(status)
