"""Writing a twin as Chakra files, one for each rank.

- Each op is a host node, and each kernel a device node. Times are whole microseconds.
- `data_deps` hold a kernel's launch and the true dependencies between tensors: a read after a write, and a write
  after a read or a write. `ctrl_deps` hold the order of the host and of each stream. A node names only earlier
  nodes. Chakra's version 3 feeder follows both kinds.
- `comm_size` is the bytes that the rank puts in.
- The file's metadata holds the rank's twin, without its host name and command, so torchtwin reads it back without
  loss. That includes module names and the short names of source files: add `--anonymize` before you hand it out.
"""

import hashlib
import io
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf import proto

from torchtwin import progress
from torchtwin.formats.chakra import messages
from torchtwin.formats.chakra.graph import Graph
from torchtwin.formats.chakra.groups import GROUPS_FILE
from torchtwin.formats.schemas import chakra_pb2
from torchtwin.twin import Interned, Rank, Twin
from torchtwin.twin import file as twin_file
from torchtwin.twin.redaction import redacted

VERSION = "0.0.4"


def write_chakra(twin: Twin, folder: Path, prefix: str = "chakra") -> list[Path]:
    """Write each rank's typical step as PREFIX.RANK.et, and the process groups. Returns the files."""
    twin = redacted(twin)
    # Simulators want numbers for groups, with 0 for the whole job.
    everyone = tuple(range(twin.world_size))
    groups = Interned[tuple[tuple[int, ...], str]]([(everyone, "")])
    paths: list[Path] = []
    for rank in twin.ranks:
        progress.report("writing Chakra files", len(paths), len(twin.ranks))
        names = [
            str(groups.number((group.ranks, "" if group.ranks else group.name))) for group in rank.groups
        ]
        paths.append(folder / f"{prefix}.{rank.rank}.et")
        paths[-1].write_bytes(_encode(twin, rank, names))
    if any(rank.groups for rank in twin.ranks):
        paths.append(folder / GROUPS_FILE)
        paths[-1].write_text(
            json.dumps({number: ranks for number, (ranks, _) in enumerate(groups.values)}) + "\n"
        )
    return paths


def _encode(twin: Twin, rank: Rank, group_names: list[str]) -> bytes:
    nodes = b"".join(map(_framed, Graph(rank, group_names).nodes()))
    metadata = chakra_pb2.Metadata(version=VERSION)
    # Chakra has no place for strides, overloads, scopes or other steps, so the rank's twin rides along.
    environment = msgspec.structs.replace(twin.environment, host=None, command=())
    packed = twin_file.encode(replace(twin, ranks=(rank,), environment=environment))
    own = {messages.TWIN_ATTRIBUTE: packed, messages.DIGEST_ATTRIBUTE: hashlib.sha256(nodes).hexdigest()}
    messages.set_attributes(metadata, schema=f"1.0.2-chakra.{VERSION}", **own)  # type: ignore[arg-type]
    return _framed(metadata) + nodes


def _framed(message: Any) -> bytes:
    stream = io.BytesIO()
    proto.serialize_length_prefixed(message, stream)
    return stream.getvalue()
