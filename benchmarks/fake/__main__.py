"""What a fake capture costs, and how close it is to a real one.

TORCHTWIN_DATA=... python -m benchmarks.fake [scale] [agreement] [neusight]
"""

import os
import sys
from importlib import import_module
from pathlib import Path

PARTS = ("scale", "agreement", "neusight")


def main():
    chosen, data = sys.argv[1:] or PARTS, os.environ.get("TORCHTWIN_DATA")
    if not set(chosen) <= set(PARTS):
        sys.exit(__doc__)
    if "neusight" in chosen and not data:
        sys.exit("Set TORCHTWIN_DATA to the folder of public traces and measurements.")
    for name in chosen:
        import_module(f"benchmarks.fake.{name}").main(*([Path(data)] if name == "neusight" else []))
        print()


main()
