"""Every kind of file that we write, unpacked and searched."""

import base64
import gzip
import json
import re
import shlex
import shutil
import sys
import zlib
from pathlib import Path

import pytest
import zstandard

import torchtwin
from tests.twin.fuzzing import document_of, packed
from tests.twin.samples import FIXTURES
from torchtwin.twin import file

SECRETS = ("hf_EXAMPLE", "hunter2", "in-the-url", "alice")
ARGUMENTS = [
    "--hf-token",
    "hf_EXAMPLE",
    "--password=hunter2",
    "--url",
    "https://me:in-the-url@data.invalid/set",
]
SCRIPT = """\
import sys, torch
from models import net

@torch.library.custom_op("mine::tagged", mutates_args=())
def tagged(x: torch.Tensor, mode: str, where: str) -> torch.Tensor:
    return x + 1

model = torch.nn.Linear(4, 4).requires_grad_(False)
for _ in range(30):
    with torch.profiler.record_function(f"fetch {sys.argv[-1]} as {sys.argv[2]} into {__file__}"):
        x = tagged(torch.randn(20, 4), "fast", __file__)
    net.total(model(x))
"""
NET = "def total(x):\n    return sum(row.item() for row in x.sum(1))\n"


def unpacked(path):
    """All that a file or a folder holds, with its names, and with any twin or timeline in it unpacked."""
    found = b""
    for each in filter(Path.is_file, [path, *path.rglob("*")]):
        data = each.read_bytes()
        found += each.name.encode() + data
        if (start := data.find(file.SIGNATURE)) >= 0:
            found += zstandard.ZstdDecompressor().decompressobj().decompress(data[start + 12 :])
        for timeline in re.findall(rb'data-packed="([^"]*)"', data):
            found += zlib.decompress(base64.b64decode(timeline, validate=True))
    return found.decode(errors="replace")


def leaks(path):
    text = unpacked(path)
    return [secret for secret in SECRETS if secret in text]


@pytest.fixture(scope="module")
def project(tmp_path_factory, cli):
    """In a folder that nothing marks as a home, and captured from elsewhere."""
    project = tmp_path_factory.mktemp("scratch") / "alice" / "my project"
    for name, text in {"train.py": SCRIPT, "models/net.py": NET, "old/models/net.py": "\n\n"}.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    cli("capture", "-o", project / "job.twin", "--", sys.executable, project / "train.py", *ARGUMENTS)
    return project


@pytest.fixture
def old_twin(tmp_path):
    """As an earlier release stored it."""
    document = document_of((FIXTURES / "v1-single.twin").read_bytes())
    document["environment"] |= {
        "host": "alices-laptop",
        "command": ["python", "/home/alice/t.py", *ARGUMENTS],
    }
    document["notes"] = ["/home/alice/runs/cut.json is empty, and was left out."]
    for program in document["programs"]:
        for source in program["sources"]:
            source["file"] = "/home/alice/gpt/single.py"
        for scope in program["scopes"]:
            scope["name"] = scope["name"].replace("loss", "loss of hunter2 in /home/alice/gpt/data")
    (tmp_path / "old.twin").write_bytes(packed(document))
    assert leaks(tmp_path / "old.twin") == list(SECRETS)
    return tmp_path / "old.twin"


@pytest.fixture
def traces(tmp_path):
    folder = tmp_path / "alice" / "runs"
    folder.mkdir(parents=True)
    trace = json.loads(gzip.decompress((FIXTURES / "traces/cpu_kineto.json.gz").read_bytes()))
    for event in trace["traceEvents"]:
        if event.get("cat") == "cpu_op":
            event["args"]["Call stack"] = "/data/alice/gpt/single.py(11): step;"
    (folder / "rank0.json").write_text(json.dumps(trace | {"host_name": "alices-laptop"}))
    (folder / "rank1.json").touch()  # which gets a note that quotes its path
    return folder


