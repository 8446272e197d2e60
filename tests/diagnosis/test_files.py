"""Source files as people save them, and writing the rewrites into them."""

import ast
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from torchtwin.api.diagnose import diagnose
from torchtwin.diagnosis.candidates import find_candidates
from torchtwin.diagnosis.patch import Patch, compatible
from torchtwin.diagnosis.source.facts import Facts
from torchtwin.diagnosis.source.files import LARGEST_BYTES, SourceFile
from torchtwin.diagnosis.source.project import Project
from torchtwin.errors import TorchtwinError

# Every kind of edit: a wrap, a keyword, an import, a definition, and lines before, after and in the place of others.
SLOW = '''\
"""Modèle."""
import torch
class Net(torch.nn.Module):
    def forward(self, x, rows):
        é = "çà"; a = torch.zeros(len(rows)).to(x.device)  # déjà
        mask = torch.ones(x.shape[1], x.shape[1]).tril()
        b = torch.full(
            (len(rows), 2),
            0.5,
        ).cuda()
        return a, b, x * mask
net, total, out = Net(), 0.0, torch.empty(0)
for step in range(9):
    loss = net(x, rows)
    loss.backward()
    out = torch.cat([out, loss.detach()[None]])  # grows
    total += loss.item()
'''
SAVED = {
    "BOM and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "coding line": lambda text: f"#!/usr/bin/python\n# -*- coding: Latin-1 -*-\n{text}".encode("latin-1"),
    "coding line and CR": lambda text: f"# coding: cp1252\n{text}".replace("\n", "\r").encode("cp1252"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "form feeds": lambda text: (
        text.replace("Modèle", "Modèle\f\u2028").replace("# déjà", "# déjà\f").encode()
    ),
    "wide characters": lambda text: text.replace("çà", "模型🙂").encode(),
}


def patch_of(*paths):
    candidates = find_candidates(Facts(Project(map(SourceFile, paths))))
    return Patch(compatible([each for each in candidates if each.edits]))


@pytest.fixture
def fixed(tmp_path):
    (path := tmp_path / "clean.py").write_bytes(SLOW.encode())
    text = patch_of(path).contents()[path].decode()
    assert all(
        part in text for part in ("device=x.device", 'device="cuda",', "lru_cache", "out_parts", "double")
    )
    return text


@pytest.mark.parametrize("way", SAVED)
def test_a_file_is_rewritten_in_the_way_that_it_was_saved(tmp_path, fixed, way):
    (path := tmp_path / "mon modèle.PY").write_bytes(SAVED[way](SLOW))
    path.chmod(0o750)
    assert len(diagnose(tmp_path).findings) == 2 * len(diagnose(path).findings)
    patch_of(path).write()
    assert path.read_bytes() == SAVED[way](fixed)
    assert path.stat().st_mode & 0o777 == 0o750


def test_mixed_line_ends_a_page_break_and_no_last_newline(tmp_path, fixed):
    text = SLOW.replace("x * mask\n", "x * mask\r\n\f\r\n\f").rstrip()
    (path := tmp_path / "a.py").write_bytes(text.encode())
    patch_of(path).write()
    assert b"\r\n\f\r\n\f" in path.read_bytes()
    assert ast.dump(ast.parse(path.read_bytes())) == ast.dump(ast.parse(fixed))


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize("way", ["BOM and CRLF", "form feeds"])
def test_the_diff_is_what_would_be_written(tmp_path, monkeypatch, way):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "mon modèle.py").write_bytes(SAVED[way]("\n" * 9 + SLOW + "pass\n" * 9).rstrip())
    patch = patch_of(path)
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch.diff().encode(), check=True)
    assert path.read_bytes() == patch.contents()[path]


@pytest.mark.parametrize("trouble", ["read-only", "edited", "No space", "interrupt"])
def test_writing_is_all_or_nothing(tmp_path, monkeypatch, trouble):
    first, last = tmp_path / "a.py", tmp_path / "b.py"
    for path in (first, last):
        path.write_bytes(SLOW.encode())
    patch, move, tried = patch_of(first, last), os.replace, []

    def failing(source, target, **options):
        if Path(target) == last and not tried:
            tried.append(first.read_bytes() != SLOW.encode())
            raise KeyboardInterrupt if trouble == "interrupt" else OSError(28, "No space left on device")
        return move(source, target, **options)

    if trouble in ("No space", "interrupt"):
        monkeypatch.setattr(os, "replace", failing)
    else:
        last.chmod(0o444) if trouble == "read-only" else last.write_text("# new work")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with (
        pytest.raises(KeyboardInterrupt)
        if trouble == "interrupt"
        else pytest.raises(TorchtwinError, match=trouble)
    ):
        patch.write()
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert tried == [True] * (trouble in ("No space", "interrupt"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"x = (", "line 1: syntax error"),
        (b"def f[T](x: T) -> !T: pass", "Python newer than"),
        (SLOW.encode("utf-16"), "UTF-16"),
        (SLOW.encode("utf-16-le"), "UTF-16"),
        (SLOW.encode("latin-1"), "encoding"),
        (b"# coding: rot13\nx = 1", "encoding"),
        (b"x = 1" + b" + 1" * 300, "line 1, is nested"),
        (b"x = 1" + b" + 1" * 100_000, "nested"),
        (b"x = " + b"-" * 100_000 + b"1", "nested"),
        (b"x = 1\n" * 1001, "assigns `x` 1,001 times"),
        (b"#" * (LARGEST_BYTES + 1), "over 2 MiB"),
        (None, "not a regular file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_refused_alone_and_left_out_among_others(tmp_path, content, message):
    os.mkfifo(tmp_path / "bad.py") if content is None else (tmp_path / "bad.py").write_bytes(content)
    with pytest.raises(TorchtwinError, match=f"bad.py.*{message}"):
        diagnose(tmp_path / "bad.py")
    (tmp_path / "good.py").write_bytes(SLOW.encode())
    result = diagnose(tmp_path, fail_over=0)
    assert {(Path(each.file).name, each.cost_ms) for each in result.findings} == {("good.py", None)}
    assert message in result.warnings[0]
    assert result.threshold_missed


def test_the_deepest_code_that_is_read_can_be_examined(tmp_path):
    terms = " + ".join(["torch.ones(3).tril()"] * 190)
    (tmp_path / "a.py").write_text(
        f"import torch\nclass Net:\n    def forward(self):\n        return {terms}\n"
    )
    assert [each.rule for each in diagnose(tmp_path).findings] == ["rebuilt-constant"]


@pytest.mark.parametrize("option", [{"against": "a.twin"}, {"target": "t4"}, {"rank": 0}, {"skip": 1}])
def test_an_option_that_would_do_nothing_is_refused(option):
    with pytest.raises(TorchtwinError, match=f"--{next(iter(option))} is for"):
        diagnose(__file__, **option)
