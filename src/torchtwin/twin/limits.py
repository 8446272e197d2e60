"""How large a twin may be. Each limit lies above real jobs, and keeps a small file from asking for endless work."""

MAX_UNPACKED_BYTES = 4 << 30
MAX_PACKING_RATIO = 250
"""Of a file that unpacks to more than FREELY_UNPACKED_BYTES. The writer pads a file that would pack tighter."""
FREELY_UNPACKED_BYTES = 8 << 20

MAX_RANKS = 1 << 20
MAX_STEPS = 100_000
"""Of one rank."""
MAX_STORED_STEPS = 1 << 21
"""Over all ranks, which may share them."""
MAX_OPS = 20_000_000
"""Of one step, with its repeats spelled out; so is MAX_OPERANDS."""
MAX_OPERANDS = 100_000_000
MAX_REPEATED_OPS = 100_000_000
"""What repeats add, over all the programs of a twin."""
MAX_REPEAT_DEPTH = 16
MAX_SCOPE_DEPTH = 2000
MAX_LANES = 1 << 16
"""Threads, and streams, that the ops of a step run on."""

MAX_WRITTEN_ARGUMENTS = 1024
MAX_TENSOR_BYTES = 1 << 50
"""Also of a storage, and of a collective's buffer."""
MAX_NAME_LENGTH = 1 << 16
MAX_TIME_US = 1e13
"""About 116 days."""