def test_a_capture_keeps_names_lines_and_flags(project):
    assert leaks(project / "job.twin") == []
    twin = file.load(project / "job.twin")
    assert twin.environment.command == (
        Path(sys.executable).name, "train.py", "--hf-token", "***", "--password=***", "--url", "***",
    )  # fmt: skip
    program = twin.rank().typical_step.program
    assert {(each.file, each.line) for each in program.sources} >= {("train.py", 11), ("models/net.py", 2)}
    assert "fetch https://*** as *** into train.py" in [scope.name for scope in program.scopes]
    assert [call.args[1:] for call in program.calls if call.name == "mine::tagged"] == [("fast", "***")]


def test_its_lines_are_found_in_the_users_files(project):
    [finding] = torchtwin.diagnose([project / "job.twin", project]).findings
    assert (finding.file, finding.line, finding.code) == ("models/net.py", 2, NET.splitlines()[1].strip())


def test_an_earlier_twin_opens_whole(old_twin):
    assert file.load(old_twin).environment.command[-5:] == tuple(ARGUMENTS)
    assert torchtwin.show(old_twin).ops == 209


@pytest.mark.parametrize("kind", ["old_twin", "traces"])
def test_nothing_that_is_made_of_an_input_leaks(kind, request, tmp_path):
    given, out = request.getfixturevalue(kind), tmp_path / "out"
    out.mkdir()
    for name in ("job.twin", "job.et", "job.pftrace"):
        torchtwin.convert(given, out / name)
    torchtwin.report(given, out / "report.html")
    for name in ("job.twin", "job.et", "job.pftrace", "report.html"):
        assert "single.py" in unpacked(out / name)
    assert "is empty, and was left out" in unpacked(out / "report.html")
    torchtwin.show(given, against=given).save_html(out / "against.html")
    torchtwin.diagnose(given, against=given).save_html(out / "diagnose.html")
    torchtwin.estimate(given, cluster="dgx-h100", timeline=out / "step.pftrace").save_html(out / "step.html")
    folder = given if given.is_dir() else Path(shutil.copy(given, request.getfixturevalue("traces"))).parent
    torchtwin.fleet(folder, output=out / "suite", cache=tmp_path / "cache").save_html(out / "fleet.html")
    assert {each.name: leaks(each) for each in out.iterdir() if leaks(each)} == {}


def test_a_benchmark_leaks_nothing(old_twin, tmp_path):
    torchtwin.generate(old_twin, tmp_path / "out", seconds=0)
    assert leaks(tmp_path / "out") == []


def test_a_page_of_findings_names_a_file_without_its_folder(tmp_path):
    script = tmp_path / "alice" / "train.py"
    script.parent.mkdir()
    script.write_text(
        'import torch\npassword = "hunter2"\nfor x in loader:\n    loss = model(x + torch.zeros(8).to("cuda"))\n'
        "    loss.backward()\n    optimizer.step()\n"
    )
    result = torchtwin.diagnose(script)
    assert "alice" in result.findings[0].diff and "hunter2" in result.findings[0].diff
    result.save_html(tmp_path / "page.html")
    fixed = torchtwin.results.FixResult(diff=result.findings[0].diff, written=[str(script)])
    fixed.save_html(tmp_path / "fix.html")
    assert leaks(tmp_path / "page.html") == leaks(tmp_path / "fix.html") == []
    assert "train.py:4" in unpacked(tmp_path / "page.html")
    assert "+++ b/train.py" in unpacked(tmp_path / "fix.html")
    assert result.findings[0].file == str(script)


def test_a_scorecard_quotes_no_secret_of_a_command(project, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (project / "fails.py").write_text("import sys\nsys.exit(3)\n")
    lines = ['baseline = "train"', "steps = 3", "repeats = 1"]
    for name in ("train", "fails"):
        command = shlex.join([sys.executable, str(project / f"{name}.py"), *ARGUMENTS])
        lines.append(f"strategy.{name}.command = {json.dumps(command)}")
    (project / "suite.toml").write_text("\n".join(lines))
    (out := tmp_path / "out").mkdir()
    result = torchtwin.compare(
        project / "suite.toml", output=[out / f"s.{end}" for end in ("json", "csv", "md")]
    )
    result.save_html(out / "s.html")
    assert "hunter2" in result.to_json()
    assert leaks(out) == []
    assert "fails.py --hf-token *** --password=***" in unpacked(out / "s.html")
