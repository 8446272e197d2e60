"""The user's files: reading what people type, with its units, and writing outputs whole and never over an input."""

from torchtwin.files.ledger import PathLike
from torchtwin.files.outputs import atomic_file, atomic_folder, atomic_siblings, check_output, replace_files

__all__ = ["PathLike", "atomic_file", "atomic_folder", "atomic_siblings", "check_output", "replace_files"]
