import json

import pytest

from torchtwin.api.diagnose import diagnose
from torchtwin.diagnosis.source.notebooks import as_script, with_script
from torchtwin.errors import TorchtwinError

LOOP = """\
for step in range(99):
    !echo größer
    rows = [np.ones(3) for _ in range(step
        % 9)]
    %time model(torch.tensor(rows)).backward()
    x = torch.tensor(rows)"""


def notebook(*cells, **options):
    kinds = [("markdown", "# Title"), *(("code", each) for each in cells)]
    listed = [{"cell_type": kind, "source": text.splitlines(True), "outputs": ["é"]} for kind, text in kinds]
    return (
        json.dumps({"cells": listed, "nbformat": 4}, **{"indent": 1, "ensure_ascii": False, **options}) + "\n"
    )


@pytest.mark.parametrize("options", [{}, {"indent": 2}, {"ensure_ascii": True}])
def test_a_notebook_comes_back_byte_for_byte(options):
    data = notebook("%%bash\nls -l", "files = !ls\nnp.ones?\n", "", LOOP, **options).encode()
    assert with_script(data, as_script(data, "it")) == data


def test_a_finding_names_its_cell_and_its_diff_is_of_the_notebook(tmp_path):
    (tmp_path / "a.ipynb").write_text(notebook("%matplotlib inline\nimport numpy as np, torch", LOOP))
    found = diagnose(tmp_path).findings
    assert [(each.rule, each.cell, each.line) for each in found] == [
        ("tensor-from-list", 3, n) for n in (5, 6)
    ]
    assert '+    "    x = torch.from_numpy(np.array(rows))"' in found[1].diff
    assert "magic" in found[0].left_alone


@pytest.mark.parametrize(
    ("text", "cause"), [("{}", "not a notebook"), (notebook("x = 1", "\nif x"), "cell 3, line 2")]
)
def test_a_broken_notebook_is_refused_with_the_cause(tmp_path, text, cause):
    (tmp_path / "a.ipynb").write_text(text)
    with pytest.raises(TorchtwinError, match=cause):
        diagnose(tmp_path / "a.ipynb")
