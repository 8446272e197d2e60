"""Whatever Python can parse, and whatever a run says of it, the rules give findings and rewrites that parse."""

import ast
import copy
import os
import random
from pathlib import Path

import pytest

from torchtwin.diagnosis.candidates import find_candidates
from torchtwin.diagnosis.patch import Patch
from torchtwin.diagnosis.protocol import Kind, Sighting
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.files import SourceFile
from torchtwin.diagnosis.source.project import Project

SEEDS = int(os.environ.get("FUZZ_SEEDS", 12))
STEPS = [
    "t = 0.0\nfor x in loader:\n    loss = model(x.to(device)).sum()\n    loss.backward()\n    t += loss.item()",
    "out = []\nfor i in range(len(h)):\n    n = int(lengths[i])\n    out.append(h[i, n - 1])\nout = torch.stack(out)",
    "get = lambda k: h[k][index[k]]\ny = torch.stack([get(i) for i in torch.arange(8).long()])",
    "y = [index[i, j].item() for i in range(8) for j in range(4)] + [int(v) for v in lengths]",
    "out = None\nfor k in range(5):\n    out = h if out is None else torch.cat([out, h], 2)",
    "for k, a in enumerate(h):\n    if k == 0:\n        out = a\n    else:\n        out = torch.cat((out, a), 1)",
    "n = h.shape[1]\npe = torch.zeros(n, 3)\npe[:, 0] = torch.arange(n).sin()\ny = h + pe.to(device)",
    "x = torch.ones(len(h))\nx = x.to(device)\ny = torch.tensor([np.zeros(3) for _ in h]), torch.zeros(3).cuda()",
    "loader = DataLoader(TensorDataset(h), 16, shuffle=True)\nother = DataLoader(data, batch_size=2, num_workers=0)",
    "if torch.isnan(h).any():\n    torch.cuda.synchronize()\ny = torch.from_numpy(h[h > 0].cpu().numpy())[[0, 1]]",
]
AROUND = [
    "(z := {})", "(lambda: {})()", "[*{}]", "f'{{{}}}'", "({} if h else None)", "(yield {})", "{}()", "{}[...]",
    "(k for k in {})", "{{0: {}}}", "-{}", "(not {})", "({} + 1)", "g(*{}, **h)", "é({}, 'ü')", "({} or 0)",
]  # fmt: skip
KINDS = [
    Kind("tensor", 0, "int64", 1, True, False), Kind("tensor", 1, "int64", 8, True, False), Kind("int"),
    Kind("tensor", 3, "float32", 99, False, True), Kind("list", 2, "float32", 9999, leaf="array"), Kind(),
]  # fmt: skip
HEADER = """\
import numpy as np, torch
from torch.utils.data import DataLoader, TensorDataset
class Net(torch.nn.Module):
    def forward(self, h, lengths, index):
        pass
"""


def mutated(body, rng):
    tree = ast.parse(HEADER)
    function = tree.body[-1].body[0]
    function.body = ast.parse(body).body
    for _ in range(rng.randint(1, 3)):
        nodes = [node for statement in function.body for node in ast.walk(statement)]
        fields = [(node, *field) for node in nodes for field in ast.iter_fields(node) if field[1]]
        node, name, value = rng.choice(fields)
        place = rng.randrange(len(value)) if isinstance(value, list) else None
        old = value if place is None else value[place]
        if place is not None and rng.random() < 0.4:
            del value[place]
        elif isinstance(old, ast.expr):
            other = rng.choice([each for each in nodes if isinstance(each, ast.expr)])
            wrapped = ast.Name(rng.choice(AROUND).format(ast.unparse(old)))
            new = copy.deepcopy(other) if rng.random() < 0.5 else wrapped
            setattr(node, name, new) if place is None else value.__setitem__(place, new)
    text = ast.unparse(tree)
    compile(text, "net.py", "exec")
    return text.replace("    ", rng.choice(["    ", "\t"])).replace(
        "\n", rng.choice(["\n", "\r\n", "  # é\n"])
    )


def as_if_run(project, rng):
    """What the source suggests, with some of it overturned."""
    guess, seen = Facts(project), {}
    for node in (each for each in project.files[0].nodes if isinstance(each, ast.expr)):
        kind = guess.kind(node)
        if rng.random() < (0.1 if kind.type not in ("tensor", "other") else 0.7):
            kind = rng.choice(KINDS[:2] + KINDS[3:4] if kind.type == "tensor" else KINDS)
        span = node.lineno, node.col_offset, node.end_lineno, node.end_col_offset
        seen[span] = Sighting(kind, rng.choice([3, 300, 300]), 3)
    return Facts(project, {"net.py": seen}, 3)


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@pytest.mark.parametrize("number", range(len(STEPS)))
def test_mutated_steps(number):
    found = 0
    for seed in [*range(SEEDS), 24, 50, 136]:  # These once failed.
        rng = random.Random(f"{number} {seed}")
        try:
            text = mutated(STEPS[number], rng)
        except (SyntaxError, ValueError, IndexError):
            continue
        project = Project([SourceFile(Path("net.py"), text.encode())])
        try:
            for candidate in find_candidates(Facts(project)) + find_candidates(as_if_run(project, rng)):
                found += bool(candidate.finding().code)
                Patch([candidate]).contents()
        except Exception as error:
            error.add_note(f"seed {seed}:\n{text}")
            raise
    assert found
