"""Damage to inputs, by byte and by structure, and what must hold however an input is damaged."""

import copy
import gzip
import json
import warnings

from google.protobuf.internal.encoder import _VarintBytes as varint

import torchtwin
from torchtwin.errors import TorchtwinError
from torchtwin.formats.chakra import read_varint
from torchtwin.formats.schemas import chakra_pb2
from torchtwin.twin import file as twin_file

NUMBERS = [0, 1, -1, 2, 7, 4097, 2**20, 2**31, 2**53, 2**63 - 1, -(2**63), 2**64, 10**30, 0.5, 1e-300, 1e308]
WORDS = [
    "",
    "nan",
    "inf",
    "-1",
    "9" * 40,
    "[]",
    "[-1, -1]",
    "[0]",
    "[1, ..., 9]",
    "True",
    "1e999",
    "1j",
    "<None>",
]
WORDS += [
    "<Tensor>",
    "TensorList",
    "ScalarList",
    "GenericList[Tensor(float)]",
    "Tensor(bool)",
    "meta",
    "\0",
    "a\nb",
]
WORDS += [
    "c10d::wait",
    "cuda::record_event",
    "c10d::send",
    "record_param_comms",
    "ProfilerStep#1",
    "aten::view",
]
SHAPES = [
    None,
    True,
    [],
    [[]],
    {},
    [0],
    [2**40, 2**40],
    [1] * 40,
    [1] * 65,
    [[2, 3]],
    ["<Tensor>", "cpu"],
    [1, 2, 0, 1, 4, "cpu"],
]
PIECES = [
    b"{",
    b"}",
    b"[",
    b"]",
    b",",
    b'"',
    b"\\",
    b"\0",
    b"\xff",
    b"},{",
    b"}]",
    b"-",
    b"e9",
    b"NaN",
    b"\x80\x01",
]


def damaged_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.randint(1, 3)):
        at = random.randrange(len(data) + 1)
        other = random.randrange(len(data) + 1)
        pieces = [b"", random.choice(PIECES), bytes([random.randrange(256)]), data[other : other + 200]]
        data[at : at + random.choice([0, 1, 1, 1, 30, len(data)])] = random.choice(pieces)
    return bytes(data)


def damaged_json(data, random):
    """Values are replaced by odd ones or by others from the same file, which keeps most of them plausible."""
    document = json.loads(data)
    places = list(_places(document))
    for _ in range(random.randint(1, 6)):
        holder, key = random.choice(places)
        if isinstance(holder, list) and key >= len(holder):
            continue
        alike = [each[own] for each, own in places if own == key and isinstance(each, dict) and own in each]
        odd = random.choice([NUMBERS, WORDS, SHAPES, alike or NUMBERS, alike or WORDS])
        action = random.randrange(8)
        if action == 0 and isinstance(holder, list):
            holder.insert(key, copy.deepcopy(random.choice(holder)))
        elif action == 1:
            holder.pop(key) if isinstance(holder, list) else holder.pop(key, None)
        else:
            holder[key] = copy.deepcopy(random.choice(odd))
    return json.dumps(document).encode()


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


def damaged_chakra(data, random):
    at, nodes = sum(read_varint(data, 0)), []
    while at < len(data):
        length, start = read_varint(data, at)
        nodes.append(chakra_pb2.Node.FromString(data[start : (at := start + length)]))
    counts = [0, 1, 2, 7, 2**31, 2**63 - 1, 2**64 - 1]
    for _ in range(random.randint(1, 6)):
        node, other, action = random.choice(nodes), random.choice(nodes), random.randrange(6)
        if action == 0:
            setattr(node, random.choice(["id", "duration_micros"]), random.choice([other.id, *counts]))
        elif action == 1:
            node.name, node.type = random.choice([other.name, *WORDS]), random.randrange(9)
        elif action == 2:
            random.choice([node.ctrl_deps, node.data_deps]).insert(0, other.id)
        elif action == 3:
            side, field = (
                random.choice([node.inputs, node.outputs]),
                random.choice(["values", "shapes", "types"]),
            )
            text = damaged_bytes(getattr(random.choice([side, other.inputs]), field).encode(), random)
            setattr(side, field, text.decode(errors="replace"))
        else:
            names = "rf_id is_cpu_op stream tid comm_type comm_size comm_dst pg_name op_schema scope"
            values = {"bool": [True, False], "int64": [-1, *counts[:-1]], "bytes": [b"\xff"], "string": WORDS}
            kind = random.choice(list(values))
            node.attr.add(
                name=random.choice(names.split(" ")), **{f"{kind}_val": random.choice(values[kind])}
            )
    encoded = [message.SerializeToString() for message in [chakra_pb2.Metadata(version="0.0.4"), *nodes]]
    return b"".join(varint(len(message)) + message for message in encoded)


def damaged(data, random):
    action = random.randrange(10)
    if action == 0:
        return damaged_bytes(gzip.compress(data, 1, mtime=0), random)
    if action < 3:
        return damaged_bytes(data, random)
    return damaged_json(data, random) if data.lstrip(b" ")[:1] in b"[{" else damaged_chakra(data, random)


def exercise(paths, folder, salvage):
    """Each command gives a result, or an error that names the input. What `convert` wrote can be read."""
    try:
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            torchtwin.show(paths, salvage=salvage).to_json()
            for name in ("out.twin", "out.pftrace", "out.et"):
                torchtwin.convert(paths, folder / name, salvage=salvage, force=True)
    except TorchtwinError as error:
        assert any(path.name in str(error) for path in paths), error
        return False
    twin_file.load(folder / "out.twin")
    try:
        torchtwin.estimate(folder / "out.twin", "h100-sxm").to_json()
    except TorchtwinError as error:
        assert "shapes" in str(error) or "no op" in str(error), error
    return True
