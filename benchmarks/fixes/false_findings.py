"""How often `diagnose` cries wolf.

python -m benchmarks.fixes.false_findings scripts [NAME...]   the costliest finding in each well-written script
python -m benchmarks.fixes.false_findings transformers        a seeded sample of 50 findings in its source
"""

import importlib.util
import os
import random
import sys
from collections import Counter
from pathlib import Path

from benchmarks.fidelity.__main__ import SCRIPTS
from torchtwin.api.diagnose import diagnose


def in_scripts(names: list[str]) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    for name in names or sorted(path.stem for path in SCRIPTS.glob("*.py")):
        result = diagnose(command=[sys.executable, SCRIPTS / f"{name}.py"])
        shares = [f"{each.rule} {(each.cost_ms or 0) / result.step_ms:.1%}" for each in result.findings]
        print(f"{name}: {', '.join(shares) or 'no finding'}", *result.warnings, flush=True)


def in_transformers() -> None:
    folder = Path(importlib.util.find_spec("transformers").origin).parent
    result = diagnose(folder)
    print(f"{result.files} files, {len(result.findings)} findings", Counter(f.rule for f in result.findings))
    for each in random.Random(0).sample(result.findings, 50):
        code = " ".join(each.code.split())[:160]
        print(f"{each.rule}\t{Path(each.file).resolve().relative_to(folder.resolve())}:{each.line}\t{code}")


if __name__ == "__main__":
    in_transformers() if sys.argv[1:2] == ["transformers"] else in_scripts(sys.argv[2:])
