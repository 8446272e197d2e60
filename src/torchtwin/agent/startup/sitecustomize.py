"""The one hook. Python imports it at start-up in every process of a job, whatever its version and environment."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path


def load(name: str, folders: "list[str]") -> None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec and spec.loader:
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    if "TORCHTWIN_JOB" in os.environ and sys.version_info >= (3, 11):
        try:
            load("torchtwin", [str(here.parents[2])])
            importlib.import_module("torchtwin.agent.start").start()
        except BaseException as error:  # Python would only warn, and run the script without us
            print(f"error: {sys.executable} cannot load torchtwin: {error!r}", file=sys.stderr, flush=True)
            os._exit(1)
    load("sitecustomize", sys.path)  # the one that ours hides
