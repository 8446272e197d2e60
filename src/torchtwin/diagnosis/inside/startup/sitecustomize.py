"""Python imports this in every process of a trial, before any of the user's code."""

import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path

if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path):
        assert hidden.loader
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
    if importlib.util.find_spec("torchtwin") is None:
        sys.path.extend(json.loads(os.environ["TORCHTWIN_JOB"])["paths"])
    try:
        from torchtwin.diagnosis.inside.start import start

        start()
    except Exception as error:
        # Python would print the error and go on, and the script would then write to its real files.
        print(f"error: {sys.executable} cannot load torchtwin ({error}). Install it there.", file=sys.stderr)
        os._exit(1)
