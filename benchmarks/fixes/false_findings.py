"""How often `diagnose` cries wolf.

python -m benchmarks.fixes.false_findings scripts [NAME...]   the costliest finding in each well-written script
python -m benchmarks.fixes.false_findings transformers        a fixed sample of 50 findings in its source

A finding is true if the pattern is there in a step, whether or not removing it would pay.
"""

import hashlib
import importlib.util
import os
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
    print(
        f"{result.files_read} files, {len(result.findings)} findings",
        Counter(f.rule for f in result.findings),
    )
    places = {
        f"{each.rule}\t{Path(each.file).resolve().relative_to(folder.resolve())}:{each.line}": each
        for each in result.findings
    }
    # By hash, so that a change to a rule leaves the rest of the sample as it was.
    for place in sorted(places, key=lambda place: hashlib.sha256(place.encode()).digest())[:50]:
        print(f"{place}\t{' '.join(places[place].code.split())[:160]}")


if __name__ == "__main__":
    in_transformers() if sys.argv[1:2] == ["transformers"] else in_scripts(sys.argv[2:])
