"""What is built from this tree is whole, and works away from it with only what it declares."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import PathDistribution, packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def build(kind, source, folder):
    pytest.importorskip("hatchling")
    code = f"import sys, hatchling.build; hatchling.build.build_{kind}(sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, folder], cwd=source, check=True)
    [built] = folder.iterdir()
    return built


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths}


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    with tarfile.open(build("sdist", ROOT, tmp_path_factory.mktemp("sdist"))) as archive:
        archive.extractall(folder, filter="data")
    [unpacked] = folder.iterdir()
    return unpacked


@pytest.fixture(scope="module")
def site(sdist, tmp_path_factory):
    """The wheel of the sdist, unpacked as pip would."""
    folder = tmp_path_factory.mktemp("site-packages")
    with zipfile.ZipFile(build("wheel", sdist, tmp_path_factory.mktemp("wheel"))) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def distribution(site):
    return PathDistribution(next(site.glob("torchtwin-*.dist-info")))


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(site, distribution):
    assert files_under(site / "torchtwin") == files_under(ROOT / "src" / "torchtwin")
    assert {entry.name for entry in site.iterdir()} == {
        "torchtwin",
        f"torchtwin-{distribution.version}.dist-info",
    }
    assert "LICENSE" in {file.name for file in distribution.files}


def test_the_sdist_can_run_the_tests(sdist):
    for part in ("tests", "docs"):
        assert files_under(sdist / part) == files_under(ROOT / part)
    assert (sdist / "examples" / "train.py").is_file()


def test_what_is_imported_is_what_is_declared(site, distribution):
    imported = set()
    for file in site.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    declared = {re.match(r"[\w-]+", line)[0] for line in distribution.requires if "extra ==" not in line}
    providers = packages_distributions()
    used = set()
    for name in imported - sys.stdlib_module_names - {"torchtwin"}:
        providing = declared & {each.lower().replace("_", "-") for each in providers.get(name, [])}
        assert providing, f"{name} is imported, and no declared dependency provides it"
        used |= providing
    assert used == declared


@pytest.fixture
def torchtwin(site, distribution, tmp_path):
    """Runs the wheel's own entry point, away from the checkout."""
    [entry] = distribution.entry_points.select(group="console_scripts", name="torchtwin")
    launcher = (
        f"import {entry.module} as main; assert main.__file__.startswith({str(site)!r}); main.{entry.attr}()"
    )

    def run(line):
        environment = os.environ | {"PYTHONPATH": str(site), "PYTHONDONTWRITEBYTECODE": "1"}
        command = [sys.executable, "-c", launcher, *line.split()]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_command_finds_its_targets_presets_tables_and_templates(torchtwin, distribution, tmp_path):
    product = {"Input Dims": [[64, 64]] * 2, "Input type": ["float"] * 2}
    event = {
        "ph": "X",
        "cat": "cpu_op",
        "name": "aten::mm",
        "pid": 1,
        "tid": 1,
        "ts": 0,
        "dur": 9,
        "args": product,
    }
    (tmp_path / "trace.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": [event]}))

    assert torchtwin("--version").split() == ["torchtwin", distribution.version]
    assert json.loads(torchtwin("show trace.json --json"))["flops"] == 2 * 64**3
    assert (
        json.loads(torchtwin("estimate trace.json --cluster dgx-h100 --html page.html --json"))["step_ms"] > 0
    )
    assert "<script" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_plan_and_serving_find_their_families_and_constants(torchtwin, tmp_path):
    shutil.copy(ROOT / "examples" / "small.json", tmp_path)
    for line in (
        "plan small.json --cluster dgx-h100 --gpus 1 --batch 1 --seq 32",
        "serving small.json --target l4 --tp 1 --concurrency 1 --input-len 8 --output-len 4",
    ):
        assert json.loads(torchtwin(f"{line} --json"))["layouts"][0]["fits"]


def test_the_demo_runs(torchtwin):
    result = json.loads(torchtwin("demo --seconds 1 --json"))
    assert result["original_ms"] > 0
    assert result["replay_ms"] > 0
    assert "aten::fill" not in [each["op"] for each in result["operators"]]  # how a replay takes page faults
