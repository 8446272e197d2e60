"""What the architecture promises, beyond the import contracts in pyproject.toml."""

import ast
import pkgutil
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import torchtwin
from torchtwin import torch_private

SOURCE = Path(torchtwin.__file__).parent
MAY_USE_PRIVATE_APIS = (
    "torch_private/",
    "replayer/runtime/",
    *(f"fake_cuda/{name}.py" for name in ("tensor_api", "cuda_api", "tracing", "inductor")),
)
# Operators whose names begin with an underscore are documented, and as stable as any.
PRIVATE = re.compile(r"^torch(?!\.ops|\._foreach_)(\.\w+)*\._[a-zA-Z]|\._(schema|cdata|op_dk)$")


def private_names(code):
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Attribute):
            names = [ast.unparse(node)]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names = [f"{getattr(node, 'module', '')}.{each.name}".lstrip(".") for each in node.names]
        else:
            continue
        yield from filter(PRIVATE.search, names)


@pytest.mark.parametrize(
    "code", ["torch._C.x", "from torch.utils._pytree import y", "import torch._dynamo", "op._schema"]
)
def test_a_private_name_is_noticed(code):
    assert list(private_names(code))


def test_pytorchs_private_apis_stay_behind_their_modules():
    files = {file.relative_to(SOURCE).as_posix(): file for file in SOURCE.rglob("*.py")}
    found = {
        name: used
        for name, file in files.items()
        if not name.startswith(MAY_USE_PRIVATE_APIS) and (used := list(private_names(file.read_bytes())))
    }
    assert found == {}


@pytest.mark.parametrize("area", [module.name for module in pkgutil.iter_modules(torch_private.__path__)])
def test_this_pytorch_has_each_private_name(area):
    module = import_module(f"{torch_private.__name__}.{area}")
    for name in private_names(Path(module.__file__).read_bytes().replace(b" _C.", b" torch._C.")):
        if re.fullmatch(r"torch[\w.]+", name) and not re.search("cuda_|Gloo", name):  # some builds lack these
            pkgutil.resolve_name(name)


def test_importing_the_package_loads_nothing_heavy():
    code = "import sys, torchtwin; torchtwin.results.ShowResult; sys.exit(bool({'numpy', 'torch'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)
