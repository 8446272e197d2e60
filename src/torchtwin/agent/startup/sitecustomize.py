"""Python imports this at start-up in every process of a job. It calls the job's hook once torch is loaded.

It may be running in an environment other than torchtwin's own, so at first it uses only the standard library.
"""

import importlib
import importlib.machinery
import importlib.util
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any


class AfterTorchImport:
    def __init__(self, plan: dict[str, Any]) -> None:
        self._plan = plan
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "torch" or self._searching:
            return None
        # Libraries look for torch without importing it, so this stays in place until it really loads.
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_then_hook(module: ModuleType) -> None:
            load(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                call_hook(self._plan)

        spec.loader.exec_module = load_then_hook  # type: ignore[method-assign]
        return spec


def find(plan: dict[str, Any], name: str) -> Any:
    """What "module:attribute" names."""
    if importlib.util.find_spec("torchtwin") is None and plan["python"] == list(sys.version_info[:2]):
        sys.path.extend(plan["paths"])
    module, _, attribute = name.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except ImportError as error:
        sys.exit(f"error: {sys.executable} cannot load torchtwin ({error}). Install it beside your PyTorch.")


def call_hook(plan: dict[str, Any]) -> None:
    link, hook = find(plan, "torchtwin.agent.link:Link").of_this_job(), find(plan, plan["hook"])
    link.send("started")
    hook(link)


def call_early_hook(plan: dict[str, Any]) -> None:
    try:
        find(plan, plan["early_hook"])()
    except BaseException as error:  # Python would only warn, and run the script without the hook
        print(error, file=sys.stderr, flush=True)
        os._exit(1)


def run_the_shadowed_sitecustomize() -> None:
    here = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if Path(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", sys.path)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    job_plan = json.loads(os.environ.get("TORCHTWIN_JOB", "{}"))
    if job_plan.get("hook"):
        sys.meta_path.insert(0, AfterTorchImport(job_plan))
    if job_plan.get("early_hook"):
        call_early_hook(job_plan)
    run_the_shadowed_sitecustomize()
